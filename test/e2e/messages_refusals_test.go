package e2e

import (
	"regexp"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const filterRefused = "the system call filter refused "

func TestACallThatTheFilterRefusedIsNamedIfTheCommandFails(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s := harness.Start(t)
	testenv.RequireTool(t, "/usr/bin/unshare")
	alice := s.In(s.TempDir())
	alice.Host("sh", "-c", "touch f; chmod u+s f; rm f").OK()
	for name, flags := range map[string]string{"plain": "", "guarded": "--workspace .", "with a guard that traps nothing": "--workspace .:ro"} {
		t.Run(name, func(t *testing.T) {
			box := alice.T(t).Launch(append(strings.Fields(flags), "--volume", "v:/v")...)
			box.Exec("unshare", "-U", "true").WantCode(1).WantErr("Operation not permitted", filterRefused+"unshare:", "only with --nested")
			box.Sh("touch /v/f; chmod u+s /v/f").WantCode(1).WantErr("Operation not permitted", filterRefused+"fchmodat", "on the host")
			box.Sh("chmod g+w /v/f && test ! -u /v/f").OK()
			box.Sh("setsid -w /usr/sbin/chroot /tmp; kill -ABRT $$").WantCode(134).WantErr("aborted", filterRefused+"chroot:", "--mount")
			box.Sh("unshare -U true; true").WantCode(0).WantNowhere("supctl:")
			box.Sh("exit 3").WantCode(3).WantNowhere("supctl:")

			// One command's refusal says nothing about another that runs meanwhile.
			other := box.Background("exec", "--", "sh", "-c", "mkfifo /tmp/go; echo ready; cat /tmp/go; exit 4")
			other.AwaitOut("ready")
			box.Sh("setsid -w unshare -U true; echo >/tmp/go; exit 1").WantErr(filterRefused)
			other.Wait().WantCode(4).WantNowhere("supctl:")
		})
	}
}

// rawCalls lets a Python script make system calls, each of which returns its errno.
const rawCalls = `import ctypes, platform, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
def call(amd64, arm64, *args):
    return ctypes.get_errno() if libc.syscall(amd64 if platform.machine() == "x86_64" else arm64, *args) < 0 else 0
`

func TestCallsThatLibrariesProbeAreNotNamed(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	python := testenv.RequireTool(t, "/usr/bin/python3")
	// io_uring_setup, keyctl and clone3, and then perf_event_open.
	const probes = rawCalls + "print(call(425, 425, 1, 0), call(250, 219, 0, 0), call(435, 435, 0, 0))\n"
	box := harness.Start(t).Launch()
	box.Exec(python, "-c", probes+"sys.exit(1)").WantCode(1).WantOutHas("1 1 38").WantNowhere("supctl:")
	box.Exec(python, "-c", probes+"sys.exit(call(298, 241, 0, 0, 0, 0, 0))").WantCode(1).WantErr(filterRefused + "perf_event_open:")
}

func TestWorkloadCannotAnswerItsOwnRefusedCalls(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	python := testenv.RequireTool(t, "/usr/bin/python3")
	// A filter that allows everything, with a listener and then without, and then unshare.
	const script = rawCalls + `allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7fff0000))
program = ctypes.create_string_buffer(struct.pack("HP", 1, ctypes.addressof(allow)))
print(call(317, 277, 1, 8, program), call(317, 277, 1, 0, program), call(272, 97, 0x10000000))`
	harness.Start(t).Run("--", python, "-c", script).WantOut("16 0 1\n")
}

func TestHostWithoutAListenerStillRefusesWithEPERM(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s := harness.Start(t, harness.Wrapper(testenv.RequireTool(t, "/usr/bin/python3"), "-c", withListener))
	s.Sh("mkdir /tmp/d; chmod g+w /tmp/d && echo allowed; chmod g+s /tmp/d").WantCode(1).WantOutHas("allowed").WantErr("Operation not permitted").WantNowhere("supctl:")
}

func TestMCPNamesACallThatTheFilterRefused(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s := harness.Start(t)
	if got := startMCP(t, s.In(s.TempDir()), nil, "--tool", "exec=allow").sh(t, "", "unshare -U true"); !strings.Contains(got, filterRefused) {
		t.Errorf("the model got %q", got)
	}
}

func TestAdviceForAPathThatTheSandboxLacksShowsIt(t *testing.T) {
	s := harness.Start(t)
	home := s.TempDir(harness.File{Name: "my notes", Content: "text\n"}, harness.File{Name: "plain", Content: "text\n"})
	dir := s.TempDir(harness.File{Name: "here", Content: "text\n"})
	harness.Symlink(t, harness.Alice, home+"/plain", dir+"/planted")
	alice := s.AtHome(home).In(dir)
	advice := regexp.MustCompile(`launch it with: (.*)`)
	for _, command := range []string{"cat ~/'my notes'", `sh -c "cat <$HOME/plain"`, "grep -h --file=$HOME/plain $HOME/plain", "cat here"} {
		got := alice.Script("supctl run -- "+command).WantFailure().WantErr("does not see", "launch it with")
		alice.Script("supctl run " + advice.FindStringSubmatch(got.Stderr)[1] + " -- " + command).WantOut("text\n")
	}
	box := alice.Launch("--workspace", ".:/src")
	box.Exec("cat", home+"/plain").WantCode(1).WantErr("--mount " + home + "/plain")
	box.Exec("cat", dir+"/here").WantCode(1).WantErr("is /src/here in the sandbox")
	box.Exec("echo", home+"/plain").WantCode(0).WantNowhere("supctl:")
	box.Exec("false", "here", "planted", home+"/absent", home, "/", "/tmp", "/etc/passwd", "/dev/null").WantCode(1).WantNowhere("supctl:")
	alice.Run("--workspace", ".", "--hide", "here", "--", "false", dir+"/here").WantCode(1).WantNowhere("supctl:")
}
