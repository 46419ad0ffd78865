package e2e

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestCowGivesTheCallerNoNewAccess(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "echo mine > mine")
	harness.WriteFile(t, harness.Root, filepath.Join(b.dir, "secret"), "hunter2")
	harness.WriteFile(t, harness.Root, filepath.Join(b.dir, "roots/f"), "root's")
	harness.Check(t, os.Chmod(filepath.Join(b.dir, "secret"), 0o600))
	b.launch("cat mine roots/f; echo more >> mine")
	for _, script := range []string{"cat secret", "echo x >> roots/f", "touch roots/new", "chmod 644 secret"} {
		b.box.Sh(script).WantFailure()
	}
	// Renaming it has the overlay copy it, with more than the caller's rights.
	b.inside("mv secret moved")
	b.box.Sh("cat moved").WantFailure()
	b.box.Supctl("diff", "--patch").WantNowhere("hunter2").WantOutHas("SKIPPED: it cannot be read", "+more")

	// It was not copied, so it must not be deleted either.
	b.box.Supctl("apply").OK()
	if got := harness.ReadFile(t, filepath.Join(b.dir, "secret")); got != "hunter2" {
		t.Errorf("the host's file is now %q", got)
	}
}

func TestCowKeepsTheACLOfTheWorkspaceItself(t *testing.T) {
	s := harness.Start(t)
	dir := s.As(harness.Root).TempDir(harness.File{Name: "f", Content: "text"})
	type entry struct {
		Tag, Perm uint16
		ID        uint32
	}
	// Everybody may do everything, but Alice may only read.
	acl, err := binary.Append([]byte{2, 0, 0, 0}, binary.LittleEndian, []entry{{1, 7, 0}, {2, 5, harness.Alice.UID}, {4, 7, 0}, {0x10, 7, 0}, {0x20, 7, 0}})
	harness.Check(t, err)
	harness.Check(t, unix.Setxattr(dir, "system.posix_acl_access", acl, 0))
	s.Sh("cat f; touch new", "--workspace", dir, "--cow").WantFailure().WantOutHas("text")
	s.As(harness.Bob).Sh("touch new", "--workspace", dir, "--cow").OK()
}

func TestCowWorkloadCannotForgeADeletion(t *testing.T) {
	testenv.RequireTool(t, "python3")
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "mkdir d; touch d/f").launch("touch d/new")
	b.box.Sh("mknod d/w c 0 0").WantFailure()
	b.box.Exec("python3", "-c", `
import os
os.setxattr("d", "user.plain", b"y")
try: os.setxattr("d", "user.overlay.opaque", b"y")
except OSError: pass`).OK()
	b.wantChanges("added d/new")
}

func TestCowNeverWritesGitOrSpecialFilesOrSetuid(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // It keeps named pipes to itself.
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "echo old > tool; chmod 6755 tool")
	b.launch("mkdir -p .git/hooks; echo x > .git/hooks/pre-commit; mkfifo fifo; mv tool renamed")
	b.box.Teardown()
	b.box.Supctl("apply", "--force").WantCode(0).WantErr("applied 2 changes", "4 changes cannot be applied")
	b.Host("sh", "-c", "ls -A; stat -c %a renamed").WantOut("renamed\n755\n")
	b.box.Supctl("diff").WantOutHas(".git/hooks/pre-commit  (SKIPPED: the workspace's .git is never written)")
}

func TestCowApplyReplacesALinkAndNotItsTarget(t *testing.T) {
	s := harness.Start(t)
	outside := s.TempDir(harness.File{Name: "f", Content: "outside"})
	before := cowTree(t, outside)
	b := newCowBed(t, s.Caller, "ln -s "+outside+" dir; ln -s "+outside+"/f file; ln "+outside+"/f hard")
	b.launch("rm dir file; mkdir dir; echo box > dir/f; echo box > file; echo box > hard; ln -s " + outside + "/f peek")
	b.box.Supctl("diff", "--patch", "dir", "file", "peek").WantCode(0).WantNowhere("-outside").WantNowhere("+outside")
	b.box.Supctl("apply").OK()
	b.Host("cat", "dir/f", "file", "hard").WantOut("box\nbox\nbox\n")
	b.dir = outside
	b.wantTree(before)
}

func TestCowApplyRefusesAnotherDirectoryAtTheSamePath(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "mkdir ws")
	b.dir = filepath.Join(b.dir, "ws")
	b.launch("touch f").box.Teardown()
	b.onHost("mv ws was")
	b.box.Supctl("apply").WantCode(125).WantErr("the changes are kept", "no such file")
	b.onHost("mkdir ws")
	b.box.Supctl("apply", "--force").WantCode(125).WantErr("no longer the directory")
	b.onHost("rmdir ws; mv was ws")
	b.box.Supctl("apply").OK()
	b.Host("ls", "ws").WantOut("f\n")
}

// cowMount mounts a tmpfs in the world's own mount namespace, until unmount or the test's end.
func cowMount(t *testing.T, dir string, flags uintptr) (unmount func()) {
	t.Helper()
	harness.Check(t, unix.Mount("test", dir, "tmpfs", flags, "mode=777"))
	unmount = func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }
	t.Cleanup(unmount)
	return unmount
}

func TestCowRefusesAWorkspaceWithAMountInIt(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "mkdir 'a mount'")
	unmount := cowMount(t, filepath.Join(b.dir, "a mount"), 0)
	b.Sh("true", "--workspace", ".", "--cow").WantCode(125).WantErr(b.dir + `/a mount" is a mount point`)
	wantNoChangeSets(t, s)
	unmount()

	before := harness.ReadFile(t, "/proc/self/mountinfo")
	if table := b.launch("true").inside("cat /proc/self/mountinfo"); strings.Contains(table, s.StateDir) {
		t.Errorf("the sandbox is told of the state directory:\n%s", table)
	}
	if after := harness.ReadFile(t, "/proc/self/mountinfo"); after != before {
		t.Errorf("the host's mounts were\n%s\nand are\n%s", before, after)
	}
}

func TestCowKeepsNoexec(t *testing.T) {
	s := harness.Start(t)
	const script = "cp /bin/true . && ./true"
	dir := s.TempDir()
	s.Sh(script, "--workspace", dir, "--cow").OK()
	cowMount(t, dir, unix.MS_NOEXEC)
	s.Sh(script, "--workspace", dir, "--cow").WantCode(126)
}

func TestCowWorksForRoot(t *testing.T) {
	s := harness.Start(t)
	for owner, ids := range map[*harness.User]string{&harness.Root: "0:0", &harness.Bob: "41002:42002"} {
		b := newCowBed(t, s.As(*owner), "mkdir -m 700 d; echo old > d/f; touch gone")
		b.Caller = b.As(harness.Root)
		b.launch("echo new >> d/f; rm gone; mkdir e; touch e/f").box.Teardown()
		b.wantChanges("modified d/f", "added e", "added e/f", "deleted gone")
		b.box.Supctl("apply").OK()
		b.Host("sh", "-c", "cat d/f; find . -printf '%U:%G\n' | sort -u").WantOut("old\nnew\n" + ids + "\n")
	}
	wantNoChangeSets(t, s)
}
