package seccomp

import (
	"math"
	"testing"

	"golang.org/x/sys/unix"
)

// These tests state the promises without reading the policies' tables.

const (
	high   = 1 << 32 // a bit that the kernel drops from an int argument
	x32Bit = 0x40000000
)

// An expectation is the errno of a call, or 0 if it is allowed.
type expectation struct {
	nr    uint32
	args  args
	errno unix.Errno
}

func expect(t *testing.T, run func(call) action, cases ...expectation) {
	t.Helper()
	for _, c := range cases {
		want := allow
		if c.errno != 0 {
			want = fail(c.errno)
		}
		if got := run(nativeCall(c.nr, c.args)); got != want {
			t.Errorf("call %d%#x: got %#x, want %#x", c.nr, c.args, got, want)
		}
	}
}

func TestOtherArchitecturesAreKilled(t *testing.T) {
	for name, p := range policies() {
		run := simulate(t, p.assemble)
		for _, arch := range []uint32{0, unix.AUDIT_ARCH_I386, unix.AUDIT_ARCH_ARM, unix.AUDIT_ARCH_X86_64, unix.AUDIT_ARCH_AARCH64} {
			for nr := range uint32(numberLimit) {
				if killed := run(call{nr, arch}) == kill; killed == (arch == nativeArch) {
					t.Fatalf("%s: call %d of architecture %#x: killed is %t", name, nr, arch, killed)
				}
			}
		}
	}
}

func TestUnknownAndX32CallsDoNotExist(t *testing.T) {
	for _, run := range []func(call) action{simulate(t, Init), simulate(t, Init, Command), simulate(t, Gateway)} {
		for nr := range uint32(numberLimit) {
			expect(t, run, expectation{x32Bit | nr, args{}, unix.ENOSYS}, expectation{512 + nr, args{}, unix.ENOSYS})
		}
		// A tracer skips a call by making its number -1.
		expect(t, run, expectation{math.MaxUint32, args{}, unix.ENOSYS})
	}
}

func TestCommandTakesOnlyClone3FromInit(t *testing.T) {
	pid1, workload := simulate(t, Init), simulate(t, Init, Command)
	expect(t, pid1, expectation{unix.SYS_CLONE3, args{}, 0})
	expect(t, workload, expectation{unix.SYS_CLONE3, args{}, unix.ENOSYS})
	for nr := range uint32(numberLimit) {
		if c := nativeCall(nr, args{}); nr != unix.SYS_CLONE3 && pid1(c) != workload(c) {
			t.Errorf("call %d: init gets %#x, a command %#x", nr, pid1(c), workload(c))
		}
	}
}

func TestWorkloadCannotReachDangerousSubsystems(t *testing.T) {
	run := simulate(t, Init, Command)
	for _, nr := range []uint32{
		unix.SYS_SETNS, unix.SYS_CHROOT, unix.SYS_PIVOT_ROOT, unix.SYS_OPEN_BY_HANDLE_AT,
		unix.SYS_MOUNT, unix.SYS_UMOUNT2, unix.SYS_MOUNT_SETATTR, unix.SYS_MOVE_MOUNT, unix.SYS_OPEN_TREE,
		unix.SYS_OPEN_TREE_ATTR, unix.SYS_FSOPEN, unix.SYS_FSCONFIG, unix.SYS_FSMOUNT, unix.SYS_FSPICK,
		unix.SYS_ADD_KEY, unix.SYS_REQUEST_KEY, unix.SYS_KEYCTL, unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN,
		unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER, unix.SYS_USERFAULTFD,
		unix.SYS_INIT_MODULE, unix.SYS_FINIT_MODULE, unix.SYS_DELETE_MODULE, unix.SYS_KEXEC_LOAD,
		unix.SYS_KEXEC_FILE_LOAD, unix.SYS_REBOOT, unix.SYS_SYSLOG,
	} {
		expect(t, run, expectation{nr, args{}, unix.EPERM})
	}
}

func TestWorkloadCannotMakeNamespaces(t *testing.T) {
	run := simulate(t, Init, Command)
	const fork = uint64(unix.SIGCHLD)
	for _, ns := range []uint64{
		unix.CLONE_NEWCGROUP, unix.CLONE_NEWIPC, unix.CLONE_NEWNET, unix.CLONE_NEWNS,
		unix.CLONE_NEWPID, unix.CLONE_NEWUSER, unix.CLONE_NEWUTS,
	} {
		expect(t, run,
			expectation{unix.SYS_CLONE, args{ns | fork}, unix.EPERM},
			expectation{unix.SYS_CLONE, args{ns | fork | high}, unix.EPERM},
			expectation{unix.SYS_UNSHARE, args{ns | unix.CLONE_FS}, unix.EPERM},
		)
	}
	expect(t, run, []expectation{
		{unix.SYS_UNSHARE, args{unix.CLONE_NEWTIME}, unix.EPERM},
		{unix.SYS_UNSHARE, args{high}, unix.EPERM},
		{unix.SYS_UNSHARE, args{unix.CLONE_FS | unix.CLONE_FILES}, 0},
		{unix.SYS_CLONE, args{fork}, 0},
		{unix.SYS_CLONE, args{fork | unix.CLONE_VM | unix.CLONE_VFORK | unix.CLONE_PIDFD}, 0},
	}...)
}

func TestWorkloadCannotMakeSetIDFiles(t *testing.T) {
	run := simulate(t, Init, Command)
	for mode, errno := range map[uint64]unix.Errno{
		0o777: 0, 0o1777: 0, 0o4000: unix.EPERM, 0o2000: unix.EPERM, 0o6755: unix.EPERM, 0o4755 | high: unix.EPERM,
	} {
		expect(t, run, []expectation{
			{unix.SYS_FCHMOD, args{1: mode}, errno},
			{unix.SYS_FCHMODAT, args{2: mode}, errno},
			{unix.SYS_FCHMODAT2, args{2: mode}, errno},
			{unix.SYS_MKNODAT, args{2: mode | unix.S_IFREG}, errno},
			{unix.SYS_OPENAT, args{2: unix.O_CREAT, 3: mode}, errno},
			{unix.SYS_OPENAT, args{2: unix.O_TMPFILE | unix.O_RDWR, 3: mode}, errno},
			{unix.SYS_OPENAT, args{2: unix.O_DIRECTORY, 3: mode}, 0},
			{unix.SYS_OPENAT2, args{}, unix.ENOSYS},
		}...)
	}
}

func TestWorkloadCannotTypeIntoATerminal(t *testing.T) {
	run := simulate(t, Init, Command)
	for request, errno := range map[uint64]unix.Errno{
		unix.TIOCSTI: unix.EPERM, unix.TIOCLINUX: unix.EPERM, unix.TIOCSETD: unix.EPERM,
		unix.TIOCGWINSZ: 0, unix.TIOCSCTTY: 0, unix.TCSETS: 0,
	} {
		expect(t, run,
			expectation{unix.SYS_IOCTL, args{1: request}, errno},
			expectation{unix.SYS_IOCTL, args{1: request | high}, errno},
		)
	}
}

func TestWorkloadGetsOnlyCommonPersonalities(t *testing.T) {
	const readImpliesExec, mmapPageZero = 0x400000, 0x100000
	expect(t, simulate(t, Init, Command), []expectation{
		{unix.SYS_PERSONALITY, args{0}, 0},
		{unix.SYS_PERSONALITY, args{addrNoRandomize}, 0},
		{unix.SYS_PERSONALITY, args{math.MaxUint64}, 0},
		{unix.SYS_PERSONALITY, args{readImpliesExec}, unix.EPERM},
		{unix.SYS_PERSONALITY, args{mmapPageZero | addrNoRandomize}, unix.EPERM},
	}...)
}

func TestOnlyTheListedSocketsCanBeMade(t *testing.T) {
	type kind struct{ family, typ, protocol uint64 }
	workload, gateway := simulate(t, Init, Command), simulate(t, Gateway)
	inGateway := func(k kind) bool {
		switch k.family {
		case unix.AF_INET, unix.AF_INET6:
			return k.typ == unix.SOCK_STREAM && (k.protocol == 0 || k.protocol == unix.IPPROTO_TCP) ||
				k.typ == unix.SOCK_DGRAM && (k.protocol == 0 || k.protocol == unix.IPPROTO_UDP)
		default:
			return k.family == unix.AF_NETLINK && k.protocol == unix.NETLINK_ROUTE
		}
	}
	inWorkload := func(k kind) bool {
		switch k.family {
		case unix.AF_INET, unix.AF_INET6:
			return inGateway(k) || k.typ == unix.SOCK_DGRAM && (k.protocol == unix.IPPROTO_ICMP || k.protocol == unix.IPPROTO_ICMPV6)
		case unix.AF_NETLINK:
			return inGateway(k) || k.protocol == unix.NETLINK_SOCK_DIAG
		default:
			return k.family == unix.AF_UNIX
		}
	}
	for family := range uint64(unix.AF_MAX + 1) {
		for typ := range uint64(unix.SOCK_PACKET + 1) {
			for protocol := range uint64(unix.IPPROTO_MPTCP + 1) {
				k := kind{family, typ, protocol}
				c := nativeCall(unix.SYS_SOCKET, args{family, typ | unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK, protocol})
				if (workload(c) == allow) != inWorkload(k) || (gateway(c) == allow) != inGateway(k) {
					t.Fatalf("socket%+v: the workload gets %#x, the gateway %#x", k, workload(c), gateway(c))
				}
			}
		}
	}
}

func TestRefusedSocketsLookUnsupported(t *testing.T) {
	expect(t, simulate(t, Init, Command), []expectation{
		{unix.SYS_SOCKET, args{unix.AF_VSOCK, unix.SOCK_STREAM}, unix.EAFNOSUPPORT},
		{unix.SYS_SOCKET, args{unix.AF_VSOCK | high, unix.SOCK_STREAM}, unix.EAFNOSUPPORT},
		{unix.SYS_SOCKET, args{unix.AF_INET, unix.SOCK_SEQPACKET}, unix.EPROTONOSUPPORT},
		{unix.SYS_SOCKET, args{unix.AF_INET6, unix.SOCK_STREAM, unix.IPPROTO_MPTCP}, unix.EPROTONOSUPPORT},
		{unix.SYS_SOCKET, args{unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_ICMP}, unix.EPERM},
		{unix.SYS_SOCKET, args{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_AUDIT}, unix.EPROTONOSUPPORT},
		{unix.SYS_SOCKETPAIR, args{unix.AF_TIPC, unix.SOCK_STREAM}, unix.EAFNOSUPPORT},
		{unix.SYS_SOCKETPAIR, args{unix.AF_UNIX, unix.SOCK_SEQPACKET}, 0},
	}...)
}

func TestGatewayCanOnlyRelayAndRead(t *testing.T) {
	const goThread = unix.CLONE_VM | unix.CLONE_FS | unix.CLONE_FILES | unix.CLONE_SIGHAND | unix.CLONE_SYSVSEM | unix.CLONE_THREAD
	run := simulate(t, Gateway)
	expect(t, run, []expectation{
		{unix.SYS_CLONE, args{goThread}, 0},
		{unix.SYS_CLONE, args{goThread &^ unix.CLONE_THREAD}, unix.EPERM},
		{unix.SYS_CLONE, args{goThread | unix.CLONE_NEWNET}, unix.EPERM},
		{unix.SYS_CLONE, args{uint64(unix.SIGCHLD)}, unix.EPERM},
		{unix.SYS_OPENAT, args{2: unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC}, 0},
		{unix.SYS_OPENAT, args{2: unix.O_WRONLY}, unix.EPERM},
		{unix.SYS_OPENAT, args{2: unix.O_RDWR}, unix.EPERM},
		{unix.SYS_OPENAT, args{2: unix.O_RDONLY | unix.O_TRUNC}, unix.EPERM},
		{unix.SYS_OPENAT, args{2: unix.O_RDONLY | unix.O_CREAT}, unix.EPERM},
		{unix.SYS_MMAP, args{2: unix.PROT_READ | unix.PROT_WRITE}, 0},
		{unix.SYS_MMAP, args{2: unix.PROT_READ | unix.PROT_EXEC}, unix.EPERM},
		{unix.SYS_MPROTECT, args{2: unix.PROT_EXEC}, unix.EPERM},
		{unix.SYS_IOCTL, args{1: unix.SIOCINQ}, 0},
		{unix.SYS_IOCTL, args{1: unix.SIOCOUTQ}, 0},
		{unix.SYS_IOCTL, args{1: unix.TIOCSTI}, unix.EPERM},
		{unix.SYS_FCNTL, args{1: unix.F_SETPIPE_SZ}, 0},
		{unix.SYS_FCNTL, args{1: unix.F_SETOWN}, unix.EPERM},
		{unix.SYS_PRCTL, args{unix.PR_SET_VMA}, 0},
		{unix.SYS_PRCTL, args{unix.PR_SET_DUMPABLE, 1}, unix.EPERM},
	}...)
	for _, nr := range []uint32{
		unix.SYS_EXECVE, unix.SYS_EXECVEAT, unix.SYS_CLONE3, unix.SYS_UNSHARE, unix.SYS_SETNS, unix.SYS_PTRACE,
		unix.SYS_PROCESS_VM_READV, unix.SYS_KILL, unix.SYS_SOCKETPAIR, unix.SYS_LISTEN, unix.SYS_OPENAT2,
		unix.SYS_UNLINKAT, unix.SYS_FCHMODAT, unix.SYS_KEYCTL, unix.SYS_PKEY_MPROTECT, unix.SYS_IO_URING_SETUP,
	} {
		expect(t, run, expectation{nr, args{}, unix.ENOSYS})
	}
}
