package e2e

import (
	"context"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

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

func TestRenamingATmpfsTargetMakesNothingOnTheHost(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `mkdir -p w/a w/b w/closed source; chmod a-w w/closed`)
	ctx, stop := context.WithCancel(t.Context())
	var renamer sync.WaitGroup
	defer renamer.Wait()
	defer stop()
	renamer.Go(func() {
		for ctx.Err() == nil {
			_ = unix.Renameat2(unix.AT_FDCWD, g.dir+"/w/a", unix.AT_FDCWD, g.dir+"/w/b", unix.RENAME_EXCHANGE)
		}
	})
	for range 40 {
		g.inside("true", "--tmpfs", "/workspace/a:1MiB", "--mount", "source:/workspace/closed/made")
		g.want("ls -A w/closed", "")
	}
}
