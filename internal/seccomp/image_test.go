package seccomp

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/refusal"
)

func TestRootsCommandsMayDoNoMoreThanOthers(t *testing.T) {
	ordinary, root := simulate(t, ReportingInit, Command), simulate(t, RootInit, RootCommand)
	for nr := range uint32(numberLimit) {
		for _, a := range []args{{}, {unix.CLONE_NEWUSER}, {3, unix.CLONE_NEWUSER}, {3, unix.S_ISUID, unix.S_ISUID}} {
			want := ordinary(nativeCall(nr, a))
			switch nr {
			case unix.SYS_SETGROUPS:
				want = notifyOrSucceed
			case unix.SYS_SETNS:
				want = fail(unix.EPERM)
			}
			if got := root(nativeCall(nr, a)); got != want {
				t.Errorf("call %d%#x: got %#x, want %#x", nr, a, got, want)
			}
		}
	}
	expect(t, simulate(t, RootInit),
		expectation{unix.SYS_SETNS, args{3, unix.CLONE_NEWUSER}, 0},
		expectation{unix.SYS_SETNS, args{3, 0}, unix.EPERM})
	if got := simulate(t, RootInit)(nativeCall(unix.SYS_SETNS, args{3, unix.CLONE_NEWUSER | unix.CLONE_NEWNS})); got != notify {
		t.Errorf("setns for a mount namespace gets %#x", got)
	}
}

func TestUnpackerRunsNothingAndHasTheNetworkOnlyForARegistry(t *testing.T) {
	for network, dial := range map[bool]unix.Errno{true: 0, false: unix.EPERM} {
		run := simulate(t, func() (Program, error) { return Unpacker(network) })
		expect(t, run,
			expectation{unix.SYS_SOCKET, args{unix.AF_INET, unix.SOCK_STREAM}, dial},
			expectation{unix.SYS_CONNECT, args{}, dial},
			expectation{unix.SYS_FCHMODAT, args{3, 0, 0o755}, 0},
			expectation{unix.SYS_FCHMODAT, args{3, 0, 0o4755}, unix.EPERM},
			expectation{unix.SYS_MKNODAT, args{}, unix.EPERM},
			expectation{unix.SYS_EXECVE, args{}, unix.ENOSYS})
		if run(nativeCall(unix.SYS_SOCKET, args{unix.AF_UNIX, unix.SOCK_STREAM})) == allow {
			t.Error("it can reach the host's abstract sockets")
		}
	}
}

func TestLayerWriterHasNoNetworkAndMakesNoDevice(t *testing.T) {
	for setID, chmod := range map[bool]unix.Errno{true: 0, false: unix.EPERM} {
		expect(t, simulate(t, func() (Program, error) { return LayerWriter(setID) }),
			expectation{unix.SYS_SOCKET, args{unix.AF_INET, unix.SOCK_STREAM}, unix.EPERM},
			expectation{unix.SYS_FCHMODAT, args{3, 0, 0o4755}, chmod},
			expectation{unix.SYS_MKNODAT, args{3, 0, unix.S_IFCHR, 0}, 0},
			expectation{unix.SYS_MKNODAT, args{3, 0, unix.S_IFCHR, 0x103}, unix.EPERM},
			expectation{unix.SYS_EXECVE, args{}, unix.ENOSYS})
	}
}

func TestOnlyInitCanSetGroupsUnseen(t *testing.T) {
	approved := args{refusal.Approved << 32}
	expect(t, simulate(t, RootGuardInit, Guard), expectation{unix.SYS_SETGROUPS, approved, 0})
	for _, run := range []func(call) action{simulate(t, RootInit, RootCommand), simulate(t, RootGuardInit, Guard, RootCommand)} {
		expect(t, run, expectation{unix.SYS_SETGROUPS, approved, unix.EPERM})
		if got := run(nativeCall(unix.SYS_SETGROUPS, args{high})); got != notifyOrSucceed {
			t.Errorf("setgroups gets %#x", got)
		}
	}
}
