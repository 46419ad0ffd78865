package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// bulkyLaunch asks for a sandbox whose spec takes a million bytes.
func bulkyLaunch() *cordonv1.LaunchRequest {
	env := map[string]string{}
	for i := range 10 {
		env[fmt.Sprint("V", i)] = strings.Repeat("x", 100_000)
	}
	return &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{Env: env}}
}

func TestStoredSpecsRefuseTheirCallersLaunchesAndNotItsTeardowns(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {buffers: 8MiB, sandboxes: 64}"))
	small, stub, ctx := s.Launch(), s.Stub(), harness.Context(t)
	var bulky []harness.Sandbox
	for range 8 {
		got, err := stub.Launch(ctx, bulkyLaunch())
		harness.Check(t, err)
		bulky = append(bulky, s.Sandbox(got.GetSandbox().GetId()))
	}
	_, err := stub.Launch(ctx, bulkyLaunch())
	quotaRefusal("", "per_caller.buffers").Check(t, err)
	_, err = s.As(harness.Bob).Stub().Launch(ctx, bulkyLaunch())
	harness.Check(t, err)

	// Rules that are added later take it past the limit, which a restart does not forget.
	allow := make([]string, 5000)
	for i := range allow {
		allow[i] = fmt.Sprintf("h%d.%[2]s.%[2]s.%[2]s.test", i, strings.Repeat("x", 60))
	}
	grown := s.Launch("--allow", "a.test")
	grown.Supctl("allow", allow...).OK()
	crashAndRestart(s)
	grown.Exec("true").WantCode(125).WantErr("per_caller.buffers")
	grown.Supctl("allow", "b.test").WantCode(125).WantErr("per_caller.buffers")
	grown.Supctl("revoke", "a.test").OK()
	small.Exec("true").OK()
	bulky[0].Teardown()
	bulky[1].Teardown()
	grown.Exec("true").OK()
	s.Sh("true").OK()
}

func TestLargeEndedRecordsMakeWaySooner(t *testing.T) {
	// Each launch is refused before its first step, and so costs its caller least.
	s := harness.Start(t, harness.Config("per_caller: {buffers: 8MiB, descriptors: 1}"))
	fail := func(c harness.Caller, request *cordonv1.LaunchRequest) {
		request.NoWait = true
		for stub, n := c.Stub(), 0; n < 20; n++ {
			got, err := stub.Launch(harness.Context(t), request)
			harness.Check(t, err)
			_, err = stub.Get(harness.Context(t), &cordonv1.GetRequest{Sandbox: got.GetSandbox().GetId(), Wait: true})
			harness.Check(t, err)
		}
	}
	bob := s.As(harness.Bob)
	fail(bob, &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{}})
	fail(s.Caller, bulkyLaunch())
	for range 2 {
		if small, large := len(bob.List("-a")), len(s.List("-a")); small != 20 || large != 16 {
			t.Errorf("%d small records are kept and %d large ones, want 20 and 16", small, large)
		}
		crashAndRestart(s)
	}
}

// spooled returns how much memory the supervisor's spools take.
func spooled(t *testing.T, s *harness.Supervisor) (total int64) {
	t.Helper()
	descriptors, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", s.PID()))
	harness.Check(t, err)
	for _, path := range descriptors {
		var stat syscall.Stat_t
		if target, _ := os.Readlink(path); strings.Contains(target, "cordon-spool") && syscall.Stat(path, &stat) == nil {
			total += stat.Blocks * 512
		}
	}
	return total
}

func TestKeptOutputIsBoundedForEachCallerAndAReaderStillLosesNothing(t *testing.T) {
	const commands, limit = 12, 8 << 20
	s := harness.Start(t, harness.Config("per_caller: {buffers: 8MiB}"))
	box := s.Launch()
	for range commands {
		box.Sh("head -c 4M /dev/zero; head -c 4M /dev/zero >&2; echo >>/tmp/done; exec sleep 600", "--detach").OK()
	}
	testenv.Eventually(t, "all the output", func() bool { return len(box.Sh("cat /tmp/done 2>/dev/null; true").Stdout) == commands })
	if taken := spooled(t, s); taken < limit/2 || taken > limit+(commands+1)*512<<10 {
		t.Errorf("the spools take %d bytes, with a limit of %d", taken, limit)
	}
	if got := box.Exec("seq", "1000000").OK(); len(got) != 6888895 || !strings.HasSuffix(got, "\n999999\n1000000") {
		t.Errorf("an attached command gave %d bytes", len(got))
	}

	replayed := func(box harness.Sandbox) int {
		id := box.Sh("head -c 2M /dev/zero", "--detach").OK()
		box.Supctl("wait", id).OK()
		return len(box.Supctl("attach", id).WantCode(0).Stdout)
	}
	if n := replayed(s.As(harness.Bob).Launch()); n != 1<<20 {
		t.Errorf("another caller gets %d bytes of an ended command", n)
	}
	box.Teardown()
	if n := replayed(s.Launch()); n != 1<<20 {
		t.Errorf("with room again, the caller gets %d bytes", n)
	}
}
