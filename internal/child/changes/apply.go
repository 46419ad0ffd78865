package changes

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/fileacl"
	"github.com/cordon/cordon/internal/model/sparse"
)

// maxNamed is how many conflicts an error names. A diff shows them all.
const maxNamed = 10

func (h *helper) apply(all []*difference, query changesmsg.Query) (changesmsg.Summary, error) {
	selected := choose(all, query.Paths)
	digest := h.digest(selected)
	todo := slices.DeleteFunc(slices.Clone(selected), func(d *difference) bool { return d.skipped != "" })
	if err := conflictsIn(todo); err != nil && !query.Force {
		return changesmsg.Summary{}, err
	}
	// The digest of all the changes is accepted too: a user who has reviewed them all may apply a part.
	if query.Digest != "" && query.Digest != digest && query.Digest != h.digest(all) {
		return changesmsg.Summary{}, errdefs.New(errdefs.Conflict, "", "the changes are not those that the digest stands for; nothing was written, so review them again")
	}
	if query.Digest == "" && !h.base.ended {
		if err := h.checkShown(todo); err != nil {
			return changesmsg.Summary{}, err
		}
	}
	// From here on, a read-only directory on the host is made writable while it is open. The
	// workload must have done the same in order to write there.
	h.host.extraPerm = mayWrite
	if err := h.write(todo); err != nil {
		return changesmsg.Summary{}, fmt.Errorf("%w; other changes may have been written, and applying again goes on from there", err)
	}
	return changesmsg.Summary{Applied: len(todo), Skipped: len(selected) - len(todo), Remaining: len(all) - len(todo), Unapplied: h.unapplied}, nil
}

func conflictsIn(differences []*difference) error {
	var named []string
	count := 0
	for _, d := range differences {
		if d.conflict == "" {
			continue
		}
		if count++; count <= maxNamed {
			named = append(named, fmt.Sprintf("%q (%s)", d.path, d.conflict))
		}
	}
	if count == 0 {
		return nil
	}
	if count > maxNamed {
		named = append(named, fmt.Sprintf("and %d more", count-maxNamed))
	}
	return errdefs.New(errdefs.Conflict, "", "nothing was written, since the host has changes of its own: %s", strings.Join(named, ", "))
}

// write applies differences to the host. It deletes from the inside out, creates from
// the outside in, and sets directories' modes last, since those may forbid writing.
func (h *helper) write(todo []*difference) error {
	if len(todo) == 0 {
		return nil
	}
	if err := h.base.notePlan(todo); err != nil {
		return err
	}
	backward := slices.Clone(todo)
	slices.Reverse(backward)
	for _, pass := range []struct {
		order []*difference
		wants func(*difference) bool
		do    func(dir *handle, name string, d *difference) error
	}{
		{backward, (*difference).removes, h.remove},
		{todo, func(d *difference) bool { return d.new.exists() && !d.old.isDir() }, h.create},
		{backward, func(d *difference) bool { return d.new.isDir() && d.old.state != d.new.state }, h.setMode},
	} {
		for _, d := range pass.order {
			if !pass.wants(d) {
				continue
			}
			if err := h.host.in(d.path, func(dir *handle, name string) error { return pass.do(dir, name, d) }); err != nil {
				return fmt.Errorf("%q: %w", d.path, err)
			}
		}
	}
	return nil
}

// recheck fails if the host's file has changed since the scan. Called just before a
// write, it leaves only an instant in which a change on the host goes unnoticed.
func recheck(dir *handle, name string, was node) error {
	now, err := dir.stat(name)
	if err != nil {
		return err
	}
	same := now.inode == was.inode && now.Mode == was.Mode
	if !was.isDir() {
		// Ignore the ctime of a file with several hard links: replacing another link changes it too.
		same = same && now.Size == was.Size && now.mtime == was.mtime && (now.ctime == was.ctime || was.links > 1)
	}
	if !same {
		return errdefs.New(errdefs.Conflict, "", "it has just changed on the host")
	}
	return nil
}

func (h *helper) remove(dir *handle, name string, d *difference) error {
	if err := recheck(dir, name, d.old); err != nil {
		return err
	}
	flags := 0
	if d.old.isDir() {
		flags = unix.AT_REMOVEDIR
	}
	if err := unix.Unlinkat(dir.fd, name, flags); err != nil {
		return err
	}
	d.old = node{}
	h.written = append(h.written, agreement(d.path, state{}))
	return nil
}

func (h *helper) create(dir *handle, name string, d *difference) (err error) {
	if d.new.isDir() {
		if err := unix.Mkdirat(dir.fd, name, d.new.perm()|mayWrite); err != nil {
			return err
		}
		if d.old, err = dir.stat(name); err != nil {
			return err
		}
		h.written = append(h.written, madeDirectory(d.path, d.old))
		return nil
	}
	// An earlier apply may have left a temporary file. If it stays, creating the new one fails.
	_ = unix.Unlinkat(dir.fd, h.tempName, 0)
	if d.new.isLink() {
		err = unix.Symlinkat(d.new.target, dir.fd, h.tempName)
	} else {
		err = h.copyToTemp(dir, name, d)
	}
	if err == nil {
		err = recheck(dir, name, d.old)
	}
	if err == nil {
		err = unix.Renameat(dir.fd, h.tempName, dir.fd, name)
	}
	if err != nil {
		_ = unix.Unlinkat(dir.fd, h.tempName, 0)
		return err
	}
	h.written = append(h.written, agreement(d.path, d.new.state))
	return nil
}

func (h *helper) copyToTemp(dir *handle, name string, d *difference) (err error) {
	fd, err := unix.Openat(dir.fd, h.tempName, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	temp := os.NewFile(uintptr(fd), h.tempName)
	defer func() { err = errors.Join(err, temp.Close()) }()
	copied := d.new
	if restored := h.withSecrets(d); restored != nil {
		_, err = temp.Write(restored)
	} else if d.new.stored < d.new.Size {
		out := sparse.NewWriter(temp)
		if err = h.upper.readPath(d.path, &copied, out); err == nil {
			err = out.Finish()
		}
	} else {
		err = h.upper.readPath(d.path, &copied, temp)
	}
	if err != nil {
		return err
	}
	// Freezing a sandbox stops its commands, but not a write through the API.
	if copied.state != d.new.state {
		return errdefs.New(errdefs.Conflict, "", "it has just changed in the sandbox")
	}
	mode := d.new.perm()
	if d.old.isFile() {
		_ = unix.Fchown(fd, -1, int(d.old.gid)) // It fails unless the user is in that group.
		if !inherit(fd, dir, name) {
			mode &= unix.S_IRWXU
		}
	}
	return unix.Fchmod(fd, mode)
}

// inherit gives a new file the user's attributes and the ACL of the host's file that it replaces. It reports whether the ACL is kept.
func inherit(fd int, dir *handle, name string) bool {
	located, err := unix.Openat(dir.fd, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(located)
	old := pathOf(located)
	if size, _ := unix.Listxattr(old, nil); size > 0 {
		const most = 64 << 10
		names, value := make([]byte, most), make([]byte, most)
		size, _ = unix.Listxattr(old, names)
		for attribute := range strings.SplitSeq(string(names[:max(size, 0)]), "\x00") {
			if size, err := unix.Getxattr(old, attribute, value); err == nil && strings.HasPrefix(attribute, "user.") {
				_ = unix.Fsetxattr(fd, attribute, value[:size], 0) // The old file had room for it.
			}
		}
	}
	return fileacl.Copy(fd, old)
}

func (h *helper) setMode(dir *handle, name string, d *difference) error {
	if err := recheck(dir, name, d.old); err != nil {
		return err
	}
	target, err := tree{}.open(dir, name, unix.S_IFDIR)
	if err != nil {
		return err
	}
	defer target.close()
	if err := setPermissions(target.fd, d.new.perm()); err != nil {
		return err
	}
	h.written = append(h.written, agreement(d.path, d.new.state))
	return nil
}
