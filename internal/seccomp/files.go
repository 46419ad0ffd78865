package seccomp

import (
	"slices"

	"golang.org/x/sys/unix"
)

// Files returns the filter of the helper that carries out a sandbox's file
// calls. It suits a Go program that works on files and talks over sockets that
// it was given, alone in its pid namespace.
func Files() (Program, error) { return filesPolicy().assemble() }

// filesPolicy is the gateway's, with the right to change files and without the
// network: the helper lives in the host's network namespace.
func filesPolicy() policy {
	return policy{otherwise: fail(unix.ENOSYS), rules: slices.Concat(
		[]rule{
			{calls: calls{unix.SYS_SOCKET, unix.SYS_BIND, unix.SYS_CONNECT, unix.SYS_MKNODAT}, then: fail(unix.EPERM)},
			{calls: calls{
				unix.SYS_MKDIRAT, unix.SYS_UNLINKAT, unix.SYS_RENAMEAT, unix.SYS_RENAMEAT2, unix.SYS_LINKAT,
				unix.SYS_SYMLINKAT, unix.SYS_FCHOWN, unix.SYS_FSYNC, unix.SYS_FSTATFS, unix.SYS_PWRITE64, unix.SYS_FTRUNCATE,
				unix.SYS_FCHOWNAT, unix.SYS_LISTXATTR, unix.SYS_GETXATTR, unix.SYS_FSETXATTR,
				unix.SYS_INOTIFY_INIT1, unix.SYS_INOTIFY_ADD_WATCH, unix.SYS_INOTIFY_RM_WATCH,
			}, then: allow},
		},
		modeRules(), gatewayPolicy().rules,
	)}
}
