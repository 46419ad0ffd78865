package server

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/sandbox/lifeline"
)

// A lifeline is a connection whose end tells a sandbox that its client has gone. It starts
// with the line "LIFELINE SANDBOX SUBJECT", where gRPC starts with "PRI".
// docs/commands.md describes the exchange.
const (
	lifelineWord    = "LIFELINE"
	maxLifelineLine = 512
)

// isLifeline waits for a connection's first byte, and leaves it unread.
func isLifeline(r *bufio.Reader) bool {
	first, err := r.Peek(1)
	return err == nil && first[0] == lifelineWord[0]
}

// answerLifeline hands a copy of raw to its sandbox, and tells the client the outcome.
func (s *Server) answerLifeline(raw *net.UnixConn, reader io.Reader, conn connection) {
	answer := lifeline.Accepted
	if err := s.keepLifeline(raw, reader, conn); err != nil {
		s.log.Debug("refused a lifeline", "uid", conn.UID, "reason", err)
		answer = "ERROR " + events.Escape(err.Error()) + "\n"
	}
	_, _ = io.WriteString(raw, answer) // If the client has gone, the lifeline ends by itself.
}

func (s *Server) keepLifeline(raw *net.UnixConn, reader io.Reader, conn connection) error {
	line, err := bufio.NewReaderSize(io.LimitReader(reader, maxLifelineLine), maxLifelineLine).ReadString('\n')
	if conn.inside {
		return errInside
	}
	if err != nil {
		return fmt.Errorf("want a line of at most %d bytes: %w", maxLifelineLine, err)
	}
	word, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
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
