package seccomp

import "golang.org/x/sys/unix"

// Metrics returns the filter of the child that serves metrics. It can accept on the
// listener that it was given, and can open no file or socket.
func Metrics() (Program, error) { return metricsPolicy().assemble() }

func metricsPolicy() policy {
	return policy{otherwise: fail(unix.ENOSYS), rules: append([]rule{
		{calls: calls{unix.SYS_OPENAT, unix.SYS_SOCKET, unix.SYS_BIND, unix.SYS_CONNECT}, then: fail(unix.EPERM)},
		// Fast open would connect an accepted socket anew, once its connection has ended.
		{calls{unix.SYS_SENDTO, unix.SYS_SENDMMSG}, when{arg(3).hasAny(unix.MSG_FASTOPEN)}, fail(unix.EPERM)},
		{calls{unix.SYS_SENDMSG}, when{arg(2).hasAny(unix.MSG_FASTOPEN)}, fail(unix.EPERM)},
	}, gatewayPolicy().rules...)}
}
