package cgroup

import (
	"os"

	"golang.org/x/sys/unix"
)

// KillSwitch opens the leaf's cgroup.kill. Whoever holds it, with no privilege,
// kills the command and its descendants by writing "1". The caller closes it.
func (l *Leaf) KillSwitch() (*os.File, error) {
	path := l.group.Unified + "/cgroup.kill"
	fd, err := open(path, unix.O_WRONLY)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}
