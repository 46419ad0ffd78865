package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const (
	cloneOrigin = `git init -q origin; cd origin; mkdir -p d gone/deep; echo out >.gitignore; ln -s edit link
		for f in edit touched del todir d/f gone/deep/f; do echo "$f" >$f; done; git add -A; git commit -qm one; cd ..`
	cloneEdits = `echo more >>edit; touch touched; rm del; rm -r gone; ln -sfn d link; rm todir; mkdir todir; echo x >todir/f
		sed -i s/f/g/ d/f; echo new >d/new; mkdir empty`
)

// newCloneBed is a bed whose sandbox has made cloneEdits in ws, a clone of origin.
func newCloneBed(t *testing.T, s *harness.Supervisor, setup, script string) *cowBed {
	t.Helper()
	testenv.RequireTool(t, "git")
	caller := s.Env("GIT_AUTHOR_NAME=a", "GIT_AUTHOR_EMAIL=a@a.test", "GIT_COMMITTER_NAME=a", "GIT_COMMITTER_EMAIL=a@a.test")
	b := newCowBed(t, caller, cloneOrigin+"; git clone -q origin ws; "+setup)
	b.dir = filepath.Join(b.dir, "ws")
	return b.launch(cloneEdits + "; " + script)
}

// wantEditsIn compares dir with a clone in which cloneEdits and script were run on the host.
func (b *cowBed) wantEditsIn(dir, script string) {
	b.t.Helper()
	b.onHost("rm -rf want; git clone -q origin want; (cd want; " + cloneEdits + "; " + script + "); diff -r --no-dereference -x .git want " + dir)
}

func TestCowChangesOutliveTheirWorkspace(t *testing.T) {
	s := harness.Start(t)
	all := []string{
		"modified d/f", "added d/new", "deleted del", "modified edit", "added empty", "deleted gone", "deleted gone/deep", "deleted gone/deep/f",
		"modified link", "type_changed todir", "added todir/f",
	}
	b := newCloneBed(t, s, "", ":")
	b.box.Teardown()
	b.onHost("rm -rf ws")
	b.wantChanges(all...)
	b.box.Supctl("diff", "--patch").WantOutHas("+edit\n+more\n").WantErr("has gone", "apply --to DIR")
	b.box.Supctl("apply").WantCode(125).WantErr("supctl: the changes are kept", "--to")

	// With no .git, so that only the content can vouch for it.
	b.onHost("umask 002; git clone -q origin ws; rm -rf ws/.git")
	b.wantChanges(all...)
	b.box.Supctl("diff").WantNowhere("CONFLICT").WantErr("apply --to " + b.dir + " --digest")
	b.box.Supctl("apply").WantCode(125).WantErr("no longer the directory", "--to").WantNowhere("--force").WantNowhere("supctl: to:")
	b.box.Supctl("apply", "--to", "ws", "d").WantCode(0).WantErr("applied 2 changes")
	b.box.Supctl("apply", "--to", "ws", "--digest", b.diff().GetDigest()).WantCode(0).WantErr("applied 9 changes")
	b.wantEditsIn("ws", ":")
	wantNoChangeSets(t, s)

	b = newCloneBed(t, s, "", ":")
	b.onHost("mv ws moved")
	b.box.Teardown()
	b.box.Supctl("diff", "--to", "moved", "--patch").WantOutHas(" edit\n+more\n").WantNowhere("CONFLICT")
	b.box.Supctl("apply", "--to", "moved").OK()
	b.wantEditsIn("moved", ":")
	wantNoChangeSets(t, s)
}

// forgetOriginals leaves a set with only the lines that the first release stored.
func forgetOriginals(t *testing.T, s *harness.Supervisor, id string) {
	t.Helper()
	path := filepath.Join(s.StateDir, "changes", id, "base.jsonl")
	lines := slices.DeleteFunc(slices.Collect(strings.Lines(harness.ReadFile(t, path))), func(line string) bool { return strings.Contains(line, `"original"`) })
	harness.Check(t, os.WriteFile(path, []byte(strings.Join(lines, "")), 0o600))
}

func TestCowApplyToACloneFindsItsOwnChangesAndNoOthers(t *testing.T) {
	s := harness.Start(t)
	for name, lose := range map[string]func(*testing.T, *cowBed){
		"after the teardown":  func(_ *testing.T, b *cowBed) { b.box.Teardown(); b.onHost("rm -rf ws") },
		"before the teardown": func(_ *testing.T, b *cowBed) { b.onHost("rm -rf ws"); b.box.Teardown() },
		"with no sums stored": func(t *testing.T, b *cowBed) {
			b.box.Teardown()
			b.onHost("rm -rf ws")
			forgetOriginals(t, s, b.box.ID)
		},
	} {
		t.Run(name, func(t *testing.T) {
			const build = "mkdir -p out; echo built >out/o"
			b := newCloneBed(t, s, "mkdir ws/out; echo stale >ws/out/o", build)
			lose(t, b)
			for i, c := range []struct{ path, script string }{
				{"edit", "echo mine >edit"}, {"edit", "echo upstream >edit; git commit -qam two"}, {"edit", "git rm -q edit; git commit -qm two"},
				{"del", "echo mine >del"}, {"d/new", "echo mine >d/new"}, {"gone/mine", "echo mine >gone/mine"}, {"link", "ln -sfn del link"},
			} {
				dir := fmt.Sprint("clone", i)
				b.onHost("git clone -q origin " + dir + "; cd " + dir + "; " + c.script)
				b.box.Supctl("apply", "--to", dir).WantCode(125).WantErr(fmt.Sprintf("of its own: %q (", c.path)).WantNowhere(`"d/f"`)
				b.onHost("test ! -e " + dir + "/empty")
			}
			b.onHost("git clone -q origin ws")
			b.box.Supctl("diff").WantOutHas("edit").WantNowhere("CONFLICT")
			b.box.Supctl("apply", "--to", "ws", "--digest", b.diff().GetDigest()).OK()
			b.wantEditsIn("ws", build)
			wantNoChangeSets(t, s)
		})
	}
}

func TestCowApplyToOneDirectoryLeavesTheChangesForAnother(t *testing.T) {
	s := harness.Start(t)
	b := newCloneBed(t, s, "cp -r ws copy; rm -rf copy/.git; mkdir blank", ":")
	b.box.Supctl("apply", "edit", "empty").OK()
	b.onHost("echo theirs >copy/touched")
	b.box.Supctl("apply", "--to", "copy").OK()
	b.inside("echo again >>edit")
	b.box.Teardown()
	b.box.Supctl("apply", "--to", "copy").WantCode(0).WantErr("applied 1 change", "still kept")
	b.wantEditsIn("copy", "echo again >>edit; echo theirs >touched")

	b.onHost("mv ws moved")
	b.box.Supctl("apply", "--to", "blank").WantCode(0).WantErr("still kept")
	b.Host("sh", "-c", "cd blank; ls | xargs; cat edit").WantOut("d edit empty link todir\nedit\nmore\nagain\n")
	b.box.Supctl("apply", "--to", "moved").OK()
	b.wantEditsIn("moved", "echo again >>edit")
	wantNoChangeSets(t, s)
}

func TestCowApplyToHasOnlyTheCallersRights(t *testing.T) {
	s := harness.Start(t)
	mine, bobs, private := s.TempDir(), s.As(harness.Bob).TempDir(), s.As(harness.Bob).TempDir(harness.File{Name: "in/f", Content: "secret"})
	harness.Check(t, os.Chmod(bobs, 0o755))
	harness.Check(t, os.Chmod(private, 0o700))
	b := newCowBed(t, s.Caller, "touch file; mkdir sub; ln -s "+mine+" planted").launch("echo box >f")
	b.box.Teardown()
	for to, problem := range map[string]string{
		bobs: "permission denied", private + "/in": "permission denied", "absent": "no such file", "file": "not a directory",
		"planted": "symbolic link", "/proc/self": "/proc",
	} {
		b.box.Supctl("apply", "--force", "--to", to).WantCode(125).WantErr(problem)
	}
	b.box.Supctl("diff", "--patch", "--to", private).WantCode(125).WantNowhere("secret")
	s.Reload(fmt.Sprintf("shared_roots: [%s]", b.dir))
	b.box.Supctl("apply", "--to", mine).WantCode(125).WantErr("the operator shares only")
	b.Host("find", bobs, mine, "-type", "f").WantOut("")
	b.box.Supctl("apply", "--to", "sub").OK()
	b.Host("cat", "sub/f").WantOut("box\n")
}
