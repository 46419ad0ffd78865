package native

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
)

func requiredNamespaces() []string { return []string{"ipc", "mnt", "net", "pid", "uts"} }

func (i *instance) Inspect() (*backend.Confinement, []string, error) {
	dir := i.init.Proc(".")
	status, statusErr := procfs.ReadStatus(dir)
	namespaces, namespacesErr := procfs.OwnNamespaces(dir, requiredNamespaces())
	mounts, mountsErr := procfs.ReadMounts(dir)
	limits, limitsErr := i.cgroup.Limits()
	if err := errors.Join(statusErr, namespacesErr, mountsErr, limitsErr); err != nil {
		return nil, nil, err
	}
	c := &backend.Confinement{
		UID: status.UID, GID: status.GID, Groups: status.Groups, Capabilities: status.Capabilities, NoNewPrivs: status.NoNewPrivs,
		Seccomp: status.SeccompFilters > i.InheritedFilters, Namespaces: namespaces,
		CgroupLayout: i.backend.Cgroups.Layout(), Limits: spec.Limits(limits),
	}
	differences := append(i.differences(c), i.mountDifferences(mounts)...)

	// So far the report is init's. What follows makes it a command's.
	for _, m := range mounts {
		c.Mounts = append(c.Mounts, backend.KernelMount{Target: m.Target, Filesystem: m.Filesystem, Writable: m.Writable || i.guardWritesTo(m)})
	}
	if i.FirstID != 0 {
		c.Namespaces = slices.Sorted(slices.Values(append(c.Namespaces, "user")))
		c.Capabilities |= i.UserNamespace.Capabilities
	}
	return c, differences, nil
}

func (i *instance) differences(c *backend.Confinement) (found []string) {
	expect := func(ok bool, format string, args ...any) {
		if !ok {
			found = append(found, fmt.Sprintf(format, args...))
		}
	}
	id, want := i.Root.Account.User(), i.hostLimits()
	expect(slices.Equal(c.Namespaces, requiredNamespaces()), "its own namespaces are only %v", c.Namespaces)
	expect(int(c.UID) == id.UID && int(c.GID) == id.GID, "it runs as %d:%d, not %d:%d", c.UID, c.GID, id.UID, id.GID)
	expect(c.Capabilities == 0, "it has the capabilities %#x", c.Capabilities)
	expect(c.NoNewPrivs || i.FirstID != 0, "no_new_privs is off")
	expect(c.Seccomp, "it has no seccomp filter")
	// The kernel keeps memory in whole pages, and CPU time in whole microseconds.
	page := uint64(os.Getpagesize())
	expect(c.Limits.MemoryBytes == want.MemoryBytes/page*page, "its memory limit is %d, not %d", c.Limits.MemoryBytes, want.MemoryBytes)
	expect(c.Limits.Pids == want.Pids, "its pid limit is %d, not %d", c.Limits.Pids, want.Pids)
	expect(math.Abs(c.Limits.CPUs-want.CPUs) < 1e-4, "its CPU limit is %v, not %v", c.Limits.CPUs, want.CPUs)
	return found
}

// mountDifferences compares the mount table with the one that init built, which
// was read before any command ran. A mount may go: the kernel detaches one when
// the host removes the file that it stands on, and what it covered shows again.
func (i *instance) mountDifferences(now []procfs.Mount) (found []string) {
	if slices.Equal(i.mounts, now) {
		return nil
	}
	describe := func(m procfs.Mount) string {
		if m.Writable {
			return fmt.Sprintf("a writable mount at %q", m.Target)
		}
		return fmt.Sprintf("a read-only mount at %q", m.Target)
	}
	for _, m := range now {
		if !m.Trust && !i.guardMayAdd(m) && !slices.Contains(i.mounts, m) {
			found = append(found, "it has gained "+describe(m))
		}
	}
	for _, m := range i.mounts {
		if !slices.Contains(now, m) && !i.guardReplaces(m) {
			found = append(found, "it has lost "+describe(m))
		}
	}
	return found
}

// MayBeUnconfined looks at the mounts, since an editor on the host can remove one by
// replacing a covered file, and so can another sandbox that has the same volume.
func (i *instance) MayBeUnconfined() bool {
	if len(i.sandbox.Spec.Grants())+len(i.sandbox.Spec.Volumes) == 0 {
		return false
	}
	// Polling the table would be cheaper, but the kernel reports no rename that way.
	now, err := procfs.ReadMounts(i.init.Proc("."))
	return err != nil || len(i.mountDifferences(now)) > 0
}

// NewFiles reads names from the sandbox's own tmpfs, and opens no file.
func (i *instance) NewFiles(dir string, atLeast int) []string {
	if i.init == nil {
		return nil
	}
	opened, err := openInSandbox(i.init.Proc("root"), dir)
	if err != nil {
		return nil // Init has died, and the files with it.
	}
	defer opened.Close()
	// An image may bring files of its own, which the listing has after the new ones.
	names, _ := opened.Readdirnames(2*spec.MaxMounts + atLeast)
	return slices.DeleteFunc(names, func(name string) bool {
		var stat unix.Stat_t
		return slices.ContainsFunc(i.Root.Mounts, func(m rootplan.Mount) bool { return spec.Within(path.Join(dir, name), m.Target) }) ||
			unix.Fstatat(int(opened.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW) != nil || stat.Ctim.Nano() < i.BuiltAt
	})
}

func openInSandbox(root, dir string) (*os.File, error) {
	top, err := unix.Open(root, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	how := unix.OpenHow{Flags: unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(top, dir, &how)
	if err = errors.Join(err, unix.Close(top)); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), dir), nil
}
