package guard

import "golang.org/x/sys/unix"

// dispatchOlder refuses every call, since arm64 has no legacy system calls such as open and mkdir.
func (c *call) dispatchOlder(int, [6]uint64) error { return unix.EPERM }
