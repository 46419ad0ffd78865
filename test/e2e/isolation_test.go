package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func initPID(t *testing.T, s *harness.Supervisor, box harness.Sandbox) int {
	t.Helper()
	for _, p := range s.Processes() {
		if strings.HasSuffix(p.Cgroup, box.ID+"/init") {
			return p.PID
		}
	}
	t.Fatalf("sandbox %s has no init", box.ID)
	return 0
}

// outerNamespace finds the namespace with a sandbox's firewall, by the sockets of its gateway.
func outerNamespace(t *testing.T, s *harness.Supervisor, box harness.Sandbox) string {
	t.Helper()
	box.Exec("getent", "hosts", "a.test").OK()
	gateway, err := unix.PidfdOpen(s.Helper(box, "gateway"), 0)
	harness.Check(t, err)
	defer unix.Close(gateway)
	for target := range 64 {
		socket, err := unix.PidfdGetfd(gateway, target, 0)
		if err != nil {
			continue
		}
		namespace, err := unix.IoctlRetInt(socket, unix.SIOCGSKNS)
		if _ = unix.Close(socket); err != nil {
			continue
		}
		t.Cleanup(func() { _ = unix.Close(namespace) })
		path := fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), namespace)
		if strings.Contains(s.As(harness.Root).Host("nsenter", "--net="+path, "nft", "list", "tables").OK(), "cordon") {
			return path
		}
	}
	t.Fatal("the gateway has no socket in a namespace with a firewall")
	return ""
}

func wantUnknown(t *testing.T, report *cordonv1.Isolation, reason cordonv1.IsolationReason, text string) {
	t.Helper()
	if report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_UNKNOWN || report.GetReason() != reason || !strings.Contains(report.GetMessage(), text) {
		t.Fatalf("got %v for %v: %q; want UNKNOWN for %v, with %q", report.GetStatus(), report.GetReason(), report.GetMessage(), reason, text)
	}
}

func TestIsolationReportShowsWhatTheKernelHas(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := harness.Start(t)
	box := s.Launch("--allow", "a.test:80", "--mount", s.TempDir()+":/data", "--memory", "100000000B", "--pids", "50", "--cpus", "0.5")
	box.Exec("curl", "-sS", "http://a.test/").OK()
	report := box.Inspect().Isolation
	m := report.GetMechanisms()
	// Only the kernel rounds the limit to a page.
	page := uint64(os.Getpagesize())
	got := fmt.Sprint(report.GetStatus(), m.GetNamespaces(), m.GetUid(), m.GetCapabilities(), m.GetNoNewPrivs(), m.GetSeccomp(),
		m.GetLimits().GetMemoryBytes(), m.GetLimits().GetPids(), m.GetLimits().GetCpus(), m.GetFirewall().GetAllowed(), report.GetWaivers()[0].GetField())
	want := fmt.Sprint(cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED, []string{"ipc", "mnt", "net", "pid", "uts"}, harness.Alice.UID, 0, true, true,
		100000000/page*page, 50, 0.5, []string{"a.test tcp 80"}, "mounts[0]")
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if !slices.ContainsFunc(m.GetMounts(), func(m *cordonv1.MountInfo) bool { return m.GetTarget() == "/data" && !m.GetWritable() }) {
		t.Errorf("no read-only /data in %v", m.GetMounts())
	}
}

func TestATamperedSandboxIsUnknownAndRefusesCommands(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	testenv.RequireTool(t, "nft")
	nft := func(command string) func(*testing.T, *harness.Supervisor, harness.Sandbox) {
		return func(t *testing.T, s *harness.Supervisor, box harness.Sandbox) {
			s.As(harness.Root).Host("nsenter", "--net="+outerNamespace(t, s, box), "nft", command).OK()
		}
	}
	inside := func(namespace string, argv ...string) func(*testing.T, *harness.Supervisor, harness.Sandbox) {
		return func(t *testing.T, s *harness.Supervisor, box harness.Sandbox) {
			s.As(harness.Root).Host("nsenter", append([]string{"-t", fmt.Sprint(initPID(t, s, box)), namespace}, argv...)...).OK()
		}
	}
	for name, c := range map[string]struct {
		tamper func(*testing.T, *harness.Supervisor, harness.Sandbox)
		says   string
	}{
		"a rule is added":          {nft("insert rule inet cordon prerouting accept"), "prerouting"},
		"the rules are flushed":    {nft("flush ruleset"), "cordon"},
		"a destination is allowed": {nft("add element inet cordon allowed4_0 { 192.0.2.11 . tcp . 80 }"), "192.0.2.11"},
		"an interface is added":    {inside("-n", "ip", "link", "add", "side0", "type", "veth", "peer", "name", "side1"), "side0"},
		"a mount is made writable": {inside("-m", "mount", "--no-mtab", "-o", "remount,bind,rw", "/data"), `writable mount at "/data"`},
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.Start(t)
			box := s.Launch("--allow", "a.test", "--mount", s.TempDir()+":/data")
			if report := box.Inspect().Isolation; report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED {
				t.Fatalf("before: %v", report)
			}
			box.Exec("true").OK()
			c.tamper(t, s, box)
			wantUnknown(t, box.Inspect().Isolation, cordonv1.IsolationReason_ISOLATION_REASON_MISMATCH, c.says)
			box.Exec("true").WantCode(125).WantErr("may not be confined")
		})
	}
}

func TestCommandsRunAgainOnceTheKernelAgreesAgain(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := harness.Start(t)
	box := s.Launch("--pids", "50")
	setLimit := func(limit string) {
		for _, dir := range s.Cgroups() {
			if _, err := os.Stat(dir + "/pids.max"); err == nil && strings.HasSuffix(dir, ".work/"+box.ID) {
				harness.Check(t, os.WriteFile(dir+"/pids.max", []byte(limit), 0))
			}
		}
	}
	setLimit("max")
	wantUnknown(t, box.Inspect().Isolation, cordonv1.IsolationReason_ISOLATION_REASON_MISMATCH, "pid limit is 0, not 50")
	box.Exec("true").WantCode(125)
	setLimit("50")
	box.Exec("true").OK()
}

func TestUnknownIsolationAlwaysHasItsReason(t *testing.T) {
	s := harness.Start(t)
	report := func(c harness.Caller, id string) *cordonv1.Isolation {
		resp, err := c.Stub().GetIsolation(harness.Context(t), &cordonv1.GetIsolationRequest{Sandbox: id})
		harness.Check(t, err)
		return resp.GetIsolation()
	}
	wantUnknown(t, report(s.Caller, "nothing"), cordonv1.IsolationReason_ISOLATION_REASON_NO_SUCH_SANDBOX, "nothing")

	failed := s.Launch("--no-wait", "--mount", "/no/such/path")
	failed.Exec("true").WantCode(125)
	wantUnknown(t, report(s.Caller, failed.ID), cordonv1.IsolationReason_ISOLATION_REASON_LAUNCH_FAILED, "/no/such/path")

	box := s.Launch()
	wantUnknown(t, report(s.As(harness.Bob), box.ID), cordonv1.IsolationReason_ISOLATION_REASON_NO_SUCH_SANDBOX, box.ID)
	running := box.Background("exec", "--", "sh", "-c", "echo ready; sleep 600")
	running.AwaitOut("ready")
	harness.Check(t, syscall.Kill(initPID(t, s, box), syscall.SIGKILL))
	running.Wait().WantCode(137)
	wantEnded(t, box, cordonv1.EventReason_EVENT_REASON_INIT_DIED)
	wantUnknown(t, report(s.Caller, box.ID), cordonv1.IsolationReason_ISOLATION_REASON_ENDED, "init has died")
}

func TestNoDescriptorOfInitsCanBeAWorkingDirectory(t *testing.T) {
	// The supervisor inherits the host's root as descriptor 9.
	s := harness.Start(t, harness.Wrapper("sh", "-c", `exec "$@" 9</`, "sh"))
	box, ctx := s.Client().Sandbox(s.Launch().ID), harness.Context(t)
	startIn := func(dir string) error {
		cmd := box.Command(ctx, "true")
		cmd.Dir = dir
		return cmd.Run()
	}
	harness.Check(t, startIn("/proc/self/root"))
	for fd := range 32 {
		if startIn(fmt.Sprint("/proc/self/fd/", fd)) == nil {
			t.Errorf("a command started in descriptor %d", fd)
		}
	}
}
