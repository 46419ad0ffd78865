package git

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
)

var errLeadsElsewhere = errors.New("now leads to")

// movedError says that a repository is no longer at the path that it had at the launch.
type movedError struct {
	error
	path string
}

func (e movedError) Unwrap() error { return e.error }

// destination opens a host repository for one task, and fills in the task's names for it.
type destination struct {
	names  *gitmsg.Destination
	dirs   []destinationDir
	common *os.File
	// mounts are the descriptors to send with the task.
	mounts ipc.Files
}

// destinationDir is an open directory, with the field of the task that is to name its mount.
type destinationDir struct {
	name     *ipc.FD
	file     *os.File
	writable bool
}

func (d *destination) close() {
	ipc.CloseAll(d.mounts)
	for _, dir := range d.dirs {
		_ = dir.file.Close()
	}
}

// open opens the repository's directories, and with withFiles its worktree too.
func (d *destination) open(opener *caller.Opener, r hostRepository, withFiles bool) (err error) {
	to := d.names
	to.GitDir, to.Worktree, to.LFSObjects = r.Own.Resolved, r.Worktree, r.LFS.Objects
	if r.Worktree != "" {
		d.openWorktree(opener, withFiles)
	}
	d.common, err = d.reopen(opener, r.Common, &to.Common, true)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, errLeadsElsewhere) {
		return movedError{err, strings.TrimSuffix(r.Common.Resolved, "/.git")}
	} else if err != nil {
		return err
	}
	// A linked worktree may have been removed while its repository is still there.
	if _, err := d.reopen(opener, r.Own, &to.Own, true); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	to.Alternates = make([]ipc.FD, len(r.Alternates))
	for i, alternate := range r.Alternates {
		// If an alternate that is gone was needed, git says which object it misses.
		_, _ = d.reopen(opener, alternate, &to.Alternates[i], false)
	}
	if r.LFS.Above != (hostPath{}) {
		if _, err := d.reopen(opener, r.LFS.Above, &to.LFS, true); err != nil {
			return err
		}
	}
	if err := d.openInCommon(opener, "objects", &to.Objects); err != nil {
		return err
	}
	return d.openInCommon(opener, "refs", &to.Refs)
}

// openWorktree ignores errors, since commits need no worktree. The path may now lead
// elsewhere, which is safe: in a worktree the helper changes only a .git that points into a sandbox.
func (d *destination) openWorktree(opener *caller.Opener, withFiles bool) {
	dir, err := openDir(opener, d.names.Worktree)
	if err != nil {
		return
	}
	if resolved, err := caller.RealPath(dir); err == nil {
		d.names.Worktree = resolved
	}
	if withFiles {
		d.dirs = append(d.dirs, destinationDir{&d.names.Files, dir, true})
	} else {
		_ = dir.Close()
	}
}

// reopen opens a recorded directory. It refuses a path that resolves differently than
// at the launch, as it would if a workload had put a link in its way.
func (d *destination) reopen(opener *caller.Opener, recorded hostPath, name *ipc.FD, writable bool) (*os.File, error) {
	dir, err := openDir(opener, recorded.Named)
	if err != nil {
		return nil, err
	}
	resolved, err := caller.RealPath(dir)
	if err == nil && resolved != recorded.Resolved {
		err = fmt.Errorf("%s %w %s, and no longer to %s", recorded.Named, errLeadsElsewhere, resolved, recorded.Resolved)
	}
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	d.dirs = append(d.dirs, destinationDir{name, dir, writable})
	return dir, nil
}

func (d *destination) openInCommon(opener *caller.Opener, entry string, name *ipc.FD) error {
	dir, err := opener.OpenDirIn(d.common, entry)
	if err == nil {
		d.dirs = append(d.dirs, destinationDir{name, dir, true})
	}
	return err
}

// mount makes a detached mount of each open directory, as uid is to see it.
func (d *destination) mount(host *Host, uid int) error {
	for _, dir := range d.dirs {
		tree, err := host.mount(dir.file, dir.writable, uid)
		if err != nil {
			return err
		}
		*dir.name = d.mounts.Add(tree)
	}
	return nil
}

func openDir(opener *caller.Opener, name string) (*os.File, error) {
	dir, info, err := opener.Open(name)
	if err == nil && !info.IsDir() {
		return nil, errors.Join(fmt.Errorf("%s: %w", name, unix.ENOTDIR), dir.Close())
	}
	return dir, err
}
