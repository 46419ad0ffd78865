package e2e

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

func TestEveryArgumentArrivesAsSent(t *testing.T) {
	args := []string{"a b", "", "$X", "*", "two\nlines", "\xff\xfe", "--timeout", "--"}
	harness.Start(t).Run(append([]string{"--", "printf", "[%s]"}, args...)...).WantOut("[" + strings.Join(args, "][") + "]")
}

func TestLargeInputArrivesWholeAndThenEnds(t *testing.T) {
	const size = 64 << 20
	s := harness.Start(t)
	s.Stdin(io.LimitReader(rand.NewChaCha8([32]byte{}), size)).Run("--", "wc", "-c").WantOut(fmt.Sprintln(size))
	s.Run("--", "wc", "-c").WantOut("0\n")
}

func TestBytesPassUnchangedAndTheStreamsStayApart(t *testing.T) {
	data, err := io.ReadAll(io.LimitReader(rand.NewChaCha8([32]byte{}), 4<<20))
	harness.Check(t, err)
	r := harness.Start(t).Input(string(data)).Sh("tee /tmp/copy; sha256sum </tmp/copy >&2")
	if want := fmt.Sprintf("%x  -\n", sha256.Sum256(data)); r.Code != 0 || r.Stdout != string(data) || r.Stderr != want {
		t.Errorf("exit code %d, %d bytes of %d on stdout, stderr %.200q; want %q", r.Code, len(r.Stdout), len(data), r.Stderr, want)
	}
}

func TestCommandConversesAndEndsWhileItsInputIsStillOpen(t *testing.T) {
	s := harness.Start(t)
	stdin, typing, err := os.Pipe()
	harness.Check(t, err)
	defer stdin.Close()
	defer typing.Close()
	run := s.Stdin(stdin).Background("run", "--", "sh", "-c", `printf 'name? '; read name; echo "hello $name"`)
	run.AwaitOut("name? ")
	_, err = typing.WriteString("world\n")
	harness.Check(t, err)
	run.Wait().WantOut("name? hello world\n")
}

func TestStreamsCanBeReopenedByName(t *testing.T) {
	harness.Start(t).Input("in\n").Sh("cat /dev/stdin >/dev/stdout; echo err >/dev/stderr").WantOut("in\n").WantErr("err\n")
}

func TestClosedStdoutEndsTheCommandAsInAPipeline(t *testing.T) {
	harness.Start(t).Host("bash", "-c", `supctl run -- yes | head -1; echo "${PIPESTATUS[0]}"`).WantOut("y\n141\n")
}

func TestExecSendsTheResultAfterTheLastByte(t *testing.T) {
	const size = 8 << 20
	s := harness.Start(t)
	stream, err := s.Stub().Exec(harness.Context(t))
	harness.Check(t, err)
	command := &cordonv1.Command{Argv: client.Argv("sh", "-c", fmt.Sprintf("cat >&2; head -c %d /dev/zero; exit 3", size))}
	for _, request := range []*cordonv1.ExecRequest{
		{Request: &cordonv1.ExecRequest_Start{Start: &cordonv1.ExecStart{Sandbox: s.Launch().ID, Command: command}}},
		{Request: &cordonv1.ExecRequest_Input{Input: &cordonv1.Input{Input: &cordonv1.Input_Stdin{Stdin: []byte("abc")}}}},
		{Request: &cordonv1.ExecRequest_Input{Input: &cordonv1.Input{Input: &cordonv1.Input_StdinEnd{StdinEnd: &cordonv1.StdinEnd{}}}}},
	} {
		harness.Check(t, stream.Send(request))
	}

	response, err := stream.Recv()
	if response.GetStarted() == nil {
		t.Fatalf("the first response is %v: %v", response, err)
	}
	stdout, stderr := 0, ""
	for response.GetResult() == nil {
		response, err = stream.Recv()
		harness.Check(t, err)
		stdout += len(response.GetStdout().GetData())
		stderr += string(response.GetStderr().GetData())
	}
	if stdout != size || stderr != "abc" || response.GetResult().GetExitCode() != 3 {
		t.Errorf("%d bytes of stdout and %q of stderr came before %v", stdout, stderr, response)
	}
	if response, err := stream.Recv(); !errors.Is(err, io.EOF) {
		t.Errorf("after the result came %v: %v", response, err)
	}
}

func TestEnvironmentIsTheBasicsThenTheSpecsThenTheCommands(t *testing.T) {
	s := harness.Start(t)
	s.Env("TERM=xterm", "EDITOR=vi").Host("sh", "-c", "supctl run -- env | cut -d= -f1").WantOut("HOME\nLANG\nPATH\nUSER\n")

	box := s.Env("TOKEN=s3cr3t").Launch("--env", "TOKEN", "--env", "A=spec", "--env", "LANG=C")
	box.Sh("echo $TOKEN $A $LANG", "--env", "A=command").WantOut("s3cr3t command C\n")
	box.Supctl("inspect", "-o", "json").WantOutHas("TOKEN").WantNowhere("s3cr3t")
}
