package changes

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/held"
)

// Limits on a helper's memory and descriptors, whatever the workload has made.
const (
	maxChanges = 1_000_000
	// maxNameBytes is for the paths and link targets of all changes together.
	maxNameBytes = 256 << 20
	maxPath      = unix.PathMax - 1
)

// scanner compares the upper layer with the workspace.
type scanner struct {
	*helper
	found     []*difference
	nameBytes int
	// unseen are the paths of a query that the sandbox is not known to have touched.
	unseen map[string]bool
}

// place is one directory, open both in the upper layer and on the host.
type place struct {
	path        string
	upper, host *handle
	// hides is set if the sandbox sees nothing of the host's directory.
	hides   bool
	history history
}

// scan returns every difference, each directory before what is in it. Each of
// paths must be one that the sandbox has touched.
func (h *helper) scan(paths []string) ([]*difference, error) {
	s := &scanner{helper: h, unseen: map[string]bool{}}
	for _, path := range paths {
		s.unseen[path] = true
	}
	var top place
	var err error
	if top.upper, err = h.upper.openTop(); err != nil {
		return nil, fmt.Errorf("read the changes: %w", err)
	}
	defer top.upper.close()
	if top.host, err = h.host.openTop(); err != nil {
		return nil, fmt.Errorf("read the workspace: %w", err)
	}
	defer top.host.close()
	if h.base.other != nil && len(h.base.agreed) == 0 {
		names, err := top.host.names()
		h.base.beganEmpty = h.base.beganEmpty || err == nil && len(names) == 0
	}
	n, err := top.host.stat("")
	if err == nil && !h.isHeld() {
		top.history, err = h.base.historyOf(history{}, "", n, top.host, top.upper)
	}
	if err == nil {
		err = s.walk(top)
	}
	if err == nil && len(s.unseen) > 0 {
		err = errdefs.New(errdefs.PathNotFound, "", "the sandbox has changed nothing at %q; give paths as diff lists them, relative to the workspace",
			slices.Min(slices.Collect(maps.Keys(s.unseen))))
	}
	return s.found, err
}

func (s *scanner) walk(at place) error {
	names, err := at.upper.names()
	if err == nil && at.hides {
		var hidden []string
		if hidden, err = at.host.names(); s.host.isGone() {
			hidden = slices.Collect(maps.Keys(at.history.names))
		}
		names = append(names, hidden...)
	}
	if err != nil {
		return fmt.Errorf("list %q: %w", at.path, err)
	}
	// A file that was added, applied and deleted again may leave no whiteout.
	if !s.isHeld() {
		names = slices.AppendSeq(names, maps.Keys(s.base.agreed[at.path]))
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if len(s.found) >= maxChanges || s.nameBytes > maxNameBytes {
			return fmt.Errorf("there are more than %d changes, or %d MiB of their names, which is too many to review", maxChanges, maxNameBytes>>20)
		}
		if err := s.visit(at, name); err != nil {
			return err
		}
	}
	return nil
}

func (s *scanner) visit(at place, name string) error {
	d := &difference{path: join(at.path, name)}
	delete(s.unseen, d.path)
	var upperErr, hostErr error
	d.new, upperErr = at.upper.stat(name)
	d.old, hostErr = at.host.stat(name)
	agreed, hasAgreed := s.base.agreed[at.path][name]
	if s.host.isGone() {
		d.old.state = s.inferOriginal(at, name, d.new)
	}
	switch {
	case upperErr != nil || hostErr != nil:
		return s.skip(d, unreadable(errors.Join(upperErr, hostErr)))
	case d.new.isWhiteout:
		d.new = node{}
		s.unapplied = s.unapplied || s.base.beganEmpty && !d.old.exists()
	case !d.new.exists() && (!at.hides && (!hasAgreed || s.isHeld()) || name == s.tempName):
		return nil
	}
	unedited, hasUnedited := agreed, hasAgreed
	if !hasAgreed {
		unedited, hasUnedited = s.base.uneditedAt(d.path)
	}
	if err := s.readIfAlike(at, name, d, agreed, unedited); err != nil {
		return s.skip(d, unreadable(err))
	}
	switch {
	case d.new.isDir():
	case hasUnedited && d.new.state == unedited:
		// Applied already, or never changed. What the host has done since is no conflict.
		return nil
	case d.new.state == d.old.state:
		return s.agree(at, name, d)
	case s.matchesButForSecrets(d):
		return nil
	}
	switch {
	case len(d.path) > maxPath:
		return s.skip(d, "its path is too long")
	case s.masked[d.path] && d.old.exists():
		return s.skip(d, "the host's file has a secret that the sandbox did not see")
	case d.old.isMount:
		return s.skip(d, "it is a mount point on the host")
	case inGit(d.path) && !s.isHeld():
		d.skipped = "the workspace's .git is never written"
	case name == s.tempName:
		d.skipped = "its name is reserved"
	case d.new.exists() && !d.new.isDir() && !d.new.isFile() && !d.new.isLink():
		d.skipped = "it is no file, directory or symbolic link"
	}
	if d.new.isDir() || d.old.isDir() {
		return s.descend(at, name, d)
	}
	if !d.new.exists() && d.old.isFile() && at.host != nil && d.old.uid != uint32(os.Geteuid()) && unix.Faccessat(at.host.fd, name, unix.R_OK, 0) != nil {
		// Keep the file: if this deletion is half of a rename, the unreadable content cannot be written under the new name.
		d.skipped = "it is another user's, and cannot be read"
	}
	s.findConflict(at, name, d, history{})
	s.add(d)
	return nil
}

// agree records in the base that the host and the sandbox have the same state at d's path.
func (s *scanner) agree(at place, name string, d *difference) error {
	if s.host.isGone() {
		return nil
	}
	line := agreement(d.path, d.new.state)
	if s.findConflict(at, name, d, history{}); s.base.lacksOriginal(d) {
		line.Original = line.Agreed
	}
	return s.base.add(line)
}

// inferOriginal works out what the workspace had at name, for when the workspace no longer exists.
// n is the sandbox's file. An original of which only the existence is known is taken to have n's type.
func (s *scanner) inferOriginal(at place, name string, n node) state {
	path := join(at.path, name)
	switch original := s.base.originals[path]; {
	case original.exists():
		return original
	case !n.isWhiteout && !s.existed(at, name):
		return state{}
	case n.isDir():
		return n.state
	case s.base.listings[path] != nil:
		return state{Mode: unix.S_IFDIR}
	case n.isFile() || n.isLink():
		return state{Mode: n.Mode, Size: -1}
	}
	return state{Mode: unix.S_IFREG, Size: -1}
}

// readIfAlike computes the sums of d's files where their sizes cannot tell them apart from
// each other, or from the agreed or unedited state.
func (s *scanner) readIfAlike(at place, name string, d *difference, agreed, unedited state) (err error) {
	alike := func(a, b state) bool { return a.isFile() && b.isFile() && a.Size == b.Size }
	both := alike(d.new.state, d.old.state)
	if at.host != nil && (both || alike(d.old.state, agreed)) {
		// A file that cannot be read can still be replaced. It is taken to differ from every other.
		d.old.state, _ = s.host.read(at.host, name, d.old.state, io.Discard)
	}
	if both || alike(d.new.state, unedited) {
		d.new.state, err = s.upper.read(at.upper, name, d.new.state, io.Discard)
	}
	return err
}

// descend handles a path at which either side has a directory.
func (s *scanner) descend(at place, name string, d *difference) error {
	inner, err := s.enter(at, name, d)
	defer inner.upper.close()
	defer inner.host.close()
	if err != nil {
		return s.skip(d, unreadable(err))
	}
	if !s.isHeld() {
		if inner.history, err = s.base.historyOf(at.history, d.path, d.old, inner.host, inner.upper); err != nil {
			return err
		}
	}
	s.findConflict(at, name, d, inner.history)
	if s.isHeld() && d.old.isDir() && d.new.isDir() && d.new.Mode&held.DeletedDir != 0 {
		return s.deleteDirectory(d, inner)
	}

	// The overlay copies a directory whenever a file in it changes. That is not a
	// change to the directory, even if the host's has since become different.
	was, known := s.base.stateOf(d.path)
	untouched := d.new.isDir() && (known && was == d.new.state || s.isHeld())
	if d.old.isDir() && (untouched || d.old.state == d.new.state) {
		return s.walk(inner)
	}
	index := len(s.found)
	s.add(d)
	if err := s.walk(inner); err != nil {
		return err
	}
	contents := s.found[index+1:]
	switch {
	case untouched && len(contents) == 0:
		s.found = s.found[:index]
	case d.skipped != "":
		for _, c := range contents {
			c.skipped = d.skipped
		}
	case !d.new.isDir() && slices.ContainsFunc(contents, func(c *difference) bool { return c.skipped != "" }):
		d.skipped = "something in it cannot be deleted"
	}
	return nil
}

func (s *scanner) enter(at place, name string, d *difference) (inner place, err error) {
	inner = place{path: d.path, hides: at.hides || !d.new.isDir()}
	if d.new.isDir() {
		if inner.upper, err = s.upper.open(at.upper, name, unix.S_IFDIR); err == nil && !inner.hides {
			inner.hides, err = inner.upper.isOpaque()
		}
	}
	if err == nil && d.old.isDir() && at.host != nil {
		inner.host, err = s.host.open(at.host, name, unix.S_IFDIR)
	}
	return inner, err
}

func (s *scanner) add(d *difference) {
	s.found = append(s.found, d)
	s.nameBytes += len(d.path) + len(d.old.target) + len(d.new.target)
}

func (s *scanner) skip(d *difference, why string) error {
	d.skipped = why
	s.add(d)
	return nil
}

func unreadable(err error) string { return "it cannot be read: " + err.Error() }

// inGit reports whether path is the workspace's own .git, or lies in it.
func inGit(path string) bool {
	top, _, _ := strings.Cut(path, "/")
	return strings.EqualFold(top, ".git")
}

// opaqueAttr marks a directory of the upper layer that replaces the lower one.
const opaqueAttr = "user.overlay.opaque"
