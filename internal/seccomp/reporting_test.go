package seccomp

import (
	"math"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/refusal"
)

// The guard lets some calls go on, so it must recognise every forbidden one that it is sent.
func TestReportedCallsAreForbiddenAndRecognised(t *testing.T) {
	plain, reported, guarded := simulate(t, Init, Command), simulate(t, ReportingInit, Command), simulate(t, GuardInit, Guard, Command)
	guard, list := simulate(t, Guard), refusal.Calls()
	samples := []args{{}, {2: unix.O_CREAT, 3: unix.S_ISGID}, {1: unix.O_CREAT, 2: unix.S_ISUID}, {2: unix.O_TMPFILE, 3: unix.S_ISUID}}
	for bit := range 33 {
		samples = append(samples, args{0: 1 << bit}, args{1: 1 << bit}, args{2: 1 << bit}, args{3: 1 << bit})
	}
	samples = append(samples, args{math.MaxUint64, math.MaxUint64, math.MaxUint64, math.MaxUint64})
	for nr := range uint32(numberLimit) {
		for _, a := range samples {
			c := nativeCall(nr, a)
			if list.Match(int(nr), a) != "" {
				if plain(c) != fail(unix.EPERM) || reported(c) != notify || guarded(c) != notify || guard(c) != notify {
					t.Fatalf("call %d%#x is listed, and gets %#x, %#x, %#x and %#x", nr, a, plain(c), reported(c), guarded(c), guard(c))
				}
			} else if reported(c) != plain(c) || plain(c) != allow && guarded(c) != plain(c) {
				t.Fatalf("call %d%#x is not listed, and gets %#x and %#x for %#x", nr, a, reported(c), guarded(c), plain(c))
			}
		}
	}
}

func TestWorkloadCanHaveAFilterButNoListener(t *testing.T) {
	for _, run := range []func(call) action{simulate(t, ReportingInit, Command), simulate(t, RootInit, RootCommand)} {
		expect(t, run,
			expectation{unix.SYS_SECCOMP, args{unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC}, 0},
			expectation{unix.SYS_SECCOMP, args{unix.SECCOMP_SET_MODE_FILTER | high, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER}, unix.EBUSY},
		)
	}
}

func TestOnlyInitCanApproveASetuidBit(t *testing.T) {
	approved := args{2: refusal.Approved | unix.S_ISUID}
	for _, filters := range [][2]func() (Program, error){{Init, Command}, {ReportingInit, Command}, {GuardInit, Command}, {RootInit, RootCommand}, {RootGuardInit, RootCommand}} {
		expect(t, simulate(t, filters[0]), expectation{unix.SYS_FCHMODAT, approved, 0})
		expect(t, simulate(t, filters[0], filters[1]), expectation{unix.SYS_FCHMODAT, approved, unix.EPERM}, expectation{unix.SYS_OPENAT2, args{}, unix.ENOSYS})
	}
}
