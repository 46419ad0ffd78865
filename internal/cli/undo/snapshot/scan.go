package snapshot

import (
	"context"
	"crypto/sha1" //nolint:gosec // Git names its objects with it.
	"errors"
	"io"
	"math"
	"os"
	"path"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/model/fileacl"
	"golang.org/x/sys/unix"
)

// maxDepth bounds the directories that are open at once, one within the other.
const maxDepth = 128

// scan is one walk of a project.
type scan struct {
	*Store
	ctx  context.Context
	fail context.CancelCauseFunc
	// earlier are the snapshots whose choice of directories this one repeats. The first that has a path decides.
	earlier []*Snapshot
	// moved has the omitted directories of the earlier snapshots, by inode.
	moved map[uint64]*Entry
	// latest returns the store's newest snapshot, or nil.
	latest func() *Snapshot
	// latestCopies returns the size of the files that were copied for it, by whether they are ignored.
	latestCopies func() map[bool]int64
	// workers has a token for each further goroutine that is walking.
	workers chan struct{}
	// How much of each limit has been used.
	copies, ignoredCopies, untracked, objects atomic.Int64

	mu      sync.Mutex
	taken   *Snapshot
	batches [][]Entry
	gitDirs map[string]*gitDir
	rules   []*ignoreRules
}

// worktree is what applies to the files beneath one working tree, or beneath a project with no repository.
type worktree struct {
	// tracked is the result of parseIndex.
	tracked map[string]string
	// repository is the git directory that has the tracked files' blobs, or "" if they must be copied.
	repository string
	// objects are the directories in which git finds those blobs.
	objects []string
	// length is the length of its sums.
	length int
	// rules is nil where no ignore file applies.
	rules *ignoreRules
	// plain is set outside any repository.
	plain bool
}

// Take records the project at the real path root.
//
// With earlier snapshots, it enters the directories that they entered and omits those that they
// omitted, whatever the ignore files say now. So they can be compared after .gitignore has changed.
func (s *Store) Take(ctx context.Context, root string, earlier ...*Snapshot) (*Snapshot, error) {
	clean, err := s.prepare()
	if err != nil {
		return nil, err
	}
	defer clean()
	c := &scan{Store: s, earlier: earlier, moved: map[uint64]*Entry{}, latest: sync.OnceValue(s.latest),
		workers: make(chan struct{}, min(runtime.GOMAXPROCS(0), 8)), taken: &Snapshot{Root: root}, gitDirs: map[string]*gitDir{}}
	c.ctx, c.fail = context.WithCancelCause(ctx)
	defer c.fail(nil)
	c.latestCopies = sync.OnceValue(func() map[bool]int64 {
		size := map[bool]int64{}
		for _, e := range c.latest().Entries {
			if e.copied() {
				size[e.Ignored] += e.Stamp.Size
			}
		}
		return size
	})
	for _, snapshot := range earlier {
		if id, _ := os.Readlink(s.path(latestLink)); id == snapshot.id {
			c.latest = func() *Snapshot { return snapshot }
		}
		for i, e := range snapshot.Entries {
			if e.Stamp.Birth != 0 {
				c.moved[e.Stamp.Inode] = &snapshot.Entries[i]
			}
		}
	}
	var loading sync.WaitGroup
	defer loading.Wait()
	loading.Go(func() { c.latest() })
	if err := c.project(); err != nil {
		return nil, err
	}
	c.taken.Entries = slices.Concat(c.batches...)
	slices.Sort(c.taken.GitDirs)
	slices.Sort(c.taken.Elsewhere)
	if latest := c.latest(); latest != nil && equal(c.taken, latest) {
		return latest, nil
	}
	c.taken.index()
	return c.taken, s.save(c.taken)
}

// equal reports whether a new snapshot says exactly what a stored one does.
func equal(taken, stored *Snapshot) bool {
	if len(taken.Entries) != len(stored.Entries) || taken.OwnGitDir != stored.OwnGitDir ||
		taken.Activity != stored.Activity || !slices.Equal(taken.Elsewhere, stored.Elsewhere) {
		return false
	}
	for i := range taken.Entries {
		e := taken.Entries[i]
		old := stored.at(e.Path)
		// A directory's ctime moves with each lock file that comes and goes.
		if e.IsDir() && old != nil {
			e.Stamp.Ctime = old.Stamp.Ctime
		}
		if old == nil || *old != e {
			return false
		}
	}
	return true
}

func (c *scan) project() error {
	top, err := openTop(c.taken.Root, ".", toList)
	if err != nil {
		return err
	}
	defer top.close()
	c.add(ownEntry(top))
	c.outsideGitDir(top)
	names, err := top.names(math.MaxInt64)
	if err != nil {
		return err
	}
	c.walk(top, names, worktree{length: sha1.Size, plain: true}, 0)
	for _, rules := range c.rules {
		if rules.git != nil {
			rules.git.Stop()
		}
	}
	return context.Cause(c.ctx)
}

// ownEntry returns the entry of an open directory.
func ownEntry(d *dir) Entry {
	e, _ := d.stat(".") // It cannot fail for a directory that could be opened.
	if e.Path = d.path; d.widened {
		e.Mode = unix.S_IFDIR | d.mode
	}
	return e
}

func (c *scan) add(entries ...Entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.batches = append(c.batches, entries)
}

// before returns the entry at a path in the first of the earlier snapshots that has one.
func (c *scan) before(name string) *Entry {
	for _, snapshot := range c.earlier {
		if e := snapshot.at(name); e != nil {
			return e
		}
	}
	return nil
}

// walk records what a directory of the working tree holds.
func (c *scan) walk(d *dir, names []string, tree worktree, depth int) {
	if slices.Contains(names, ".git") {
		tree = c.enterRepository(d, tree)
	}
	entries := make([]Entry, 0, len(names))
	for _, name := range names {
		e, err := d.stat(name)
		switch {
		case isGone(err):
			continue
		case err != nil:
			// Such as the mount point of a filesystem whose server has gone.
			c.add(Entry{Path: e.Path, Mode: unix.S_IFDIR, Omitted: Unreadable})
			continue
		case name == ".git" && e.IsDir():
			continue
		case name == ".gitignore" && !e.is(unix.S_IFREG):
			// Git would wait for ever on a FIFO.
			tree.rules = nil
		case name == ".gitignore" && tree.plain && tree.rules == nil:
			tree.rules = c.newRules(d.path, nil)
		}
		c.addACL(d, name, &e)
		entries = append(entries, e)
	}
	c.markIgnored(entries, tree)
	var subdirectories sync.WaitGroup
	defer subdirectories.Wait()
	files := entries[:0]
	for _, e := range entries {
		if c.ctx.Err() != nil {
			return
		}
		if !e.IsDir() {
			if c.leaf(d, &e, tree) {
				files = append(files, e)
			}
			continue
		}
		select {
		case c.workers <- struct{}{}:
			subdirectory := e
			subdirectories.Go(func() {
				c.directory(d, subdirectory, tree, depth+1)
				<-c.workers
			})
		default:
			c.directory(d, e, tree, depth+1)
		}
	}
	c.add(files...)
}

// addACL reads an entry's ACL, unless the file is unchanged or its mode lets in nobody but its owner.
func (c *scan) addACL(d *dir, name string, e *Entry) {
	if old := c.latest().at(e.Path); old != nil && old.Stamp == e.Stamp && !old.Fresh && !e.IsDir() {
		e.ACL = old.ACL
	} else if !e.is(unix.S_IFLNK) && e.Mode&0o077 != 0 {
		e.ACL, _ = fileacl.Of(handlePath(d.fd) + "/" + name) // Reading the file says whether it has gone.
	}
}

// check ends the scan, unless the error only says that a file has gone meanwhile.
func (c *scan) check(err error) {
	if err != nil && !isGone(err) {
		c.fail(err)
	}
}

func (c *scan) newRules(top string, exclude *Entry) *ignoreRules {
	rules := &ignoreRules{store: c.Store, top: top, onHost: realPath(c.taken.Root, top), exclude: exclude}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rules = append(c.rules, rules)
	return rules
}

// markIgnored sets Ignored in the entries of one directory.
func (c *scan) markIgnored(entries []Entry, tree worktree) {
	var unknown []string
	for i := range entries {
		e := &entries[i]
		if _, tracked := tree.tracked[e.Path]; tracked {
			continue
		}
		if old := c.before(e.Path); old != nil && old.IsDir() == e.IsDir() {
			e.Ignored = old.Ignored
		} else if old := c.latest().at(e.Path); old != nil && !old.Ignored && old.copied() && old.Stamp == e.Stamp {
			// Asking about each untracked file would be slow, and this one is saved either way.
			continue
		} else if e.IsDir() && tree.plain && slices.Contains([]string{"node_modules", ".venv", "__pycache__"}, path.Base(e.Path)) {
			e.Ignored = true
		} else if tree.rules != nil {
			unknown = append(unknown, e.Path)
		}
	}
	if len(unknown) > 0 {
		ignored := tree.rules.ignored(c.ctx, unknown)
		for i := range entries {
			entries[i].Ignored = entries[i].Ignored || ignored[entries[i].Path]
		}
	}
}

// directory records a directory of the working tree, and what it holds unless it is omitted.
func (c *scan) directory(parent *dir, e Entry, tree worktree, depth int) {
	name, old := path.Base(e.Path), c.before(e.Path)
	_, tracked := tree.tracked[e.Path]
	switch moved := c.moved[e.Stamp.Inode]; {
	case old.IsDir():
		e.Omitted = old.Omitted
	case moved != nil && moved.Stamp.Birth == parent.birth(name):
		e.Omitted = moved.Omitted
	case e.Ignored:
		e.Omitted = IgnoredByGit
	case depth > maxDepth:
		e.Omitted = OverBudget
	}
	if !e.omitted() {
		most := int64(math.MaxInt64)
		if !tracked && !old.IsDir() {
			most = c.Limits.Untracked - c.untracked.Load()
		}
		c.enter(parent, &e, most, func(d *dir, names []string) {
			if !tracked {
				c.untracked.Add(int64(len(names)))
			}
			c.walk(d, names, tree, depth)
		})
	}
	if e.omitted() {
		e.Stamp.Birth = parent.birth(name)
		if !parent.isEmpty(name) {
			e.Stamp.Size = 1
		}
		c.add(e)
	}
}

// enter records the directory e and calls visit with its names. If it cannot be read, or has more
// than most names, enter only marks e as omitted.
func (c *scan) enter(parent *dir, e *Entry, most int64, visit func(*dir, []string)) {
	d, err := parent.open(path.Base(e.Path), toList)
	var names []string
	if err == nil {
		defer d.close()
		names, err = d.names(most)
	}
	switch {
	case errors.Is(err, unix.EACCES):
		e.Omitted = Unreadable
	case err != nil:
		c.check(err)
	case int64(len(names)) > most:
		e.Omitted = OverBudget
	default:
		c.add(*e)
		visit(d, names)
	}
}

// leaf completes the entry of anything but a directory, and reports whether it is to be recorded.
// Sockets and devices are not.
func (c *scan) leaf(d *dir, e *Entry, tree worktree) bool {
	var err error
	switch e.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		for range 3 {
			if err = c.file(d, e, tree); !errors.Is(err, errResized) {
				break
			}
		}
		if errors.Is(err, errResized) || errors.Is(err, unix.EACCES) || errors.Is(err, unix.EPERM) {
			e.Sum, e.Omitted, err = "", Unreadable, nil
		}
	case unix.S_IFLNK:
		e.Sum, err = d.readlink(path.Base(e.Path))
	case unix.S_IFIFO:
	default:
		return false
	}
	c.check(err)
	return err == nil
}

// file finds a regular file's sum, and copies the file unless git or the store has its content.
func (c *scan) file(d *dir, e *Entry, tree worktree) error {
	object := tree.tracked[e.Path]
	old := c.latest().at(e.Path)
	unchanged := old != nil && old.Stamp == e.Stamp && !old.Fresh
	switch {
	case unchanged && len(old.Sum) == tree.length:
		e.Sum = old.Sum
	case object == "" || tree.repository == "":
	case e.Stamp.Size > c.Limits.File && (unchanged && old.Unlike == object || c.blobSize(c.ctx, tree.objects, object) != e.Stamp.Size):
		// There is no need to read a huge file, such as one of Git LFS, to see that git does not have it.
		e.Unlike = object
	default:
		err := c.read(d, e, func(r io.Reader) (string, error) { return sumOf(io.Discard, r, e.Stamp.Size, tree.length) })
		if err != nil {
			return err
		}
	}
	if tree.repository != "" && isHexOf(object, e.Sum) {
		e.Repository = tree.repository
		return nil
	}
	if e.Omitted = c.admit(e, unchanged && old.Omitted == OverBudget); e.omitted() || e.Sum != "" && (!e.copied() || c.hasContent(e)) {
		return nil
	}
	return c.read(d, e, func(r io.Reader) (string, error) { return c.addContent(r, e.Stamp.Size, tree.length) })
}

// read opens a file, brings e up to date, and sets its Sum to what consume returns.
func (c *scan) read(d *dir, e *Entry, consume func(io.Reader) (string, error)) error {
	opened := time.Now()
	file, current, err := d.openFile(path.Base(e.Path))
	if err != nil {
		return err
	}
	defer file.Close()
	current.Ignored, current.ACL, current.Fresh = e.Ignored, e.ACL, isFresh(current.Stamp, opened)
	*e = current
	e.Sum, err = consume(file)
	return err
}

// admit counts a copy of a file against the limits, or says which of them it exceeds. refused says that
// the file did not fit in the latest snapshot.
func (c *scan) admit(e *Entry, refused bool) Omission {
	size, old, used, limit := e.Stamp.Size, c.before(e.Path), &c.copies, c.Limits.Copies
	if e.Ignored {
		used, limit = &c.ignoredCopies, c.Limits.IgnoredCopies()
	}
	// Large files leave room for small ones, which are more likely to be somebody's work.
	if size > c.Limits.Small {
		limit -= limit / 4
	}
	take := func() bool {
		// A file that was saved before is saved again, however much else has been made since.
		if used.Add(size) <= limit || old != nil && !old.omitted() && size <= 2*old.Stamp.Size+c.Limits.Small {
			return true
		}
		used.Add(-size)
		return false
	}
	switch {
	case size > c.Limits.File:
		return TooLarge
	// The order of a scan varies. Each would otherwise copy another choice of the files that do not all fit.
	case refused && c.latestCopies()[e.Ignored]+size > limit, !take():
		return OverBudget
	}
	return Saved
}
