package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const inBubblewrap = "bwrap --unshare-all --bind / / --proc /proc --dev /dev "

func TestBubblewrapRunsOnlyInANestedSandboxAndMeetsItsRules(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	testenv.RequireTool(t, "/usr/bin/bwrap")
	s := harness.Start(t)
	s.Sh(inBubblewrap+"true").WantFailure().WantErr(filterRefused, "only with --nested")

	box := s.Launch("--nested", "--allow", "a.test")
	box.Sh(inBubblewrap + "--share-net sh -c 'echo $$; curl -sS http://a.test/'").WantOut("2\na.test / via 192.0.2.10\n")
	box.Sh(inBubblewrap + "--share-net curl -sS http://b.test/").WantCode(6)
	if counters := box.Counters(); harness.HostCounters(counters, "a.test").GetRxBytes() == 0 {
		t.Errorf("the counters are %v", counters)
	}
	crashAndRestart(s)
	box.Sh(inBubblewrap + "true").OK()
	report := box.Inspect().Isolation
	if waivers := report.GetWaivers(); report.GetMessage() != "" || len(waivers) != 1 || waivers[0].GetField() != "nested" {
		t.Errorf("the report is %v", report)
	}

	s.Reload("allow_nested: false")
	_, err := s.Stub().Launch(harness.Context(t), &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{Nested: true}})
	harness.Refusal{Code: codes.PermissionDenied, Reason: "POLICY_CONFLICT", Field: "spec.nested"}.Check(t, err)
	s.Sh("true").OK()
}

func TestPeerInANestedNetworkNamespaceIsRefused(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s := harness.Start(t)
	supctl := harness.Binary(t, "supctl")
	argv := []string{"unshare", "--map-current-user", "--net", "--pid", "--fork", "--cgroup", supctl, "--socket", s.Socket, "ls", "-q"}
	box := s.Launch("--nested", "--mount", supctl, "--mount", filepath.Dir(s.Socket))
	box.Exec(argv...).WantCode(125).WantErr("no calls from inside a sandbox")
	// A rootless container of the user's own is an ordinary caller.
	s.Host(argv[0], argv[1:]...).WantOut(box.ID + "\n")
}

func TestNestedSandboxCanWriteNothingOnTheHost(t *testing.T) {
	s := harness.Start(t)
	work, other := s.TempDir(harness.File{Name: "f", Content: "old\n"}), s.TempDir()
	for want, flags := range map[string]string{
		"make it read-only":   "--mount " + other + ":rw",
		"use sync or private": "--workspace " + work + " --git shared",
		"leave this out":      "--workspace " + work + ":ro",
	} {
		s.Sh("true", strings.Fields(flags)...).OK()
		s.Sh("true", strings.Fields(flags+" --nested")...).WantCode(125).WantErr("with --nested", want)
	}

	// Through the API, since supctl would ask for copy_on_write itself.
	launched, err := s.Stub().Launch(harness.Context(t), &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{
		Nested: true, Workspace: &cordonv1.Workspace{Source: work}, Mounts: []*cordonv1.Mount{{Source: other, Target: "/mnt/other"}},
	}})
	harness.Check(t, err)
	box := s.Sandbox(launched.GetSandbox().GetId())
	box.Exec("unshare", "-Urm", "--cgroup", "sh", "-c", `echo new >f; chmod 4755 f && echo setuid
		for dir in /mnt/other /usr; do mount -o remount,bind,rw $dir && echo remounted $dir; done; touch /mnt/other/x
		umount -l /sys/fs/cgroup && echo uncovered
		# Older kernels refuse the mount itself.
		mkdir /tmp/group; mount -t cgroup2 none /tmp/group && true >>/tmp/group/cgroup.procs || echo closed`).WantOut("setuid\nclosed\n")
	if text := harness.ReadFile(t, work+"/f"); text != "old\n" || harness.Exists(other+"/x") {
		t.Fatalf("the host has %q", text)
	}
	box.Teardown()
	box.Supctl("apply").OK()
	s.Host("sh", "-c", `cat $0; stat -c %a $0`, work+"/f").WantOut("new\n755\n")
}

// renameFromElsewhere renames each file that it is given to NAME.moved. It does so from a mount
// namespace that lacks the sandbox's mounts, where the kernel does not protect their mount points.
const renameFromElsewhere = `import ctypes, os, sys
libc, workspace = ctypes.CDLL(None), os.open(".", os.O_PATH)
assert libc.unshare(0x10020000) == 0 and libc.mount(b"none", b"/dev/shm", b"tmpfs", 0, None) == 0
os.chdir("/dev/shm")
assert libc.pivot_root(b".", b".") == 0 and libc.umount2(b".", 2) == 0
for name in sys.argv[1:]:
    try:
        os.rename(name, name + ".moved", src_dir_fd=workspace, dst_dir_fd=workspace)
        print("moved", name)
    except OSError:
        pass`

func TestSecretsStayHiddenFromNestedMountNamespaces(t *testing.T) {
	python := testenv.RequireTool(t, "/usr/bin/python3")
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `secret=`+routeSecret+`; repo w; repo w/x/y/deep; cd w; mkdir keys; chmod 750 d
		for f in hidden hidden.bak keys/k d/key; do echo $secret >$f; done; ln hidden x/link; echo KEY=$secret >.env
		repo locked/r; cp .env .env.locked; chmod 0 locked .env.locked`)
	box := g.launch("--nested", "--keep", "--hide", "hidden", "--hide", "keys", "--route", "name=api,url=https://a.test,file="+g.dir+"/w/d/key")
	search := func() {
		t.Helper()
		box.Exec("unshare", "-Urm", "sh", "-c", `chmod 700 locked .env.locked; umount -l hidden keys .git; mkdir -p /tmp/m; mount --bind . /tmp/m; mount -t overlay -o lowerdir=x:d none /tmp/m
			grep -rs '' . /tmp/m`).WantOutHas("KEY=cordon-placeholder", "cordon-placeholder@a.test").WantNowhere(routeSecret).WantNowhere(gitToken)
	}
	search()
	stopAndStart(box)
	search()
	g.host("cd w; cp hidden hidden.tmp; cp hidden .hidden.swp; mv hidden.tmp hidden")
	search()
	box.Sh("stat -c %a d; echo work >d/new").WantOut("750\n")

	// The last command of this sandbox, since it then lacks some of its mounts.
	box.Sh(python+` -c "$RENAME" hidden hidden.bak d/key .env keys .git d x; grep -rs '' .`, "--env", "RENAME="+renameFromElsewhere).
		WantOutHas("moved hidden\n", "moved d/key\n", "moved .env\n").WantNowhere(routeSecret).WantNowhere(gitToken)
	box.Teardown()
	box.Supctl("diff", "--patch").WantOutHas("+work", "SKIPPED").WantNowhere(routeSecret)
	box.Supctl("apply")
	g.want("cd w; cat d/new hidden d/key .env", strings.Join([]string{"work", routeSecret, routeSecret, "KEY=" + routeSecret}, "\n"))
}

func TestNestedSandboxRefusesToHideWhatItCouldReach(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "key", Content: "secret"})
	flags := []string{"--mount", dir, "--hide", dir + "/key"}
	s.Sh("cat "+dir+"/key", flags...).WantOut("")
	s.Sh("true", slices.Concat(flags, []string{"--nested"})...).WantCode(125).WantErr("works only in the workspace, /etc and /opt")

	s.Sh("unshare -Urm sh -c 'umount -l /etc/profile; cat /etc/profile'", "--nested", "--hide", "/etc/profile").WantCode(0).WantOut("")
}

func TestNestedUserNamespaceCannotShedTheCallersGroups(t *testing.T) {
	python := testenv.RequireTool(t, "/usr/bin/python3")
	s := harness.Start(t)
	user := harness.User{UID: 41003, GID: 42003, Groups: []uint32{42004}}
	dir := harness.TempDir(t, harness.Root, harness.File{Name: "open", Content: "open\n"}, harness.File{Name: "closed", Content: "closed\n"})
	harness.Check(t, errors.Join(os.Chmod(dir, 0o755), os.Chown(dir+"/closed", 0, 42004), os.Chmod(dir+"/closed", 0o604)))
	// The parent writes the maps, so that the kernel itself would allow the child's setgroups.
	const script = `import ctypes, os, signal
child = os.fork()
if child == 0:
    assert ctypes.CDLL(None).unshare(0x10000000) == 0
    os.kill(os.getpid(), signal.SIGSTOP)
    os.setgroups([])
    os.execvp("cat", ["cat", "/mnt/open", "/mnt/closed"])
os.waitpid(child, os.WUNTRACED)
for name in "uid_map", "gid_map":
    with open(f"/proc/{child}/{name}", "w") as f: f.write("0 0 1")
os.kill(child, signal.SIGCONT)
os.wait()`
	s.As(user).Run(append(imageOfHostPrograms(t, user), "--root", "--nested", "--mount", dir+":/mnt", "--", python, "-c", script)...).
		WantOut("open\n").WantErr("Permission denied")
}
