package runsc

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/rootfs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/mounts"
)

const ownNamespace = "/proc/thread-self/ns/mnt"

// covered are the host kernel's filesystems, and runsc's state. gVisor mounts its own over them, but a workload that
// is root can take those away. Through the host's /proc it could then write to the memory of its kernel.
func covered() []string { return []string{"/proc", "/sys", "/dev", rootplan.RunDir} }

// Build builds the sandbox's root in a fresh copy of the namespace host, and shows it to the file server. Only the
// calling thread moves there. runsc's later calls run in that root too, so it gets the programs and the state.
func (r *Root) Build(host *os.File, plan rootplan.Plan, shown []runscmsg.Mount, files ipc.Files) error {
	defer r.namespace.Close()
	defer unix.Umask(unix.Umask(0))
	programs, err := mounts.Clone(unix.AT_FDCWD, runscmsg.BinDir, mounts.Restrictions(false))
	if err != nil {
		return err
	}
	defer programs.Close()
	state, err := mounts.Clone(unix.AT_FDCWD, runscmsg.StateDir, mounts.Restrictions(true))
	if err != nil {
		return err
	}
	defer state.Close()
	if err := errors.Join(unix.Unshare(unix.CLONE_FS), enter(host)); err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := rootfs.Build(plan, files); err != nil {
		return err
	}
	if err := r.show(shown, plan.Image != nil); err != nil {
		return fmt.Errorf("show the root to gVisor: %w", err)
	}
	return errors.Join(attach(programs, runscmsg.BinDir), attach(state, runscmsg.StateDir))
}

func enter(namespace *os.File) error {
	return os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS))
}

// show attaches a copy of the calling thread's root, and of each of its mounts, in runsc's root.
func (r *Root) show(shown []runscmsg.Mount, isImage bool) (err error) {
	table, err := os.ReadFile(mounts.Table)
	if err := cmp.Or(err, refuseProc(string(table))); err != nil {
		return err
	}
	own, err := os.Open(ownNamespace)
	if err != nil {
		return err
	}
	defer own.Close()
	root, err := mounts.Clone(unix.AT_FDCWD, "/", mounts.Restrictions(true))
	if err != nil {
		return err
	}
	defer root.Close()
	if err := enter(r.namespace); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, enter(own)) }()
	const staged = stage + runscmsg.RootDir
	if err := attach(root, staged); err != nil {
		return err
	}
	showAll := func(inRunDir bool) (err error) {
		for _, m := range shown {
			if err == nil && m.Source != "" && rootplan.IsAtOrBeneath(m.Target, rootplan.RunDir) == inRunDir {
				err = showMount(root, m)
			}
		}
		return err
	}
	err = cmp.Or(os.WriteFile(runscmsg.PinsFile, pins(string(table), isImage), 0o444), showAll(true)) //nolint:gosec // The workload may list its mounts.
	for _, dir := range covered() {
		if err == nil {
			err = unix.Mount("cordon", staged+dir, "tmpfs", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=755,size=4k")
		}
	}
	if err == nil {
		err = showAll(false)
	}
	if err == nil {
		err = unix.Mount(staged, bootRoot+runscmsg.RootDir, "", unix.MS_MOVE, "")
	}
	return err
}

// showMount attaches what root has at a mount's target at its source. A target that is no directory or regular file,
// or lies behind a link, is covered by a later mount, or shows as a part of the directory above.
func showMount(root *os.File, m runscmsg.Mount) error {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(int(root.Fd()), m.Target, &how)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.EACCES) {
		return nil
	} else if err != nil {
		return fmt.Errorf("open %s: %w", m.Target, err)
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	var filesystem unix.Statfs_t
	err = errors.Join(unix.Fstat(fd, &stat), unix.Fstatfs(fd, &filesystem))
	if kind := stat.Mode & unix.S_IFMT; err != nil || kind != unix.S_IFDIR && kind != unix.S_IFREG {
		return err
	}
	tree, err := mounts.Clone(fd, "", 0)
	if err != nil {
		return err
	}
	defer tree.Close()
	// Or a program there would start, and crash when the host refuses to map it.
	if filesystem.Flags&unix.ST_NOEXEC != 0 {
		err = makeFile(m.Source + runscmsg.NoExecSuffix)
	}
	return errors.Join(err, attach(tree, m.Source))
}

func isCovered(point string) bool {
	return slices.ContainsFunc(covered(), func(dir string) bool { return rootplan.IsAtOrBeneath(point, dir) })
}

// refuseProc fails if a mount table has a part of the host's /proc that no cover hides.
func refuseProc(table string) error {
	for line := range strings.Lines(table) {
		if point := mounts.Point(line); strings.Contains(line, " - proc ") && !isCovered(point) {
			return fmt.Errorf("%s is a part of the host's /proc, which gVisor must not be shown", point)
		}
	}
	return nil
}

// pins returns the text of runscmsg.PinsFile for a mount table. Only in an image can the workload write to / itself.
func pins(table string, isImage bool) (text []byte) {
	const id, parent, options = 0, 1, 5
	writable := map[string]bool{}
	for line := range strings.Lines(table) {
		fields := strings.Split(line, " ")
		writable[fields[id]] = strings.HasPrefix(fields[options], "rw")
	}
	for line := range strings.Lines(table) {
		point := mounts.Point(line)
		if writable[strings.Split(line, " ")[parent]] && point != "/" && (isImage || path.Dir(point) != "/") && !isCovered(point) {
			text = append(append(text, point...), 0)
		}
	}
	return text
}
