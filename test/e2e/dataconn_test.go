package e2e

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// pastTheMove is more than the Go client carries before it moves a call to a data connection.
const pastTheMove = 6 << 20

func offering(ctx context.Context, token string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "cordon-data-token", token)
}

// dialData returns a data connection of the user's, and the supervisor's answer.
func dialData(t *testing.T, user harness.Caller, token string) (net.Conn, string) {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "unix", user.Client().Socket())
	harness.Check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = fmt.Fprintf(conn, "DATA %s\n", token)
	harness.Check(t, err)
	answer, err := bufio.NewReader(iotest.OneByteReader(conn)).ReadString('\n')
	harness.Check(t, err)
	return conn, answer
}

func TestOutputMovesToADataConnectionOfItsOwnCallerAlone(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	stream, err := s.Stub().Exec(offering(harness.Context(t), "token"))
	harness.Check(t, err)
	harness.Check(t, stream.Send(&cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Start{Start: &cordonv1.ExecStart{
		Sandbox: box.ID, Command: &cordonv1.Command{Argv: [][]byte{[]byte("sh"), []byte("-c"), []byte(gated + "echo moved")}},
	}}}))
	_, err = stream.Recv()
	harness.Check(t, err)

	_, bobs := dialData(t, s.As(harness.Bob), "token")
	_, other := dialData(t, s.Caller, "other")
	conn, own := dialData(t, s.Caller, "token")
	_, second := dialData(t, s.Caller, "token")
	if !strings.HasPrefix(bobs, "ERROR") || other != bobs || own != "OK\n" || second != bobs {
		t.Fatalf("the answers were %q", []string{bobs, other, own, second})
	}
	box.Exec("touch", "go").OK()
	if marker, err := stream.Recv(); err != nil || proto.Size(marker) > 0 {
		t.Fatalf("got %v, %v; want an empty message", marker, err)
	}
	wire, err := io.ReadAll(conn)
	harness.Check(t, err)
	var responses []*cordonv1.ExecResponse
	for len(wire) > 0 {
		resp, end := &cordonv1.ExecResponse{}, 4+binary.BigEndian.Uint32(wire)
		harness.Check(t, proto.Unmarshal(wire[4:end], resp))
		responses, wire = append(responses, resp), wire[end:]
	}
	if _, err := stream.Recv(); len(responses) != 2 || string(responses[0].GetStdout().GetData()) != "moved\n" || responses[1].GetResult() == nil || !errors.Is(err, io.EOF) {
		t.Errorf("got %v, and then %v", responses, err)
	}
}

func TestABadMessageOnADataConnectionFailsTheWriteAndLeavesTheOldFile(t *testing.T) {
	s := harness.Start(t)
	b := filesLaunch(t, s.Caller)
	const data, end = "\x00\x00\x00\x05\x12\x03new", "\x00\x00\x00\x02\x1a\x00"
	for wire, refusal := range map[string]string{
		data + end:                        "",
		data:                              "without its end",
		data + "\xff\xff\xff\xff":         "at most",
		data + "\x00\x00\x00\x02\x78\x01": "does not know field 15",
		data + "\x00\x00\x00\x01\x12":     "cannot be decoded",
		data + end[:5]:                    "cancel",
	} {
		harness.Check(t, b.write("f", "old"))
		token := fmt.Sprintf("%x", wire)
		stream, err := s.Stub().WriteFile(offering(b.ctx, token))
		harness.Check(t, err)
		harness.Check(t, stream.Send(&cordonv1.WriteFileRequest{Request: &cordonv1.WriteFileRequest_Start{Start: &cordonv1.WriteFileStart{Sandbox: b.ID, Path: []byte("f")}}}))
		var conn net.Conn
		testenv.Eventually(t, "the call to be known", func() bool {
			var answer string
			conn, answer = dialData(t, s.Caller, token)
			return answer == "OK\n"
		})
		harness.Check(t, stream.Send(&cordonv1.WriteFileRequest{}))
		_, err = io.WriteString(conn, wire)
		harness.Check(t, errors.Join(err, conn.Close()))
		switch _, err = stream.CloseAndRecv(); {
		case refusal == "" && err == nil:
			b.wantContent("f", "new")
		case refusal != "" && err != nil && strings.Contains(err.Error(), refusal):
			b.wantContent("f", "old")
		default:
			t.Errorf("%q: got %v, want %q", wire, err, refusal)
		}
	}
}

func TestLargeFilesArriveWholeOrNotAtAllWithOrWithoutADataConnection(t *testing.T) {
	content, err := io.ReadAll(io.LimitReader(noise(), pastTheMove))
	harness.Check(t, err)
	// With room for one connection, each call stays on gRPC's.
	for _, config := range []string{"{}", "per_caller: {connections: 1}"} {
		s := harness.Start(t, harness.Config(config))
		ctx := harness.Context(t)
		api, err := s.Client().Launch(ctx, &cordonv1.Spec{})
		harness.Check(t, err)
		b := filesBox{t: t, ctx: ctx, api: api}
		harness.Check(t, b.write("f", string(content)))
		if _, err := api.WriteFile(ctx, "f", io.MultiReader(bytes.NewReader(content[1:]), iotest.ErrReader(os.ErrClosed))); !errors.Is(err, os.ErrClosed) {
			t.Errorf("a write whose content failed: got %v", err)
		}
		b.wantContent("f", string(content))
	}
}

func TestNoByteIsLostOrDoubledWhenTheKillComesOnADataConnection(t *testing.T) {
	s := restartable(t)
	cmd := directBox(s).Command(t.Context(), "seq", "5000000")
	out, into := io.Pipe()
	cmd.Stdout = into
	harness.Check(t, cmd.Start())
	go func() { into.CloseWithError(cmd.Wait()) }()
	lines, next, sinceKill := bufio.NewScanner(out), 1, 0
	for ; lines.Scan(); next++ {
		if lines.Text() != fmt.Sprint(next) {
			t.Fatalf("line %d is %q", next, lines.Text())
		}
		// The command is ahead, so the supervisor dies with a message half written.
		if sinceKill += len(lines.Bytes()); sinceKill > pastTheMove {
			s.Kill()
			s.Restart()
			sinceKill = 0
		}
	}
	if lines.Err() != nil || next != 5000001 {
		t.Errorf("the output ended before line %d: %v", next, lines.Err())
	}
}
