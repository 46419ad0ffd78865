package view

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// maxCopyBytes bounds what one launch copies, of all its repositories together.
const maxCopyBytes = 1 << 30

// snapshot is the part of a host's git directory that a sandbox gets. It is a copy, because
// the kernel detaches a mount on one of the host's files when git replaces the file.
// Only the files that read names are copied.
type snapshot struct {
	number int
	refs   gitdir.Refs
	files  []openFile
	// hasLFS says that the host's LFS objects are shown.
	hasLFS bool
	// edited has the content of files that differ from the host's, and config the settings that go with them.
	edited map[string]string
	config gitdir.Config
	// shown are the settings of the host's config that the sandbox is given.
	shown []gitconfig.Setting
	// hidden are the Hidden paths in this worktree, relative to it.
	hidden []string
}

// file returns the snapshot's file of that name, or nil.
func (t *snapshot) file(name string) *openFile {
	for i := range t.files {
		if t.files[i].Name() == name {
			return &t.files[i]
		}
	}
	return nil
}

type openFile struct {
	*os.File
	info fs.FileInfo
}

// read opens the files of a snapshot, and adds the repository to the view. It writes nothing,
// so that a broken repository can still be shadowed.
func (p *preparer) read(worktree string, s *source) (_ *snapshot, err error) {
	taken := &snapshot{number: len(p.view.Repositories)}
	if taken.refs, err = s.Refs(); err != nil {
		return nil, err
	}
	settings, err := s.Settings()
	if err != nil {
		return nil, err
	}
	taken.shown = p.shown(settings)
	// Pins are left out, or overlapping sandboxes would keep each other's pins alive for ever.
	maps.DeleteFunc(taken.refs, func(name, _ string) bool { return gitmsg.IsPin(name) })
	if p.Sync {
		// The first round brings the whole list.
		delete(taken.refs, "refs/stash")
	}
	budget := p.budget
	for name, value := range taken.refs {
		budget -= 2 * int64(len(name)+len(value))
	}
	take := func(dir gitdir.Dir, names ...string) error {
		for _, name := range names {
			file, info, err := dir.Open(name, max(budget, 0))
			if errors.Is(err, fs.ErrNotExist) {
				continue
			}
			if err != nil {
				return err
			}
			budget -= info.Size()
			taken.files = append(taken.files, openFile{file, info})
		}
		return nil
	}
	if err := take(s.Own, "index"); err != nil {
		return nil, err
	}
	var shared []string
	if len(taken.files) > 0 {
		if shared, err = sharedIndexes(s.Own, taken.files[0]); err != nil {
			return nil, err
		}
	}
	if err := take(s.Own, append(shared, "info/sparse-checkout", "MERGE_HEAD")...); err != nil {
		return nil, err
	}
	if err := take(s.Common, "shallow", "info/grafts"); err != nil {
		return nil, err
	}
	// People keep these two files as links into their dotfiles. Neither is needed to read history.
	for _, name := range []string{"info/exclude", "info/attributes"} {
		if err := take(s.Common, name); err != nil && s.Common.Has(name) {
			p.notice("%s/%v, and is left out", s.common.path, err)
		}
	}
	if err := p.ignoreHidden(worktree, s, taken); err != nil {
		return nil, err
	}
	objects, err := s.Common.Sub("objects")
	if err != nil {
		return nil, err
	}
	if budget < 0 {
		return nil, fmt.Errorf("the workspace's refs and indexes are over the limit of %d bytes", maxCopyBytes)
	}
	p.budget = budget
	if s.Partial() {
		p.notice("%s is a partial clone: what the host has not fetched cannot be read in the sandbox", path.Join(p.Source, worktree))
	}
	p.view.Repositories = append(p.view.Repositories, gitmsg.Repository{
		Worktree: worktree, Pointer: s.pointer, Module: p.modulePath(worktree, s), Own: s.own.handle, Common: s.common.handle,
		HasAlternates: objects.Has("info/alternates") || objects.Has("info/http-alternates"),
		Alternates:    p.alternates(objects, s.common.path+"/objects", nil),
	})
	return taken, nil
}

// sharedIndexes returns the sharedindex files that a split index needs, without the stale
// ones. Each is named after a checksum that the index contains.
func sharedIndexes(own gitdir.Dir, index openFile) (needed []string, err error) {
	names, err := own.List(".")
	if err != nil {
		return nil, err
	}
	var content []byte
	for _, name := range names {
		digits, ok := strings.CutPrefix(name, "sharedindex.")
		if !ok || !gitmsg.IsID(digits) {
			continue
		}
		if content == nil {
			// The extensions come last.
			content = make([]byte, min(index.info.Size(), gitdir.MaxRefBytes))
			if _, err := index.ReadAt(content, index.info.Size()-int64(len(content))); err != nil {
				return nil, err
			}
		}
		if sum, _ := hex.DecodeString(digits); bytes.Contains(content, sum) {
			needed = append(needed, name)
		}
	}
	return needed, nil
}

// write makes the sandbox's git directory.
func (p *preparer) write(taken *snapshot, config string) error {
	number := strconv.Itoa(taken.number)
	alternates := gitmsg.ObjectsPath(taken.number) + "\n"
	for _, dir := range p.view.Repositories[taken.number].Alternates {
		alternates += p.InSandbox(dir) + "\n"
	}
	if taken.hasLFS {
		alternates += lfsReference(taken.number) + "\n"
	}
	packed, loose := taken.refs.Pack()
	errs := []error{
		p.dirs.Put(number+"/config", config),
		p.dirs.Put(number+"/packed-refs", packed),
		p.dirs.Put(number+"/objects/info/alternates", alternates),
		p.dirs.Mkdir(number + "/refs"),
		p.dirs.Mkdir(number + "/refs/heads"),
		// hooks and info exist in every mode, since a spec may hide or protect them.
		p.dirs.Mkdir(number + "/hooks"),
		p.dirs.Mkdir(number + "/info"),
	}
	if p.Sync {
		p.starts = append(p.starts, twoway.Start{Number: number, Dirs: p.dirs, Bases: p.bases, Loose: loose, Shown: taken.shown, Hidden: taken.hidden})
	}
	if p.Mode.Commits() {
		_, head := taken.refs.Resolve("HEAD")
		errs = append(errs, p.bases.Put(number, packed+head+" HEAD\n"))
	}
	for name, value := range loose {
		errs = append(errs, p.dirs.Put(number+"/"+name, value+"\n"))
	}
	for name, content := range taken.edited {
		errs = append(errs, p.dirs.Put(number+"/"+name, content))
	}
	for _, file := range taken.files {
		name := number + "/" + file.Name()
		if _, edited := taken.edited[file.Name()]; !edited {
			errs = append(errs, file.copyTo(p.dirs, name))
		}
		errs = append(errs, file.copyTimeTo(p.dirs, name), file.Close())
	}
	return errors.Join(errs...)
}

func (f openFile) copyTo(dir gitdir.Dir, name string) error {
	copied, err := dir.Create(name)
	if err != nil {
		return err
	}
	_, err = io.CopyN(copied, f.File, f.info.Size())
	return errors.Join(err, copied.Close())
}

// copyTimeTo gives the copy the file's modification time. Git compares the index's time with
// each file's, to find the files whose recorded state it cannot trust.
func (f openFile) copyTimeTo(dir gitdir.Dir, name string) error {
	modified := unix.Timespec(f.info.Sys().(*syscall.Stat_t).Mtim)
	return unix.UtimesNanoAt(int(dir.Fd()), name, []unix.Timespec{modified, modified}, unix.AT_SYMLINK_NOFOLLOW)
}
