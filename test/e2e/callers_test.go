package e2e

import (
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

func TestCallerIsWhoTheKernelSays(t *testing.T) {
	s := harness.Start(t)
	for _, user := range []harness.User{harness.Alice, harness.Bob, harness.Root} {
		box, err := s.As(user).Client().Launch(harness.Context(t), &cordonv1.Spec{})
		harness.Check(t, err)
		if got := s.As(user).Sandbox(box.ID()).Inspect().Sandbox.GetOwnerUid(); got != user.UID {
			t.Errorf("uid %d launched a sandbox that uid %d owns", user.UID, got)
		}
	}
}

func TestWorkloadHasTheCallersIDsAndGroups(t *testing.T) {
	s := harness.Start(t)
	user := harness.User{UID: 41005, GID: 42005, Groups: []uint32{43001, 43002}}
	s.As(user).Sh("id -u; id -G").WantOut("41005\n42005 43001 43002\n")
}
