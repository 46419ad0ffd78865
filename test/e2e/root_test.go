package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/test/harness"
)

func TestRootsWorkloadRunsAsTheWorkspacesOwner(t *testing.T) {
	s := harness.Start(t)
	owner := harness.User{UID: 1234, GID: 1235}
	project := s.As(owner).TempDir()
	s.As(owner).In(project).Host("git", "init", "-q").OK()

	box := s.As(harness.Root).Launch("--workspace", project, "--git", "shared")
	box.Sh("id -u; id -G; touch new").WantOut("1234\n1235\n")
	harness.WantOwner(t, filepath.Join(project, "new"), owner)
	box.Exec("git", "status", "--porcelain").WantOut("?? new\n")
}

func TestRootChoosesTheWorkloadsUser(t *testing.T) {
	s := harness.Start(t)
	project := s.TempDir()
	s.As(harness.Root).Sh("id -u; id -G; ! touch new", "--workspace", project, "--user", "1234:1235").WantOut("1234\n1235\n")
}

func TestRootsOwnWorkspaceIsIDMappedAndNothingElseIs(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	root := s.As(harness.Root)
	project := root.TempDir(harness.File{Name: "old", Content: "kept\n"})
	harness.Check(t, os.Chmod(filepath.Join(project, "old"), 0o600))

	box := root.Launch("--workspace", project)
	box.Sh("cp old new && cat new").WantOut("kept\n")
	harness.WantOwner(t, filepath.Join(project, "new"), harness.Root)
	box.Sh("stat -c %u . /usr/bin /etc").WantOut(fmt.Sprintf("%d\n0\n0\n", account.WorkloadID))
	box.Sh("chmod u+s new").WantFailure().WantErr("Operation not permitted")
}

func TestNoWorkloadIsRootOnTheHost(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := harness.Start(t)
	root := s.As(harness.User{Groups: []uint32{0}})
	for _, flags := range [][]string{{}, {"--user", "0"}, {"--user", "0:0"}, {"--workspace", root.TempDir()}} {
		box := root.Launch(append(flags, "--allow", "a.test")...)
		box.Sh("curl -sSf http://a.test/ && { sleep 600 & }").OK()

		// Init, the gateway and the background job, as the host sees them.
		members := slices.DeleteFunc(s.Processes(), func(m harness.Member) bool { return !strings.Contains(m.Cgroup, box.ID) })
		if len(members) != 3 {
			t.Fatalf("%q: the sandbox has %v", flags, members)
		}
		for _, member := range members {
			status := harness.ProcStatus(t, member.PID)
			ids := strings.Fields(status["Uid"] + " " + status["Gid"] + " " + status["Groups"])
			if slices.Contains(ids, "0") || strings.Trim(status["CapPrm"], "0") != "" {
				t.Errorf("%q: %s has the ids %v and the capabilities %s", flags, member.Command, ids, status["CapPrm"])
			}
		}
		box.Teardown()
	}
}
