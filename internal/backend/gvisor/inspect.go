package gvisor

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"golang.org/x/sys/unix"
)

// Inspect reports on the enclosure, since the host's kernel can vouch only for that, and on the
// process that is the sandbox's kernel. It believes nothing that is said inside.
func (i *instance) Inspect() (*backend.Confinement, []string, error) {
	c, differences, err := i.outer.Inspect()
	if err != nil {
		return nil, nil, err
	}
	kernel, more, err := i.readKernel()
	if err != nil {
		return nil, nil, err
	}
	c.GVisor, c.Capabilities = true, kernel.Capabilities
	c.Namespaces = slices.Compact(slices.Sorted(slices.Values(append(c.Namespaces, "user"))))
	return c, append(differences, more...), nil
}

// readKernel returns the status of gVisor's kernel, and each way in which that is less confined than it should be.
func (i *instance) readKernel() (_ procfs.Status, differences []string, _ error) {
	dir, err := i.findKernel()
	if err != nil {
		return procfs.Status{}, nil, err
	}
	kernel, kernelErr := procfs.ReadStatus(dir)
	init, initErr := procfs.ReadStatus(i.outer.Proc("."))
	own, ownErr := procfs.OwnNamespaces(dir, []string{"user"})
	if err := errors.Join(kernelErr, initErr, ownErr); err != nil {
		return kernel, nil, err
	}
	if kernel.UID != init.UID || kernel.GID != init.GID {
		differences = append(differences, fmt.Sprintf("gVisor runs as %d:%d, not %d:%d", kernel.UID, kernel.GID, init.UID, init.GID))
	}
	if len(own) == 0 {
		differences = append(differences, "gVisor is in the host's user namespace")
	}
	if !slices.Equal(kernel.Groups, init.Groups) || !kernel.NoNewPrivs {
		differences = append(differences, fmt.Sprintf("gVisor has the groups %v, and no_new_privs is %v", kernel.Groups, kernel.NoNewPrivs))
	}
	// It begins with every capability of its user namespace, and has to give up those that it needed to make its own root.
	if kernel.Capabilities&(1<<unix.CAP_SYS_ADMIN|1<<unix.CAP_NET_ADMIN) != 0 {
		differences = append(differences, fmt.Sprintf("gVisor has kept the capabilities %#x", kernel.Capabilities))
	}
	// It has init's filters, and one for commands.
	if kernel.SeccompFilters <= init.SeccompFilters+1 {
		differences = append(differences, "gVisor has installed no seccomp filter")
	}
	return kernel, differences, nil
}

// findKernel returns the /proc directory of the enclosure's first process that runs the operator's kernel.
func (i *instance) findKernel() (string, error) {
	root := i.outer.Proc("root")
	sentry, err := os.Stat(root + runscmsg.Sentry)
	if err != nil {
		return "", err
	}
	proc, err := os.Open(root + "/proc")
	if err != nil {
		return "", err
	}
	defer proc.Close()
	// The listing is in order of pids, and the kernel is older than its stubs.
	names, err := proc.Readdirnames(-1)
	for _, name := range names {
		if _, err := strconv.Atoi(name); err != nil {
			continue
		}
		dir := root + "/proc/" + name
		args, _ := os.ReadFile(dir + "/cmdline") // The process may have ended.
		if program, err := os.Stat(dir + "/exe"); err == nil && os.SameFile(program, sentry) && bytes.HasPrefix(args, []byte(runscmsg.SentryName+"\x00")) {
			return dir, nil
		}
	}
	return "", errors.Join(errors.New("no process of the sandbox is gVisor's kernel"), err)
}
