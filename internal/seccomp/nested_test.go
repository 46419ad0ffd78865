package seccomp

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func TestNestedFiltersDifferOnlyInTheirOwnRules(t *testing.T) {
	for _, pair := range [][2]func(call) action{
		{simulate(t, GuardInit, Command), simulate(t, NestedInit, NestedCommand)},
		{simulate(t, RootGuardInit, RootCommand), simulate(t, NestedRootInit, NestedRootCommand)},
	} {
		ordinary, nested := pair[0], pair[1]
		for nr := range uint32(1024) {
			isListed := slices.ContainsFunc(nestedRules(), func(r rule) bool { return slices.Contains(r.calls, nr) })
			if c := nativeCall(nr, args{}); !isListed && nested(c) != ordinary(c) {
				t.Errorf("call %d gets %#x, and not %#x", nr, nested(c), ordinary(c))
			}
		}
		expect(t, nested,
			expectation{unix.SYS_UNSHARE, args{unix.CLONE_NEWUSER | unix.CLONE_NEWNS}, 0},
			expectation{unix.SYS_MOUNT, args{}, 0},
			expectation{unix.SYS_CLONE3, args{}, unix.ENOSYS},
			expectation{unix.SYS_KEYCTL, args{}, unix.ENOSYS},
			expectation{unix.SYS_FANOTIFY_MARK, args{}, unix.EPERM},
			expectation{unix.SYS_SOCKET, args{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER}, unix.EPROTONOSUPPORT},
			expectation{unix.SYS_SOCKET, args{unix.AF_PACKET, unix.SOCK_RAW}, unix.EAFNOSUPPORT})
	}
}
