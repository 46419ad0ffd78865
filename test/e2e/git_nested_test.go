package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestDirectoriesAboveANestedMountCannotBeMoved(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `mkdir -p w/a/b/c w/free source`)
	for _, flags := range [][]string{{"--tmpfs", "/workspace/a/b/c:1MiB"}, {"--mount", "source:/workspace/a/b/c"}} {
		g.inside(`for d in a a/b free; do if mv $d x 2>/dev/null; then mv x $d; echo $d; fi; done; touch a/b/file`, flags...).WantOut("free\n")
	}
	g.inside("touch /tmp/a/file; mv /tmp/a /tmp/x", "--mount", "source:/tmp/a/b").WantFailure().WantErr("busy")
}

func TestTargetInsideATmpfsIsCreated(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `mkdir w source; echo hi > source/file`)
	g.inside("cat /x/y/z/file; touch /x/y/mine", "--tmpfs", "/x:1MiB", "--mount", "source:/x/y/z").WantOut("hi\n")
}
