package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// The instance's cgroup.procs is open to all and a leaf's is the caller's, so
// only the modes of the directories above them keep them from being written.
func TestNoCallerOrWorkloadCanMoveAProcessIntoASandboxsCgroups(t *testing.T) {
	s := harness.Start(t)
	// As on a real host. The test's own group would otherwise hide all beneath it.
	harness.Check(t, os.Chmod(s.Cgroup.Unified, 0o755))
	box := s.Launch("--mount", s.Cgroup.Unified+":/mnt/groups:rw")
	box.Sh("exec sleep 600", "--detach").OK()
	instances, _ := filepath.Glob(s.Cgroup.Unified + "/cordon-*")
	// Not by its number: a leaf that was made in advance may have expired unused.
	var leaves []string
	for _, p := range s.Processes() {
		if strings.Contains(p.Cgroup, ".work/"+box.ID+"/") {
			leaves = append(leaves, s.Cgroup.Unified+p.Cgroup)
		}
	}
	if len(instances) != 1 || len(leaves) != 1 {
		t.Fatalf("the instances are %q, and the leaves %q", instances, leaves)
	}
	instance, leaf := instances[0], leaves[0]
	opens := func(group string) (onHost, inside bool) {
		const try = `: >>"$0/cgroup.procs"`
		return s.Host("sh", "-c", try, group).Code == 0,
			box.Exec("sh", "-c", try, "/mnt/groups"+strings.TrimPrefix(group, s.Cgroup.Unified)).Code == 0
	}
	// Each directory that is opened up lays bare one more file.
	for _, c := range []struct{ group, gate string }{{instance, instance}, {leaf, filepath.Dir(filepath.Dir(leaf))}} {
		if onHost, inside := opens(c.group); onHost || inside {
			t.Errorf("the caller opens %s: %t, and its workload: %t", c.group, onHost, inside)
		}
		harness.Check(t, os.Chmod(c.gate, 0o711))
		if onHost, inside := opens(c.group); !onHost || !inside {
			t.Errorf("with %s open, the caller opens %s: %t, and its workload: %t", c.gate, c.group, onHost, inside)
		}
	}
}
