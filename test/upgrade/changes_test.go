//go:build upgrade

package upgrade

import (
	"syscall"
	"testing"
)

func TestAChangeSetOfTheReleaseAppliesToANewClone(t *testing.T) {
	s, before := startRelease(t)
	home := s.In(s.TempDir()).Env("ORIGIN=" + repository(before))
	dir := home.Script(`git clone -q "$ORIGIN" app; cd app; pwd`).OK()
	before.Sh(edit, "--name", "edit", "--workspace", dir, "--cow").OK()
	s.End(syscall.SIGUSR1)
	home.Script("rm -rf app").OK()
	s.Upgrade()

	home.Supctl("diff", "edit").WantOutHas("modified", "deleted", "d/run")
	home.Script(`git clone -q "$ORIGIN" app; echo mine >app/a`).OK()
	home.Supctl("apply", "edit").WantCode(125).WantErr("--to")
	home.Supctl("apply", "edit", "--to", "app").WantCode(125).WantErr(`"a"`).WantNowhere(`"gone"`)
	home.Script("git -C app checkout -q a").OK()
	home.Supctl("apply", "edit", "--to", "app").OK()
	home.In(dir).Script("cat a; test ! -e gone; d/run; readlink link").WantOut("one\ntwo\na\n")
	home.Supctl("changes", "-q").WantOut("")
}
