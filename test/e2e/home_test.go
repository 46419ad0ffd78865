package e2e

import (
	"fmt"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestWorkspaceThatHoldsTheHomeIsRefusedUnderAnyName(t *testing.T) {
	s := harness.Start(t)
	top := s.TempDir(harness.File{Name: "data/ann/.ssh/key", Content: "key\n"}, harness.File{Name: "data/ann/app/f", Content: "f\n"})
	home := top + "/home/ann"
	harness.Bind(t, harness.Alice, top+"/data/ann", home)
	harness.Symlink(t, harness.Alice, home, top+"/other/link")
	harness.Symlink(t, harness.Alice, home, top+"/other/ann")
	alice := s.Env("HOME=" + home)
	for _, dir := range []string{home, home + ":ro", top + "/home", top, top + "/other/link", top + "/data/ann", top + "/data", "/"} {
		alice.Sh("true", "--workspace", dir).WantCode(125).WantErr("home", "--mount")
	}
	alice.In(home).Sh("true", "--workspace", ".", "--cow").WantCode(125).WantErr("set HOME", "--mount "+home+":rw")
	alice.Supctl("mcp", "--workspace", home).WantCode(125).WantErr("--mount")
	scheduleAdd(alice, "job", "true", "--workspace", home).WantCode(125).WantErr("--mount")

	alice.Sh("cat f", "--workspace", home+"/app").WantOut("f\n")
	alice.Sh("cat link/.ssh/key", "--workspace", top+"/other").WantFailure().WantErr("No such file")
	alice.Sh("cat .ssh/key", "--mount", home+":rw", "--cwd", home).WantOut("key\n")
	alice.Sh("cat /host"+home+"/.ssh/key", "--mount", "/:/host").WantOut("key\n")
	// Containers often have these.
	for _, other := range []string{"/", home + "/app/missing", "."} {
		s.In(home+"/app").Env("HOME="+other).Sh("cat f", "--workspace", ".").WantOut("f\n")
	}
}

func TestHomeInTheAccountIsRefusedWhateverHOMESays(t *testing.T) {
	home := harness.TempDir(t, harness.Alice, harness.File{Name: "app/f", Content: "f\n"})
	s := certificateHost(t, fmt.Sprintf("echo ann:x:%d:%d::%s:/bin/sh >>/etc/passwd", harness.Alice.UID, harness.Alice.GID, home))
	// Root's workload runs as the workspace's owner, as it does under sudo.
	for _, c := range []harness.Caller{s.Caller, s.Env("HOME=/nowhere"), s.As(harness.Root)} {
		c.Sh("true", "--workspace", home).WantCode(125).WantErr("the home directory of ann", "--mount")
		c.Sh("cat f", "--workspace", home+"/app").WantOut("f\n")
	}
	s.Sh("pwd; touch made", "--mount", home+":rw", "--cwd", home).WantOut(home + "\n")
}

func TestStoredScheduleFailsOnceItsWorkspaceHoldsTheHome(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir()
	alice := s.Env("HOME=" + dir + "/home")
	scheduleAdd(alice, "job", "echo ran", "--workspace", dir).OK()
	alice.Supctl("schedule", "run", "job").WantOut("ran\n")
	harness.Mkdir(t, harness.Alice, dir+"/home")
	alice.Supctl("schedule", "run", "job").WantCode(125).WantErr("your home directory", "--mount")
}
