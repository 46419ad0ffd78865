//go:build sdk

package sdk

import (
	"os"
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

// startClient starts a program that calls s, and returns it with the pipe to its input.
func startClient(t *testing.T, s *harness.Supervisor, alice harness.Caller, program string) (*harness.Process, *os.File) {
	t.Helper()
	theirs, ours, err := os.Pipe()
	harness.Check(t, err)
	defer theirs.Close()
	t.Cleanup(func() { _ = ours.Close() })
	alice = alice.T(t).Env("CORDON_SOCKET=" + s.Socket).Stdin(theirs)
	return alice.Spawn(alice.Command("bash", "-c", "exec "+program)), ours
}

// outlastsRestarts runs a program that sends data through cat in a tied sandbox.
// Twice it prints a word, with data on its way in both directions, and reads a line
// before it goes on. It then prints "intact", and waits to be killed.
func outlastsRestarts(t *testing.T, alice harness.Caller, program string) {
	// Longer than any wait here, so that only a reclaimed sandbox ends with its client.
	s := harness.Start(t, harness.Survivable("--client-grace", "1h"))
	client, input := startClient(t, s, alice, program)

	for _, step := range []struct {
		word   string
		signal syscall.Signal
	}{{"first", syscall.SIGKILL}, {"second", syscall.SIGTERM}} {
		client.AwaitOut(step.word)
		s.End(step.signal)
		// The client meets an absent supervisor, not just a new one.
		_, err := input.WriteString("\n")
		harness.Check(t, err)
		s.Restart()
	}
	client.AwaitOut("intact")
	box := s.Sandbox(s.List()[0].GetId())
	client.Signal(syscall.SIGKILL)
	if ended := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ENDED, ""); ended.GetReason() != cordonv1.EventReason_EVENT_REASON_CLIENT_GONE {
		t.Errorf("the sandbox ended with %v", ended)
	}
}

// terminalOutlastsARestart runs a program that is attached to a detached shell on a terminal. It prints "attached", and
// reads a line. It then resizes and types while no supervisor runs, and prints "intact" if both arrive once.
func terminalOutlastsARestart(t *testing.T, alice harness.Caller, program string) {
	s := harness.Start(t, harness.Survivable())
	client, input := startClient(t, s, alice, program)
	client.AwaitOut("attached")
	s.Kill()
	// A supervisor that has crashed must come back with its own state directory.
	client.AwaitOut("as it was started before")
	_, err := input.WriteString("\n")
	harness.Check(t, err)
	client.AwaitOut("typed")
	s.Restart()
	client.Wait().WantCode(0).WantOutHas("intact")
}
