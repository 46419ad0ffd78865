package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// spareHome is the workload's home where the usual one would be the host's.
const spareHome = "/run/home"

// placeWorkspace moves a workspace that was given no target to its real host
// path, so that a path which is recorded on one side works on the other.
func (b *builder) placeWorkspace() error {
	w := b.spec.Workspace
	if !w.AtHostPath {
		return nil
	}
	hostPath, err := caller.RealPath(b.grants[0].source)
	if err != nil {
		return err
	}
	if err = b.checkSearchable(hostPath); err == nil {
		b.mu.Lock()
		b.setInfo(func() { err = b.spec.MoveWorkspace(hostPath) })
		b.mu.Unlock()
	}
	if err != nil {
		b.notice(fmt.Sprintf("the workspace is at %s, and not at its host path %q: %v", spec.DefaultWorkspace, hostPath, err))
		return nil //nolint:nilerr // The workspace stays where it is, and the notice says why.
	}
	b.keepLaunch()
	for i, g := range b.spec.Grants() {
		b.grants[i].Grant = g
	}
	if spec.Within(hostPath, b.root.Account.Home) {
		b.root.Account.Home = spareHome
	}
	b.root.Workspace = hostPath
	b.plan(rootplan.Mount{Kind: rootplan.Link, Target: spec.DefaultWorkspace}, nil)
	if w.Source != hostPath && spec.CanHoldWorkspace(w.Source) {
		b.plan(rootplan.Mount{Kind: rootplan.Link, Target: w.Source}, nil)
	}
	return nil
}

// checkSearchable fails if the sandbox shows a host directory above hostPath that
// is closed to the workload. Any caller but root has opened it with the workload's ids.
func (b *builder) checkSearchable(hostPath string) error {
	if !b.owner.IsRoot() || b.spec.Image != nil {
		return nil
	}
	for dir := path.Dir(hostPath); dir != "/"; dir = path.Dir(dir) {
		if !b.spec.FullFilesystem && !spec.InSystemDirs(dir) {
			continue
		}
		info, err := os.Stat(dir)
		if err != nil {
			return err
		}
		if info.Mode()&0o001 == 0 && int(info.Sys().(*syscall.Stat_t).Uid) != b.root.Account.UID {
			return fmt.Errorf("the workload's user may not enter %q", dir)
		}
	}
	return nil
}

// noticeDroppedFiles names what commands have left in a private workspace, which
// is about to go. It reads a few names from the sandbox's own tmpfs, and no file.
func (s *Sandbox) noticeDroppedFiles() {
	const shown = 3
	w := s.spec.Workspace
	if w.Source != "" || s.init == nil {
		return
	}
	dir, err := openInSandbox(s.init.Proc("root"), w.Target)
	if err != nil {
		return // Init has died, and the files with it.
	}
	defer dir.Close()
	// An image may bring files of its own, which the listing has after the new ones.
	names, _ := dir.Readdirnames(2*spec.MaxMounts + shown)
	names = slices.DeleteFunc(names, func(name string) bool {
		var stat unix.Stat_t
		return slices.ContainsFunc(s.root.Mounts, func(m rootplan.Mount) bool { return spec.Within(path.Join(w.Target, name), m.Target) }) ||
			unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW) != nil || stat.Ctim.Nano() < s.planTime
	})
	if len(names) == 0 {
		return
	}
	slices.Sort(names)
	var quoted []string
	for _, name := range names[:min(len(names), shown)] {
		quoted = append(quoted, fmt.Sprintf("%.80q", name))
	}
	list := strings.Join(quoted, ", ")
	if len(names) > shown {
		list += " and more"
	}
	s.notice(fmt.Sprintf("the files left in %s were dropped with the sandbox (%s); to keep them, work in a host directory with --workspace DIR", w.Target, list))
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

// fileTime returns the time that the kernel would now put on a file, at the least.
func fileTime() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // It fails only for an unknown clock.
	return now.Nano()
}
