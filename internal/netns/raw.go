package netns

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// RawMark is on every packet from a socket of OpenRaw.
const RawMark = 0xc04d

// CanOpenRaw reports whether the process has CAP_NET_RAW, which OpenRaw needs.
func CanOpenRaw() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_NET_RAW) != 0
}

// OpenRaw returns a socket that sends whole IPv4 packets in the namespace and, if the kernel
// has IPv6, one for that. They receive nothing.
func (n *Namespace) OpenRaw() (files []*os.File, err error) {
	err = n.Do(func() error {
		for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
			fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
			if family == unix.AF_INET6 && errors.Is(err, unix.EAFNOSUPPORT) {
				break
			}
			if err != nil {
				return os.NewSyscallError("open a raw socket", err)
			}
			files = append(files, os.NewFile(uintptr(fd), "raw"))
			if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, RawMark); err != nil {
				return os.NewSyscallError("setsockopt SO_MARK", err)
			}
		}
		return nil
	})
	if err != nil {
		for _, f := range files {
			err = errors.Join(err, f.Close())
		}
		return nil, err
	}
	return files, nil
}
