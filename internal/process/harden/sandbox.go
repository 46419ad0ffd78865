package harden

import (
	"os"

	"golang.org/x/sys/unix"
)

// EnterSandbox chroots every thread into the sandbox whose init has the /proc directory init,
// and moves this thread into the sandbox's mount namespace. The chroot alone would not do: the
// kernel protects only the mount points of a thread's own namespace, so a file under a mask
// could be replaced or removed, which would unmount the mask.
func EnterSandbox(init string) error {
	namespace, err := os.Open(init + "/ns/mnt")
	if err != nil {
		return err
	}
	defer namespace.Close()
	if err := os.Chdir(init + "/root"); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return os.NewSyscallError("chroot", err)
	}
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	return os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS))
}
