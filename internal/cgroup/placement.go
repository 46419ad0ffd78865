package cgroup

import (
	"os"

	"golang.org/x/sys/unix"
)

// Placement holds the descriptors that start a process in a group. Whoever holds the
// descriptors may use them, and the caller closes them.
type Placement struct {
	// Dir is the v2 directory, for clone3 with CLONE_INTO_CGROUP.
	Dir *os.File
	// Tasks are the group's v1 tasks files, and empty on v2. Writing "0" to one
	// moves the writing thread alone, and what it later forks. So the writer is
	// either the new process while it has one thread, or the forking thread,
	// which must not be the main one (the whole process's memory follows that)
	// and must exit afterwards.
	Tasks []*os.File
}

// Close closes the descriptors. It may be called on the zero Placement, and more than once.
func (p Placement) Close() {
	// Nothing is buffered, so the only errors are for nil or closed files.
	_ = p.Dir.Close()
	for _, f := range p.Tasks {
		_ = f.Close()
	}
}

func openPlacement(unified string, v1 []string) (Placement, error) {
	fd, err := open(unified, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return Placement{}, err
	}
	p := Placement{Dir: os.NewFile(uintptr(fd), unified)}
	for _, dir := range v1 {
		fd, err := open(dir+"/tasks", unix.O_WRONLY)
		if err != nil {
			p.Close()
			return Placement{}, err
		}
		p.Tasks = append(p.Tasks, os.NewFile(uintptr(fd), dir+"/tasks"))
	}
	return p, nil
}

// allowCloneInto gives uid the cgroup.procs of dir. For CLONE_INTO_CGROUP the kernel
// checks that file in the target, and in the closest ancestor that the target
// shares with the parent's group.
func allowCloneInto(dir string, uid int) error {
	return os.Chown(dir+"/cgroup.procs", uid, -1)
}
