package server

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/cordon/cordon/internal/daemon/server/dataconn"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/sandbox/lifeline"
)

// A lifeline is a connection whose end tells a sandbox that its client has gone. It starts
// with the line "LIFELINE SANDBOX SUBJECT", where gRPC starts with "PRI".
// docs/commands.md describes the exchange.
const (
	lifelineWord = "LIFELINE"
	maxLineBytes = 512
)

// readLine reads the line with which a connection starts that is not gRPC's.
func readLine(reader io.Reader, conn connection) (word, rest string, _ error) {
	line, err := bufio.NewReaderSize(io.LimitReader(reader, maxLineBytes), maxLineBytes).ReadString('\n')
	if conn.inside {
		return "", "", errInside
	}
	if err != nil {
		return "", "", fmt.Errorf("want a line of at most %d bytes: %w", maxLineBytes, err)
	}
	word, rest, _ = strings.Cut(strings.TrimSuffix(line, "\n"), " ")
	return word, rest, nil
}

func (s *Server) refusal(conn connection, what string, err error) string {
	s.log.Debug("refused a "+what, "uid", conn.UID, "reason", err)
	return "ERROR " + events.Escape(err.Error()) + "\n"
}

// answerData hands a connection to the call that its first line names, or refuses and closes it.
func (s *Server) answerData(raw *net.UnixConn, reader io.Reader, conn connection) {
	word, token, err := readLine(reader, conn)
	if err == nil && word != dataconn.Word {
		err = errors.New("want DATA and a token")
	} else if err == nil {
		_ = raw.SetWriteBuffer(dataconn.MaxMessageBytes) // A failure only costs speed.
		// Closing the meter also gives back the connection's quota.
		err = s.movable.Connect(conn.UID, token, struct {
			io.ReadWriter
			io.Closer
		}{raw, conn.meter})
	}
	if err != nil {
		_, _ = io.WriteString(raw, s.refusal(conn, "data connection", err))
		_ = conn.meter.Close()
	}
}

// answerLifeline hands a copy of raw to its sandbox, and tells the client the outcome.
func (s *Server) answerLifeline(raw *net.UnixConn, reader io.Reader, conn connection) {
	answer := lifeline.Accepted
	if err := s.keepLifeline(raw, reader, conn); err != nil {
		answer = s.refusal(conn, "lifeline", err)
	}
	_, _ = io.WriteString(raw, answer) // If the client has gone, the lifeline ends by itself.
}

func (s *Server) keepLifeline(raw *net.UnixConn, reader io.Reader, conn connection) error {
	word, rest, err := readLine(reader, conn)
	if err != nil {
		return err
	}
	ref, subject, _ := strings.Cut(rest, " ")
	known := subject == lifeline.ForSandbox || strings.HasPrefix(subject, lifeline.ForRequest) || strings.HasPrefix(subject, lifeline.ForCommand)
	if word != lifelineWord || !known {
		return errdefs.New(errdefs.InvalidArgument, "", "want LIFELINE, a sandbox, and then sandbox, request ID or command ID")
	}
	conn.Admin = s.manager.Config().IsAdmin(conn.UID)
	box, err := s.manager.Find(conn.Identity, ref)
	if err != nil {
		return err
	}
	file, err := raw.File()
	if err != nil {
		return err
	}
	return box.KeepLifeline(conn.UID, subject, file)
}
