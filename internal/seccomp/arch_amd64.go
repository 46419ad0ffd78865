package seccomp

import "golang.org/x/sys/unix"

const nativeArch = unix.AUDIT_ARCH_X86_64

// archWorkloadRules cover the calls that only amd64 has: mostly older forms of
// common ones, which its C libraries still use.
func archWorkloadRules() []rule {
	return []rule{
		{calls: calls{
			unix.SYS_ACCESS, unix.SYS_STAT, unix.SYS_LSTAT, unix.SYS_GETDENTS, unix.SYS_MKDIR, unix.SYS_RMDIR,
			unix.SYS_RENAME, unix.SYS_LINK, unix.SYS_UNLINK, unix.SYS_SYMLINK, unix.SYS_READLINK,
			unix.SYS_CHOWN, unix.SYS_LCHOWN, unix.SYS_UTIME, unix.SYS_UTIMES, unix.SYS_FUTIMESAT, unix.SYS_DUP2,
			unix.SYS_PIPE, unix.SYS_POLL, unix.SYS_SELECT, unix.SYS_EPOLL_CREATE, unix.SYS_EPOLL_WAIT,
			unix.SYS_EVENTFD, unix.SYS_SIGNALFD, unix.SYS_INOTIFY_INIT, unix.SYS_FORK, unix.SYS_VFORK,
			unix.SYS_GETPGRP, unix.SYS_PAUSE, unix.SYS_ALARM, unix.SYS_TIME, unix.SYS_ARCH_PRCTL,
			// The kernel makes these on a process's behalf when the host traces it.
			unix.SYS_UPROBE, unix.SYS_URETPROBE,
		}, then: allow},

		{calls{unix.SYS_CHMOD, unix.SYS_CREAT, unix.SYS_MKNOD}, when{arg(1).hasNone(setID)}, allow},
		{calls{unix.SYS_OPEN}, when{arg(1).hasNone(openCreates)}, allow},
		{calls{unix.SYS_OPEN}, when{arg(2).hasNone(setID)}, allow},
		{calls: calls{unix.SYS_CHMOD, unix.SYS_CREAT, unix.SYS_MKNOD, unix.SYS_OPEN}, then: fail(unix.EPERM)},

		{calls: calls{unix.SYS_IOPL, unix.SYS_IOPERM, unix.SYS_MODIFY_LDT}, then: fail(unix.EPERM)},
	}
}

// archGatewayCalls are the gateway's calls that only amd64 has. Go sets up a
// thread's storage with arch_prctl.
func archGatewayCalls() calls {
	return calls{unix.SYS_ARCH_PRCTL, unix.SYS_POLL, unix.SYS_EPOLL_WAIT, unix.SYS_UPROBE, unix.SYS_URETPROBE}
}

// archGuardRules send the guard the older forms of its calls.
func archGuardRules() []rule {
	return []rule{
		{calls{unix.SYS_OPEN}, when{arg(1).hasAny(openWrites), arg(1).hasNone(unix.O_PATH)}, notify},
		{calls{unix.SYS_ACCESS}, when{arg(1).hasAny(unix.W_OK)}, notify},
		{calls: calls{
			unix.SYS_CREAT, unix.SYS_MKDIR, unix.SYS_MKNOD, unix.SYS_UNLINK, unix.SYS_RMDIR, unix.SYS_RENAME, unix.SYS_LINK, unix.SYS_SYMLINK,
			unix.SYS_CHMOD, unix.SYS_CHOWN, unix.SYS_LCHOWN, unix.SYS_UTIME, unix.SYS_UTIMES, unix.SYS_FUTIMESAT,
		}, then: notify},
	}
}

// archModeCalls are the older calls that take a file's mode.
func archModeCalls() calls {
	return calls{unix.SYS_CHMOD, unix.SYS_CREAT, unix.SYS_MKNOD, unix.SYS_OPEN}
}
