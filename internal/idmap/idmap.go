// Package idmap makes the user namespace through which a root caller's grants
// are mounted, so that root's files belong to the unprivileged id that its
// workload runs as. It runs in the supervisor, as root.
package idmap

import (
	"errors"
	"fmt"
	"math"
	"os"
	"syscall"

	"github.com/cordon/cordon/internal/ipc"
	"github.com/cordon/cordon/internal/reexec"
)

const role = "cordon-userns"

// A user namespace needs a process for its birth. This one only waits.
func init() {
	reexec.Main(role, func(supervisor *ipc.Conn) error {
		_, err := supervisor.Recv(&struct{}{})
		return err
	})
}

// RootAs returns a user namespace that maps uid and gid 0 to id, and every
// other id to itself. No process lives in it.
func RootAs(id int) (*os.File, error) {
	mappings := []syscall.SysProcIDMap{
		{ContainerID: 0, HostID: id, Size: 1},
		{ContainerID: 1, HostID: 1, Size: id - 1},
		{ContainerID: id + 1, HostID: id + 1, Size: math.MaxUint32 - id - 1},
	}
	holder, err := reexec.Start(role, reexec.Options{Cloneflags: syscall.CLONE_NEWUSER, UIDMappings: mappings, GIDMappings: mappings})
	if err != nil {
		return nil, err
	}
	userns, err := os.Open(fmt.Sprintf("/proc/%d/ns/user", holder.PID))
	return userns, errors.Join(err, holder.Stop())
}
