package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func isSpare(spares []harness.Spare, box harness.Sandbox) bool {
	return slices.ContainsFunc(spares, func(s harness.Spare) bool { return s.ID == box.ID })
}

func launchFromSpare(t *testing.T, s *harness.Supervisor, c harness.Caller, flags ...string) harness.Sandbox {
	t.Helper()
	spares := s.Spares()
	box := c.Launch(flags...)
	if !isSpare(spares, box) && !harness.UnderGVisor() {
		t.Fatalf("sandbox %s is none of the spares %v", box.ID, spares)
	}
	return box
}

func TestSandboxIsTheSameWithASpareAndWithout(t *testing.T) {
	t.Parallel()
	warm, cold := harness.Start(t), harness.Start(t, harness.Config("spares: 0"))
	user := harness.User{UID: 41003, GID: 42003, Groups: []uint32{42004}}
	workspace := harness.TempDir(t, user, harness.File{Name: "secret", Content: "x"})
	const describe = `id; hostname; umask; cat /etc/passwd /etc/group /etc/hosts /etc/resolv.conf; df -k --output=size /tmp
		stat -c '%n %a %u %g' / /* /home/* /dev/* /run/* /etc/passwd | grep -v ^/proc
		awk '{sub("/cordon-.*[.]work/.*", "/GROUP", $5); print $5, $6, $(NF-2)}' /proc/self/mountinfo | sort
		grep -E '^(Cap|Seccomp|NoNewPrivs|Uid|Gid|Groups|SigIgn|SigBlk)' /proc/self/status; grep -E '^(Cap|Seccomp|Uid|Groups)' /proc/1/status
		ls /proc/self/fd; cat /proc/1/comm /proc/self/oom_score_adj /proc/net/route; curl -s http://a.test/; echo $?`
	for _, flags := range [][]string{
		{},
		{"--allow", "a.test", "--memory", "128MiB", "--workspace", workspace, "--hide", "secret", "--tmpfs", "/home/x/cache:1MiB"},
	} {
		want := cold.As(user).Launch(flags...).Sh(describe).OK()
		if got := launchFromSpare(t, warm, warm.As(user), flags...).Sh(describe).OK(); got != want {
			t.Errorf("with %q, a spare gives\n%s\n\nand not\n%s", flags, got, want)
		}
	}
	if spares := cold.Spares(); len(spares) > 0 {
		t.Errorf("spares: 0 left %v", spares)
	}
}

func TestSpareServesOneSandboxAndIsReplaced(t *testing.T) {
	t.Parallel()
	s := harness.Start(t, harness.Config("spares: 1"))
	before, seen := s.Footprint(), map[string]bool{}
	for _, user := range []harness.User{harness.Alice, harness.Bob, harness.Alice} {
		box := launchFromSpare(t, s, s.As(user), "--allow", "a.test")
		if hosts := box.Counters().GetHosts(); seen[box.ID] || len(hosts) > 0 {
			t.Errorf("sandbox %s has been used before; its counters are %v", box.ID, hosts)
		}
		seen[box.ID] = true
		box.Sh("ls -A /tmp; touch /tmp/mine; curl -sS http://a.test/").WantOut("a.test / via 192.0.2.10\n")
		box.Teardown()
	}
	s.AwaitFootprint(before)
}

func TestRefusedLaunchLeavesItsSpareAndAFailedOneLeavesNothing(t *testing.T) {
	t.Parallel()
	s := harness.Start(t, harness.Config("spares: 1"))
	box := s.Launch("--name", "taken")
	before, spares := s.Footprint(), s.Spares()
	s.Supctl("launch", "--name", "taken").WantCode(125).WantErr(box.ID)
	if now := s.Spares(); !slices.Equal(now, spares) {
		t.Errorf("the spares were %v, and are %v", spares, now)
	}
	s.Supctl("launch", "--workspace", "/no/such/place").WantCode(125).WantErr("/no/such/place")
	s.AwaitFootprint(before)
}

func TestSparesFollowTheConfig(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	for _, n := range []int{3, 0, 1} {
		s.Reload(fmt.Sprint("spares: ", n))
		if spares := s.Spares(); len(spares) != 2*n {
			t.Errorf("spares: %d gives %v", n, spares)
		}
	}
	s.Reload("{spares: 1, network: {stand_in_range: 100.96.0.0/16}}")
	s.Sh("getent hosts a.test", "--allow", "a.test").WantOutHas("100.96.")
	if s.TryReload("spares: -1") || !strings.Contains(s.Log(), "spares: -1 is not between 0 and") {
		t.Error("a negative number of spares was not refused by name")
	}
}

func TestSpareThatHasDiedIsNotUsed(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	before, spares := s.Footprint(), s.Spares()
	for _, spare := range spares {
		harness.Check(t, syscall.Kill(spare.PID, syscall.SIGKILL))
		testenv.Eventually(t, "a spare to die", func() bool {
			status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", spare.PID))
			return strings.Contains(string(status), "(zombie)") && strings.Contains(string(status), "Threads:\t1\n") || len(status) == 0
		})
	}
	box := s.Launch()
	if box.Exec("true").OK(); isSpare(spares, box) {
		t.Errorf("sandbox %s is one of the dead %v", box.ID, spares)
	}
	box.Teardown()
	s.AwaitFootprint(before)
}

func TestMountBeneathOptIsServedWithoutTheSparesRoot(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	before := s.Footprint()
	dir := s.TempDir(harness.File{Name: "f", Content: "here\n"})
	s.Sh("cat /opt/cordon-tool/f; curl -sS http://a.test/", "--mount", dir+":/opt/cordon-tool", "--allow", "a.test").
		WantOut("here\na.test / via 192.0.2.10\n")
	s.AwaitFootprint(before)
}

func TestSparesFollowTheHostsMounts(t *testing.T) {
	t.Parallel()
	s := harness.Start(t, harness.Wrapper("unshare", "--mount"))
	onHost := func(script string) {
		t.Helper()
		s.As(harness.Root).Host("nsenter", "--mount", "--target", fmt.Sprint(s.PID()), "sh", "-ec", script).OK()
	}
	awaitNew := func(old []harness.Spare) {
		t.Helper()
		testenv.Eventually(t, "the spares to be replaced", func() bool {
			return !slices.ContainsFunc(s.Spares(), func(spare harness.Spare) bool { return slices.Contains(old, spare) })
		})
	}
	onHost("mount -t tmpfs none /usr/local; echo new >/usr/local/f")
	s.Sh("cat /usr/local/f").WantOut("new\n")
	launchFromSpare(t, s, s.Caller).Sh("cat /usr/local/f").WantOut("new\n")

	// With no launch to make it look, the supervisor lets go of the filesystem.
	old := s.Spares()
	onHost("umount /usr/local")
	awaitNew(old)
	launchFromSpare(t, s, s.Caller).Sh("test -e /usr/local/f").WantCode(1)

	onHost("mount -t tmpfs -o mode=755 none /opt; touch /opt/f")
	s.Sh("ls /opt").WantOut("f\n")
	s.Spares()
	onHost("chmod 700 /opt")
	s.Sh("ls /opt").WantCode(2)

	onHost("chmod 755 /opt; mkdir /opt/sub; mount -t tmpfs none /opt/sub; touch /opt/sub/g")
	s.Sh("ls /opt/sub").WantOut("g\n")
	testenv.Eventually(t, "the log to say why there are no spares", func() bool { return strings.Contains(s.Log(), "mounted beneath /opt") })
}

// Go initialises packages in the order of their names, as their imports allow. One
// more import in init's package can put it behind everything that gRPC needs.
func TestInitTakesOverBeforeProtobufIsInitialised(t *testing.T) {
	t.Parallel()
	trace := func(role string) string {
		cmd := exec.Command(harness.Binary(t, "supervisor"))
		cmd.Args[0], cmd.Env = role, []string{"GODEBUG=inittrace=1", "CORDON_CHILD=1"}
		out, _ := cmd.CombinedOutput() // With no supervisor behind it, it fails.
		return string(out)
	}
	const heavy = "init google.golang.org/protobuf/internal/impl "
	if got := trace("cordon-init"); strings.Contains(got, heavy) || !strings.Contains(got, "cordon-init: ") {
		t.Errorf("init's start:\n%s", got)
	}
	if got := trace("no-such-role"); !strings.Contains(got, heavy) {
		t.Errorf("the supervisor's start:\n%s", got)
	}
}

func TestCommandsThatCannotStartLeaveNoCgroupsPilingUp(t *testing.T) {
	s := harness.Start(t)
	box := s.Client().Sandbox(s.Launch().ID)
	before := len(s.Cgroups())
	for range 100 {
		if box.Command(harness.Context(t), "no-such-program").Run() == nil {
			t.Fatal("a missing program ran")
		}
	}
	if now := len(s.Cgroups()); now > before+40 {
		t.Errorf("%d cgroups have become %d", before, now)
	}
}
