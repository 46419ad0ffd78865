//go:build sdk

package sdk

import (
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// isWaitedFor runs a program that starts two commands in a tied sandbox, prints
// "started" and reads a line. It then aborts "sleep 601", checks the other's output,
// prints "intact" and reads a line. It is suspended through one restart, and merely
// reads nothing through the next.
func isWaitedFor(t *testing.T, alice harness.Caller, program string) {
	s := harness.Start(t, harness.Survivable("--client-grace", "10ms"))
	client, input := startClient(t, s, alice, program)
	client.AwaitOut("started")
	client.Signal(syscall.SIGSTOP)
	for range 2 {
		// Its client has no lifeline, so its end shows that the grace period is over.
		clock, err := s.Stub().Launch(harness.Context(t), &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{Lifetime: &cordonv1.Lifetime{EndsWithClient: true}}})
		harness.Check(t, err)
		s.Kill()
		s.Restart()
		s.Sandbox(clock.GetSandbox().GetId()).AwaitEvent(cordonv1.EventType_EVENT_TYPE_ENDED, "")
		client.Signal(syscall.SIGCONT)
	}
	if s.Running("sleep 601") != 1 {
		t.Error("the command that nobody reads was killed")
	}
	_, err := input.WriteString("\n")
	harness.Check(t, err)
	client.AwaitOut("intact")
	testenv.Eventually(t, "the aborted command to be killed", func() bool { return s.Running("sleep 601") == 0 })
	_, err = input.WriteString("\n")
	harness.Check(t, err)
	harness.Check(t, input.Close())
	client.Wait().OK()
}
