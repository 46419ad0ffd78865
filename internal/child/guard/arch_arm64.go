package guard

import "golang.org/x/sys/unix"

func (c *call) dispatchOlder(int, [6]uint64) error { return unix.EPERM }
