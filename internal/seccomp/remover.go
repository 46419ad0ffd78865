package seccomp

import "golang.org/x/sys/unix"

// Remover returns the filter of the helper that deletes a tree. It can list,
// move and unlink, and talk over the socket that it was given.
func Remover() (Program, error) { return removerPolicy().assemble() }

func removerPolicy() policy {
	return policy{otherwise: fail(unix.ENOSYS), rules: append([]rule{
		{calls: calls{unix.SYS_UNLINKAT, unix.SYS_RENAMEAT, unix.SYS_RENAMEAT2}, then: allow},
		{calls{unix.SYS_OPENAT}, when{arg(2).hasNone(unix.O_DIRECTORY)}, fail(unix.EPERM)},
		{calls: calls{unix.SYS_SOCKET, unix.SYS_BIND, unix.SYS_CONNECT}, then: fail(unix.EPERM)},
	}, gatewayPolicy().rules...)}
}
