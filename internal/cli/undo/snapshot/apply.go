package snapshot

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Stage checks that the store has the content that the plan needs, undamaged, and that git is
// not at work in the project. It changes nothing there.
func (p *Plan) Stage(ctx context.Context) error {
	clean, err := p.prepare()
	if err != nil {
		return err
	}
	defer clean()
	inGit := map[string][]*Entry{}
	for _, step := range p.Steps {
		if e := step.To; e != nil && e.Repository != "" && e.Stamp.Size > 0 {
			inGit[e.Repository] = append(inGit[e.Repository], e)
		}
		if lock := realPath(p.request.Now.Root, step.Path) + ".lock"; step.GitDir != "" {
			if _, err := os.Lstat(lock); err == nil {
				return lockedError(lock)
			}
		}
	}
	for gitDir, files := range inGit {
		before := p.request.Before
		if err := p.extract(ctx, p.objectDirs(before.Root, gitDir, before.hasAllObjects(gitDir)), files); err != nil {
			return err
		}
	}
	for _, step := range p.Steps {
		if e := step.To; e.is(unix.S_IFREG) {
			if err := p.verify(e); err != nil {
				return fmt.Errorf("%s cannot be restored: %w", e.Path, err)
			}
		}
	}
	return nil
}

func lockedError(lock string) error {
	return fmt.Errorf("%s exists, so git seems to be at work there; if it is not, remove that file", lock)
}

// content opens the saved content of a regular file.
func (p *Plan) content(e *Entry) (io.ReadCloser, error) {
	if e.Object {
		return os.OpenFile(p.objectPath(e.Path), os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	}
	if text, inlined := p.inlined[e.Sum]; inlined || e.Stamp.Size == 0 {
		return io.NopCloser(strings.NewReader(text)), nil
	}
	return os.Open(p.contentPath(e.Sum))
}

func (p *Plan) verify(e *Entry) error {
	content, err := p.content(e)
	if err != nil {
		return err
	}
	defer content.Close()
	if e.Object {
		return nil
	}
	if sum, _ := sumOf(io.Discard, content, e.Stamp.Size, len(e.Sum)); sum != e.Sum {
		return errors.New("its saved copy is damaged")
	}
	return nil
}

// Apply takes the plan's steps, those with conflicts included. Call Stage first. After a failed
// step it goes on with the others, and a new plan for the same run has what is left.
func (p *Plan) Apply() error {
	errs := []error{p.unpackRefs()}
	for _, step := range slices.Backward(p.Steps) {
		if step.From != nil && (step.To == nil || step.From.IsDir() != step.To.IsDir()) {
			errs = append(errs, p.in(step.Path, false, func(d *dir, name string) error { return p.remove(d, name, step) }))
			p.removeEmptyParents(step)
		}
	}
	// In the order of their paths, objects come before refs.
	for _, step := range p.Steps {
		if step.To != nil && step.Path != "." && step.Path != p.request.Now.Outside {
			errs = append(errs, p.in(step.Path, true, func(d *dir, name string) error { return p.put(d, name, step) }))
		}
	}
	for _, step := range slices.Backward(p.Steps) {
		if step.To.IsDir() {
			errs = append(errs, p.in(step.Path+"/.", false, func(d *dir, _ string) error {
				d.widened = false
				return d.fail("chmod", ".", setAccess(d.fd, step))
			}))
		}
	}
	errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	if len(errs) > 1 {
		return fmt.Errorf("%w (and %d more steps failed)", errs[0], len(errs)-1)
	}
	return errors.Join(errs...)
}

// in calls do with the directory and the last name of a path. With create, it makes missing
// directories. Without, it does nothing if one is missing.
func (p *Plan) in(name string, create bool, do func(d *dir, name string) error) error {
	now := p.request.Now
	onHost, as, rest := now.Root, ".", strings.TrimPrefix(name, "./")
	if path.IsAbs(name) {
		onHost, as = now.Outside, now.Outside
		rest, _ = beneath(now.Outside, name)
	}
	d, err := openTop(onHost, as, toChange)
	if err != nil {
		return err
	}
	defer d.close()
	names := strings.Split(rest, "/")
	for _, name := range names[:len(names)-1] {
		sub, err := d.open(name, toChange)
		if create && errors.Is(err, unix.ENOENT) {
			if err = d.mkdir(name, nil); err == nil {
				sub, err = d.open(name, toChange)
			}
		}
		if !create && errors.Is(err, unix.ENOENT) {
			return nil
		} else if err != nil {
			return err
		}
		defer sub.close()
		d = sub
	}
	return do(d, names[len(names)-1])
}

// mkdir makes a directory like e, or with nil, an ordinary one.
func (d *dir) mkdir(name string, e *Entry) error {
	mode := uint32(0o777)
	if e != nil {
		if mode = e.Mode&0o777 | toChange; e.ACL != "" {
			mode &= 0o700 // Until it has that.
		}
	}
	if err := unix.Mkdirat(d.fd, name, mode); errors.Is(err, unix.EEXIST) {
		return nil
	} else if err != nil {
		return d.fail("mkdir", name, err)
	}
	d.giveBack(name, e)
	return nil
}

// giveBack gives a new file the owner and group of e, or with nil, those of d. Only root can do
// that for another user's file, so a failure is ignored.
func (d *dir) giveBack(name string, e *Entry) {
	if e == nil || e.Object {
		e = new(ownEntry(d))
	}
	_ = unix.Fchownat(d.fd, name, int(e.UID), int(e.GID), unix.AT_SYMLINK_NOFOLLOW)
}

// unchanged fails if a file is no longer the one that the plan was made for.
func (p *Plan) unchanged(d *dir, name string) error {
	current, err := d.stat(name)
	planned := p.request.Now.at(current.Path)
	if err != nil || current.IsDir() || current.is(unix.S_IFSOCK) || planned != nil && planned.Object {
		return nil //nolint:nilerr // There is no file to lose.
	}
	// Not the ctime, which moves when another name of the file is removed.
	if planned == nil || planned.Stamp.Inode != current.Stamp.Inode || planned.Stamp.Size != current.Stamp.Size || planned.Stamp.Mtime != current.Stamp.Mtime {
		return fmt.Errorf("%s was changed just now, and is left as it is", current.Path)
	}
	return nil
}

func (p *Plan) remove(d *dir, name string, step Step) error {
	if err := p.unchanged(d, name); err != nil {
		return err
	}
	flags := 0
	if step.From.IsDir() {
		flags = unix.AT_REMOVEDIR
	}
	err := unix.Unlinkat(d.fd, name, flags)
	if errors.Is(err, unix.ENOTEMPTY) {
		err = d.removeResidue(name, step.GitDir != "" || slices.Contains(p.request.Now.GitDirs, step.Path))
	}
	// A packed ref has no file, though it may have an empty directory.
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EISDIR) || errors.Is(err, unix.ENOTEMPTY) && step.To == nil {
		return nil
	}
	return d.fail("remove", name, err)
}

// removeResidue removes a directory that holds only what no snapshot records: sockets and, in a
// git directory, the files that git can do without.
func (d *dir) removeResidue(name string, inGitDir bool) error {
	sub, err := d.open(name, toChange)
	if err != nil {
		return err
	}
	defer sub.close()
	names, _ := sub.names(1000) // If this fails, so does the removal.
	for _, name := range names {
		e, _ := sub.stat(name)
		if e.is(unix.S_IFSOCK) || inGitDir && (strings.HasSuffix(name, ".lock") || path.Base(path.Dir(sub.path)) == "objects") {
			_ = unix.Unlinkat(sub.fd, name, 0)
		}
	}
	return unix.Unlinkat(d.fd, name, unix.AT_REMOVEDIR)
}

// removeEmptyParents removes the directories that a deleted ref or reflog leaves empty, as git does.
func (p *Plan) removeEmptyParents(step Step) {
	if !p.lasting[step.GitDir] {
		return
	}
	for parent := range parents(step.Name) {
		if ref := strings.TrimPrefix(parent, "logs/"); strings.HasPrefix(ref, "refs/") && strings.Count(ref, "/") > 1 || parent == "worktrees" {
			_ = p.in(join(step.GitDir, parent), false, func(d *dir, name string) error { return unix.Unlinkat(d.fd, name, unix.AT_REMOVEDIR) })
		}
	}
}

// put makes the entry of a step. A file is replaced by a rename, so its other names keep their content.
func (p *Plan) put(d *dir, name string, step Step) error {
	e := step.To
	if e.IsDir() {
		return d.mkdir(name, e)
	}
	draft := ".cordon-undo-" + rand.Text()
	if step.GitDir != "" {
		// Git's own lock on a file is the draft of its next content.
		draft = name + ".lock"
	}
	var err error
	switch {
	case e.is(unix.S_IFLNK):
		err = d.fail("symlink", name, unix.Symlinkat(e.Sum, d.fd, draft))
		d.giveBack(draft, e)
	case e.Object && unix.Linkat(unix.AT_FDCWD, p.objectPath(e.Path), d.fd, draft, 0) == nil:
	default:
		err = p.writeDraft(d, draft, step)
	}
	if errors.Is(err, unix.EEXIST) {
		return lockedError(join(d.path, draft))
	}
	if err == nil && !e.Object {
		err = p.unchanged(d, name)
	}
	if err == nil {
		// Git leaves empty directories where a ref may belong.
		_ = unix.Unlinkat(d.fd, name, unix.AT_REMOVEDIR)
		err = d.fail("replace", name, unix.Renameat(d.fd, draft, d.fd, name))
	}
	if err != nil || e.Object {
		// A rename between two names of one file removes neither.
		_ = unix.Unlinkat(d.fd, draft, 0)
	}
	return err
}

// setAccess gives a file the ACL and the mode of a step.
func setAccess(fd int, step Step) error {
	mode := step.To.Mode & 0o7777
	// A directory that was there keeps its ACL, and git's files take theirs from their directory.
	if kept := step.GitDir != "" || step.From.IsDir() && step.To.IsDir(); !kept && !step.To.ACL.Give(fd) {
		mode &^= 0o077
	}
	return unix.Fchmod(fd, mode)
}

// writeDraft makes a regular file or a FIFO.
func (p *Plan) writeDraft(d *dir, draft string, step Step) error {
	e, flags := step.To, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL
	if e.is(unix.S_IFIFO) {
		if err := unix.Mkfifoat(d.fd, draft, 0o600); err != nil {
			return d.fail("mkfifo", draft, err)
		}
		flags = unix.O_RDONLY | unix.O_NONBLOCK
	}
	fd, err := unix.Openat(d.fd, draft, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return &fs.PathError{Op: "create", Path: e.Path, Err: err}
	}
	file := os.NewFile(uintptr(fd), e.Path)
	if e.is(unix.S_IFREG) {
		var content io.ReadCloser
		if content, err = p.content(e); err == nil {
			defer content.Close()
			_, err = io.Copy(file, content)
		}
	}
	d.giveBack(draft, e)
	err = errors.Join(err, setAccess(fd, step), file.Close())
	// A source file gets the present time, so that builds notice the change. A build's product must not
	// look newer than its sources, nor an index newer than the edits that it has not seen.
	if err == nil && (e.Ignored || step.GitDir != "" && step.Name == "index") {
		old := unix.NsecToTimespec(e.Stamp.Mtime)
		err = unix.UtimesNanoAt(d.fd, draft, []unix.Timespec{old, old}, unix.AT_SYMLINK_NOFOLLOW)
	}
	return err
}

// unpackRefs takes the refs that are to be deleted out of packed-refs.
func (p *Plan) unpackRefs() error {
	deleted := map[string]map[string]bool{}
	for _, step := range p.Steps {
		if p.lasting[step.GitDir] && step.To == nil && strings.HasPrefix(step.Name, "refs/") {
			if deleted[step.GitDir] == nil {
				deleted[step.GitDir] = map[string]bool{}
			}
			deleted[step.GitDir][step.Name] = true
		}
	}
	for gitDir, refs := range deleted {
		file := p.request.Now.at(join(gitDir, "packed-refs"))
		text, err := p.readContent(file)
		if err != nil {
			return err
		}
		var rest strings.Builder
		dropping := false
		for line := range strings.Lines(text) {
			// A line that starts with ^ belongs to the tag before it.
			if _, ref, _ := packedRef(line); line[0] != '^' {
				dropping = refs[ref]
			}
			if !dropping {
				rest.WriteString(line)
			}
		}
		if rest.Len() == len(text) {
			continue
		}
		step := Step{Path: file.Path, To: new(p.inline(*file, rest.String())), GitDir: gitDir, Name: "packed-refs"}
		if err := p.in(file.Path, true, func(d *dir, name string) error { return p.put(d, name, step) }); err != nil {
			return err
		}
	}
	return nil
}
