package caller

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Nesting describes a peer whose network namespace was made in a user namespace beneath this
// process's. That may be a rootless container's, or one that a sandbox has made.
type Nesting struct {
	// Cgroups is the text of the peer's /proc/PID/cgroup. It is empty if the peer has ended or
	// left that network namespace, so that nothing is known of it.
	Cgroups string
}

// nestingOf returns the Nesting of the peer of an accepted socket, or nil if it has none.
func nestingOf(socket int, pid int32) (*Nesting, error) {
	if pid == 0 {
		return nil, nil // Every sandbox lies within this process's pid namespace.
	}
	network, err := unix.IoctlRetInt(socket, unix.SIOCGSKNS)
	if errors.Is(err, unix.EPERM) {
		return nil, nil // This process has rights over every namespace beneath its own.
	} else if err != nil {
		return nil, fmt.Errorf("SIOCGSKNS: %w", err)
	}
	defer unix.Close(network)
	owner, err := unix.IoctlRetInt(network, unix.NS_GET_USERNS)
	if err != nil {
		return nil, fmt.Errorf("NS_GET_USERNS: %w", err)
	}
	defer unix.Close(owner)
	if isNamespace(owner, "/proc/self/ns/user") {
		return nil, nil
	}
	// The pid may have been reused. The descriptor stands for one process, and a process that
	// is outside a sandbox cannot be in that sandbox's namespaces by chance.
	process, err := unix.Open("/proc/"+strconv.Itoa(int(pid)), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return &Nesting{}, nil
	}
	defer unix.Close(process)
	dir := "/proc/self/fd/" + strconv.Itoa(process)
	cgroups, err := os.ReadFile(dir + "/cgroup")
	if err != nil || !isNamespace(network, dir+"/ns/net") {
		return &Nesting{}, nil
	}
	return &Nesting{string(cgroups)}, nil
}

func isNamespace(fd int, path string) bool {
	var a, b unix.Stat_t
	return unix.Fstat(fd, &a) == nil && unix.Stat(path, &b) == nil && a.Dev == b.Dev && a.Ino == b.Ino
}
