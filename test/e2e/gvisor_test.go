package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

const gVisor = "--isolation=gvisor"

// startWithRunsc starts a supervisor that has runsc, with further keys under gvisor.
func startWithRunsc(t *testing.T, keys ...string) *harness.Supervisor {
	t.Helper()
	return harness.Start(t, harness.Config("gvisor: {"+strings.Join(append(keys, "runsc: "+harness.Runsc(t)), ", ")+"}"))
}

// wantKernel checks the isolation report against what a command sees.
func wantKernel(t *testing.T, box harness.Sandbox, want cordonv1.IsolationMode) {
	t.Helper()
	report := box.Inspect().Isolation
	if report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED || report.GetMechanisms().GetKernel() != want {
		t.Errorf("want %v in the report %v", want, report)
	}
	isHosts := box.Exec("cat", "/proc/version").WantCode(0).Stdout == harness.ReadFile(t, "/proc/version")
	if isHosts != (want == cordonv1.IsolationMode_ISOLATION_MODE_NATIVE) {
		t.Errorf("want %v, but a command that sees the host's kernel is %v", want, isHosts)
	}
}

func TestWithoutRunscALaunchUnderGVisorFailsAndSaysHowToGetIt(t *testing.T) {
	s := harness.Start(t, harness.Config("gvisor: {runsc: /absent/runsc}"))
	s.Sh("echo ran", gVisor).WantCode(125).WantNowhere("ran\n").WantErr("not installed at /absent/runsc", "make install-runsc")
	s.Supctl("doctor").WantFailure().WantOutHas("gvisor", "make install-runsc")
	s.Sh("echo ran", "--isolation=native").WantOut("ran\n")
	s.Sh("echo ran", "--isolation=kvm").WantCode(125).WantErr("native", "gvisor")
}

func TestARunscWithoutItsKernelIsRefusedByName(t *testing.T) {
	dir := harness.TempDir(t, harness.Root, harness.File{Name: "runsc", Content: "#!/bin/sh\n"})
	s := harness.Start(t, harness.Config("gvisor: {runsc: "+dir+"/runsc}"))
	s.Sh("echo ran", gVisor).WantCode(125).WantNowhere("ran\n").WantErr("too old", dir+"/gvisor-bin/gvisor_sentry", "make install-runsc")
}

func TestAProgramThatIsNotRunscStartsNoSandbox(t *testing.T) {
	s := harness.Start(t, harness.Config("gvisor: {runsc: "+harness.ChangedRunsc(t, "runsc", func(string) string { return harness.ReadFile(t, harness.Binary(t, "supctl")) })+"}"))
	s.Sh("echo ran", gVisor).WantCode(125).WantNowhere("ran\n").WantErr("runsc has failed")
}

func TestTheReportSaysWhichKernelRuns(t *testing.T) {
	s := startWithRunsc(t)
	wantKernel(t, s.Launch(), cordonv1.IsolationMode_ISOLATION_MODE_NATIVE)
	box := s.Launch(gVisor)
	wantKernel(t, box, cordonv1.IsolationMode_ISOLATION_MODE_GVISOR)
	box.Supctl("inspect").WantOutHas("gVisor")
	s.Supctl("doctor").WantOutHas("runsc started a kernel")
}

func TestTheOperatorCanRequireGVisorOfAUserOrAGroup(t *testing.T) {
	s := startWithRunsc(t, fmt.Sprintf("required_users: [%d]", harness.Alice.UID), "required_groups: [42500]")
	member := harness.Bob
	member.Groups = []uint32{42500}
	for _, bound := range []harness.Caller{s.Caller, s.As(member)} {
		bound.Sh("echo ran", "--isolation=native").WantCode(125).WantErr("the operator requires gvisor")
		wantKernel(t, bound.Launch(), cordonv1.IsolationMode_ISOLATION_MODE_GVISOR)
	}
	wantKernel(t, s.As(harness.Bob).Launch(), cordonv1.IsolationMode_ISOLATION_MODE_NATIVE)
	s.Sh("true", "--workspace", s.TempDir()).WantErr("the workspace is copy-on-write")
}

func TestRunscHasNoRightThatItsCallerLacks(t *testing.T) {
	const ownGroup, barredGroup = 42500, 42501
	s := startWithRunsc(t)
	user := harness.Alice
	user.Groups = []uint32{ownGroup, barredGroup}
	dir := s.TempDir()
	for _, f := range []struct {
		name     string
		uid, gid int
		mode     os.FileMode
	}{
		{"own", int(user.UID), int(user.GID), 0o600}, {"groups", 0, ownGroup, 0o640}, {"public", 0, 0, 0o644},
		{"roots", 0, 0, 0o640}, {"bobs", int(harness.Bob.UID), int(user.GID), 0o600}, {"barred", 0, barredGroup, 0o604},
	} {
		path := filepath.Join(dir, f.name)
		harness.WriteFile(t, harness.Root, path, f.name+"\n")
		harness.Check(t, os.Chown(path, f.uid, f.gid))
		harness.Check(t, os.Chmod(path, f.mode))
	}
	const readAll = "cat * 2>/dev/null; true"
	outside := s.As(user).In(dir).Host("sh", "-c", readAll).WantOut("groups\nown\npublic\n").Stdout

	image := "--image=" + imageDirectory(t, user, imageBase(t)...)
	for _, flags := range [][]string{nil, {image, "--root"}} {
		box := s.As(user).Launch(append(flags, gVisor, "--mount", dir+":/host")...)
		box.Sh("cd /host; " + readAll).WantOut(outside)
		// Root can do this to gVisor's mount, but not to the host's.
		box.Sh("mount -o remount,bind,rw /host; echo changed >/host/own").WantFailure()
		if got := harness.ReadFile(t, dir+"/own"); got != "own\n" {
			t.Errorf("with %q, a read-only file became %q", flags, got)
		}
		ids, seen := regexp.MustCompile(`(?m)^(Uid|Gid|Groups):.*$`), 0
		want := fmt.Sprintf("Uid: %[1]d %[1]d %[1]d %[1]d Gid: %[2]d %[2]d %[2]d %[2]d Groups: %[2]d %d %d", user.UID, user.GID, ownGroup, barredGroup)
		for _, p := range s.Processes() {
			if strings.Contains(p.Cgroup, box.ID) && strings.HasPrefix(p.Command, "runsc-") {
				seen++
				lines := ids.FindAllString(harness.ReadFile(t, fmt.Sprintf("/proc/%d/status", p.PID)), -1)
				if got := strings.Join(strings.Fields(strings.Join(lines, " ")), " "); got != want {
					t.Errorf("with %q, %.20s has %q, want %q", flags, p.Command, got, want)
				}
			}
		}
		if seen < 2 {
			t.Errorf("with %q, found %d of the kernel and its file server", flags, seen)
		}
	}
}

func TestRootUnderGVisorFindsNothingOfTheHostsKernelBeneathItsMounts(t *testing.T) {
	s := startWithRunsc(t)
	box := s.Launch(gVisor, "--image", imageDirectory(t, s.User, imageBase(t)...), "--root")
	box.Sh("mkdir /under && mount --bind / /under && cd /under && test -e bin/busybox && find proc sys dev run/cordon").
		WantOut("proc\nsys\ndev\nrun/cordon\n")
}

func TestDockerWithoutRootSaysWhatItNeeds(t *testing.T) {
	startWithRunsc(t).Sh("/run/cordon/bin/cordon-dockerd", gVisor).WantCode(1).WantErr("--root")
}

func TestUnderGVisorWhatReachesTheHostPassesApply(t *testing.T) {
	s := startWithRunsc(t)
	dir := s.TempDir(harness.File{Name: "file", Content: "old\n"}, harness.File{Name: "key", Content: "secret\n"}, harness.File{Name: "fixed", Content: "old\n"})
	s.Sh("echo ran", gVisor, "--mount", dir+":/out:rw").WantCode(125).WantErr("nothing on the host is writable", "--isolation gvisor")

	box := s.Launch(gVisor, "--workspace", dir, "--hide", "key", "--protect", "fixed")
	box.Sh("echo new >file; chmod u+s file; cat file key; ! echo new >fixed").WantOut("new\n")
	if got := harness.ReadFile(t, dir+"/file"); got != "old\n" {
		t.Errorf("before apply the host has %q", got)
	}
	box.Teardown()
	box.Supctl("apply").OK()
	info, err := os.Stat(dir + "/file")
	harness.Check(t, err)
	if got := harness.ReadFile(t, dir+"/file"); got != "new\n" || info.Mode()&os.ModeSetuid != 0 {
		t.Errorf("after apply the host has %q, with the mode %v", got, info.Mode())
	}
}

func TestUnderGVisorNoOtherUserOfAnImageOwnsAChangeToTheWorkspace(t *testing.T) {
	s := startWithRunsc(t)
	dir := s.TempDir()
	box := s.Launch(gVisor, "--image", imageDirectory(t, s.User, imageBase(t)...), "--root", "--workspace", dir)
	box.Sh("chmod 777 .; touch new /own; chown service new /own; su service -c 'touch foreign'; stat -c '%n %U' * /own").WantOut("new root\n/own service\n")
}

func TestUnderGVisorFileCallsFillADirectoryThatCommandsOnlyRead(t *testing.T) {
	s := startWithRunsc(t)
	dir := s.TempDir(harness.File{Name: "note", Content: "uploaded"}, harness.File{Name: "spec.yaml", Content: "layout: {uploads: {target: /uploads}}"})
	box := s.Launch(gVisor, "-f", dir+"/spec.yaml", "--tmpfs", "/scratch:1MiB")
	s.Supctl("cp", dir+"/note", box.ID+":/uploads/note").OK()
	box.Sh("cp /uploads/note /scratch; cat /scratch/note; ! rm /uploads/note && ! ls /run/cordon/shelves && ! head -c 2M /dev/zero >/scratch/large").WantOut("uploaded")
}

func TestUnderGVisorASandboxKeepsItsProcessesAndNetworkThroughARestart(t *testing.T) {
	harness.Runsc(t)
	s := harness.Start(t, harness.Survivable())
	box := s.Launch(gVisor, "--allow", "a.test", "--allow", "[2001:db8::10]")
	box.Sh("sleep 1000 >/dev/null 2>&1 & echo $! >/tmp/pid").OK()
	s.Kill()
	s.Restart()
	box.Sh("kill -0 $(cat /tmp/pid) && curl -sS http://a.test/ 'http://[2001:db8::10]/'").WantOutHas("via 192.0.2.10", "via 2001:db8::10")
	box.Sh("curl -sS http://b.test/").WantCode(6).WantErr("refused b.test")
	wantKernel(t, box, cordonv1.IsolationMode_ISOLATION_MODE_GVISOR)
}

func TestUnderGVisorPrivateFilesCountTowardsTheMemoryAtWhichACommandIsKilled(t *testing.T) {
	s := startWithRunsc(t)
	const grow = `import time
held = []
for _ in range(150):
    held.append(b"x" * 2**20); time.sleep(0.002)`
	box := s.Launch(gVisor, "--memory", "256MiB")
	box.Exec("python3", "-c", grow).WantCode(0)
	box.Sh("cat /dev/zero >/tmp/full").WantErr("No space left")
	box.Exec("python3", "-c", grow).WantCode(137).WantErr("out of memory")
	box.Sh("rm /tmp/full").OK()
	box.Exec("python3", "-c", grow).WantCode(0)
}
