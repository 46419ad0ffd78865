package seccomp

import "golang.org/x/sys/unix"

const (
	// cloneThread is what every thread shares with its process.
	cloneThread = unix.CLONE_VM | unix.CLONE_FS | unix.CLONE_FILES | unix.CLONE_SIGHAND | unix.CLONE_THREAD

	// cloneThreadOptions are what Go or, in a build with cgo, pthread_create adds.
	cloneThreadOptions = unix.CLONE_SYSVSEM | unix.CLONE_SETTLS | unix.CLONE_PARENT_SETTID | unix.CLONE_CHILD_CLEARTID
)

// gatewayPolicy assumes that an attacker controls the gateway, which lives in
// the host's network namespace, as the workload's user.
func gatewayPolicy() policy {
	socket := calls{unix.SYS_SOCKET}
	return policy{otherwise: fail(unix.ENOSYS), rules: []rule{
		{calls: gatewayCalls(), then: allow},
		{calls: archGatewayCalls(), then: allow},

		// Threads, but no processes. pthread_create tries clone3 first, and
		// falls back only because an unlisted call is ENOSYS.
		{calls{unix.SYS_CLONE}, when{arg(0).hasAll(cloneThread), arg(0).hasOnly(cloneThread | cloneThreadOptions)}, allow},

		// No new code.
		{calls{unix.SYS_MMAP, unix.SYS_MPROTECT}, when{arg(2).hasNone(unix.PROT_EXEC)}, allow},

		// The runtime names its mappings. PR_SET_DUMPABLE would let the
		// workload's user read the broker's secrets out of this process.
		{calls{unix.SYS_PRCTL}, when{arg(0).is(unix.PR_SET_VMA)}, allow},

		{calls{unix.SYS_OPENAT}, when{arg(2).hasNone(unix.O_ACCMODE | unix.O_TRUNC | openCreates)}, allow},
		{calls{unix.SYS_IOCTL}, when{arg(1).is(unix.SIOCINQ, unix.SIOCOUTQ)}, allow}, // SIOCINQ is FIONREAD.
		{calls{unix.SYS_FCNTL}, when{arg(1).is(
			unix.F_GETFD, unix.F_SETFD, unix.F_GETFL, unix.F_SETFL,
			unix.F_DUPFD_CLOEXEC, unix.F_GETPIPE_SZ, unix.F_SETPIPE_SZ,
		)}, allow},

		{calls: calls{
			unix.SYS_CLONE, unix.SYS_MMAP, unix.SYS_MPROTECT, unix.SYS_PRCTL,
			unix.SYS_OPENAT, unix.SYS_IOCTL, unix.SYS_FCNTL,
		}, then: fail(unix.EPERM)},

		// No AF_UNIX: abstract sockets belong to the network namespace, so an
		// empty root does not hide the host's. The address guard lists the
		// host's addresses over NETLINK_ROUTE.
		{socket, when{arg(0).is(unix.AF_NETLINK), arg(2).is(unix.NETLINK_ROUTE)}, allow},
		{socket, when{arg(0).is(unix.AF_NETLINK)}, fail(unix.EPROTONOSUPPORT)},
		{socket, when{arg(0).isNot(unix.AF_INET, unix.AF_INET6)}, fail(unix.EAFNOSUPPORT)},
		{socket, when{socketType().is(unix.SOCK_STREAM), arg(2).is(0, unix.IPPROTO_TCP)}, allow},
		{socket, when{socketType().is(unix.SOCK_DGRAM), arg(2).is(0, unix.IPPROTO_UDP)}, allow},
		{calls: socket, then: fail(unix.EPROTONOSUPPORT)},
	}}
}

// gatewayCalls are allowed to the gateway whatever their arguments.
func gatewayCalls() calls {
	return calls{
		// The Go runtime.
		unix.SYS_MUNMAP, unix.SYS_MADVISE, unix.SYS_MINCORE, unix.SYS_FUTEX, unix.SYS_SCHED_YIELD,
		unix.SYS_SCHED_GETAFFINITY, unix.SYS_NANOSLEEP, unix.SYS_CLOCK_GETTIME, unix.SYS_GETTIMEOFDAY,
		unix.SYS_GETRANDOM, unix.SYS_GETPID, unix.SYS_GETTID, unix.SYS_EXIT, unix.SYS_EXIT_GROUP,
		unix.SYS_EPOLL_CREATE1, unix.SYS_EPOLL_CTL, unix.SYS_EPOLL_PWAIT, unix.SYS_EPOLL_PWAIT2,
		unix.SYS_EVENTFD2, unix.SYS_PPOLL,

		// Signals. tgkill stays inside the pid namespace. kill does not: given
		// pid 0 it reaches the whole process group, wherever its members are.
		unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK,
		unix.SYS_TGKILL, unix.SYS_RESTART_SYSCALL,

		// The C library, in a build with cgo or the race detector.
		unix.SYS_BRK, unix.SYS_MREMAP, unix.SYS_SET_ROBUST_LIST, unix.SYS_RSEQ, unix.SYS_CLOCK_NANOSLEEP,

		// Relaying. Listeners arrive ready, so listen is absent and the gateway
		// cannot open a TCP port of its own on the host.
		unix.SYS_READ, unix.SYS_READV, unix.SYS_WRITE, unix.SYS_WRITEV, unix.SYS_CLOSE, unix.SYS_PIPE2,
		unix.SYS_SPLICE, unix.SYS_ACCEPT4, unix.SYS_BIND, unix.SYS_CONNECT, unix.SYS_SHUTDOWN,
		unix.SYS_GETSOCKNAME, unix.SYS_GETPEERNAME, unix.SYS_GETSOCKOPT, unix.SYS_SETSOCKOPT,
		unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_SENDMMSG, unix.SYS_RECVFROM, unix.SYS_RECVMSG,
		unix.SYS_RECVMMSG,

		// Resolver files and CA certificates.
		unix.SYS_PREAD64, unix.SYS_LSEEK, unix.SYS_FSTAT, unix.SYS_NEWFSTATAT, unix.SYS_STATX,
		unix.SYS_GETDENTS64, unix.SYS_READLINKAT, unix.SYS_UNAME,
	}
}
