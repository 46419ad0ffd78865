package e2e

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// launchBooted launches under gVisor until a launch takes a spare, and returns that sandbox. The
// supervisor offers a spare a moment after ps shows it, and one launch calls for the next spare.
func launchBooted(t *testing.T, s *harness.Supervisor, c harness.Caller, flags ...string) harness.Sandbox {
	t.Helper()
	for range 10 {
		spares := s.BootedSpares(1)
		box := c.Launch(append([]string{gVisor}, flags...)...)
		if isSpare(spares, box) {
			return box
		}
		box.Teardown()
	}
	t.Fatal("no launch has taken a spare")
	return harness.Sandbox{}
}

func TestASandboxUnderGVisorIsTheSameFromASpareAndHasNothingOfTheLaunchBefore(t *testing.T) {
	s := startWithRunsc(t, "spares: 1")
	c := s.As(harness.User{UID: 41003, GID: 42003, Groups: []uint32{42004}})
	const describe = `id; hostname; umask; cat /etc/passwd /etc/resolv.conf file; grep MemTotal /proc/meminfo; ls -A /tmp /run/cordon /scratch /extra
		awk '{print $5, $6, $(NF-2)}' /proc/self/mountinfo | sort; curl -s http://a.test/; curl -s http://b.test/; echo $? $WORD`
	workspace := c.TempDir(harness.File{Name: "file", Content: "text\n"})
	flags := func(allow, word string) []string {
		return []string{"--workspace", workspace, "--mount", c.TempDir(harness.File{Name: word}) + ":/extra", "--tmpfs", "/scratch:1MiB", "--allow", allow, "--env", "WORD=" + word}
	}
	first := c.Launch(append(flags("a.test", "one"), gVisor)...)
	want := first.Sh(describe).OK()
	first.Sh("echo more >>file; touch /tmp/mine /scratch/mine").OK()

	warm := launchBooted(t, s, c, flags("a.test", "one")...)
	if got := warm.Sh(describe).OK(); got != want {
		t.Errorf("a spare gives\n%s\n\nand not\n%s", got, want)
	}
	other := launchBooted(t, s, c, flags("b.test", "two")...)
	other.Sh("ls /extra; echo $WORD; curl -s http://a.test/ http://b.test/").WantOut("two\ntwo\nb.test / via 192.0.2.10\n")
	wantKernel(t, other, cordonv1.IsolationMode_ISOLATION_MODE_GVISOR)
}

func TestASpareUnderGVisorServesOnlyItsOwnCallerAndLimits(t *testing.T) {
	s := startWithRunsc(t, "spares: 2")
	alice := s.As(harness.Alice)
	alice.Launch(gVisor).Teardown()
	spares := s.BootedSpares(1)
	for _, box := range []harness.Sandbox{s.As(harness.Bob).Launch(gVisor), alice.Launch(gVisor, "--memory", "200MiB")} {
		if isSpare(spares, box) {
			t.Errorf("sandbox %s has taken a spare for other launches", box.ID)
		}
	}
	if now := s.BootedSpares(3); !slices.Contains(now, spares[0]) {
		t.Errorf("the first spare %v is not among %v", spares, now)
	}
}

func TestALaunchThatNeedsAnotherKernelThanItsSparesGetsOne(t *testing.T) {
	s := startWithRunsc(t, "spares: 1")
	root := s.As(harness.Root)
	dir := harness.TempDir(t, harness.Alice)
	listener, err := net.Listen("unix", dir+"/socket")
	harness.Check(t, err)
	defer listener.Close()
	harness.Check(t, os.Chmod(dir+"/socket", 0o777))
	const connect = `python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect("/extra")' && id -u`
	root.Launch(gVisor, "--mount", dir+":/extra", "--user", fmt.Sprint(harness.Alice.UID)).Teardown()
	for _, user := range []harness.User{harness.Alice, harness.Bob} {
		box := launchBooted(t, s, root, "--mount", dir+"/socket:/extra", "--user", fmt.Sprint(user.UID))
		box.Sh(connect).WantOut(fmt.Sprintln(user.UID))
		wantKernel(t, box, cordonv1.IsolationMode_ISOLATION_MODE_GVISOR)
	}
}

func TestASpareUnderGVisorHoldsNoMountOfTheHostsAndItsSandboxSeesThoseOfItsLaunch(t *testing.T) {
	s := harness.Start(t, harness.Wrapper("unshare", "--mount"), harness.Config("gvisor: {spares: 1, runsc: "+harness.Runsc(t)+"}"))
	onHost := func(script string) {
		s.As(harness.Root).Host("nsenter", "--mount", "--target", fmt.Sprint(s.PID()), "sh", "-ec", script).OK()
	}
	onHost("mount -t tmpfs earlier /usr/local; echo old >/usr/local/f")
	s.Sh("cat /usr/local/f", gVisor).WantOut("old\n")
	if table := harness.ReadFile(t, fmt.Sprintf("/proc/%d/mountinfo", s.BootedSpares(1)[0].PID)); strings.Contains(table, " earlier ") {
		t.Errorf("a spare keeps a filesystem of the host's in use:\n%s", table)
	}
	onHost("umount /usr/local; mount -t tmpfs later /usr/local; echo new >/usr/local/f")
	launchBooted(t, s, s.Caller).Sh("cat /usr/local/f").WantOut("new\n")
}

func TestSparesUnderGVisorLeaveNothingAndTakeNoSandboxsIDs(t *testing.T) {
	config := "{images: {root_sandboxes: 1}, gvisor: {spares: 1, runsc: " + harness.Runsc(t) + "}}"
	s := harness.Start(t, harness.Config(config), harness.Survivable())
	before := s.Footprint()
	image := []string{"--image", imageDirectory(t, s.User, imageBase(t)...), "--root"}
	s.Launch(append(image, gVisor)...).Teardown()
	s.BootedSpares(1)
	s.Sh("id -u", image...).WantOut("0\n")

	s.Launch(gVisor).Teardown()
	s.BootedSpares(1)
	s.DropBootedSpares()
	s.AwaitFootprint(before)

	s.Launch(gVisor).Teardown()
	box := launchBooted(t, s, s.Caller)
	s.BootedSpares(1)
	s.Kill()
	s.Restart()
	box.Sh("echo ran").WantOut("ran\n")
	box.Teardown()
	s.AwaitFootprint(before)
}

func TestAForkGoesOnInAKernelThatHasWaited(t *testing.T) {
	s := startWithRunsc(t, "spares: 1")
	parent := s.Launch(underGVisor(t)...)
	startKernel(parent)
	evaluate(parent, "x = 41\nx").WantOut("41")
	parent.Supctl("fork").OK()
	testenv.Eventually(t, "a fork to take a spare", func() bool {
		spares := s.BootedSpares(2)
		fork := s.Sandbox(strings.TrimSpace(parent.Supctl("fork").OK()))
		evaluate(fork, "x + 1").WantOut("42")
		fork.Teardown()
		return isSpare(spares, fork)
	})
}
