package guard

import (
	"errors"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/changeset"
	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/model/held"
)

// maxOverrides bounds a sandbox's overrides, each of which is a mount.
const maxOverrides = 4096

// kind says what an override shows.
type kind int

const (
	// kindHeld is the workload's own file, in the change set.
	kindHeld kind = iota
	// kindDeleted is a file or directory that the workload has deleted and the host still has.
	kindDeleted
	// kindRedacted is a copy of the host's file without its secrets.
	kindRedacted
)

// override is a path at which the workload sees something other than what the host has.
type override struct {
	tree *trees.Tree
	path string
	// changes is the change set of the tree.
	changes *changeset.Set
	// dir is a descriptor of the parent directory, by which the override follows the host's renames.
	dir  int
	kind kind
	// source is the file that is shown, and fileType its type. Both are empty for kindDeleted.
	source   string
	fileType uint32
	// origin and hostType describe the host's file that the override replaces.
	origin   held.Origin
	hostType uint32
	// hasSecrets says that the host's file has secrets that the workload is not shown.
	hasSecrets bool
	// tracking relates a stored file to git's index. staysStored says that dropping the override leaves that file.
	tracking    held.Tracking
	staysStored bool
	// isDirty says that the held file may have been written since it was last compared with the
	// host's.
	isDirty bool
	// compared is the host's file at that comparison, and isSame says that the two were equal.
	compared held.Origin
	isSame   bool
	// beingWritten is the original of the held copy, while that is still open for writing. See
	// followWriters.
	beingWritten *fileops.Handle
	// stub is the empty file that serves as the mount point, if the host has no file.
	stub *os.File
}

// overrideFor returns the override of p. If there is none it returns a new one, which the caller
// must pass to addOverride.
func (g *Guard) overrideFor(p *place) (*override, error) {
	if p.override != nil {
		return p.override, nil
	}
	if len(g.overrides) >= maxOverrides {
		return nil, unix.EDQUOT
	}
	return &override{
		tree: p.tree, path: p.path, changes: &g.changeSets[p.tree.Number], dir: -1,
		kind: kindRedacted, origin: held.OriginOf(&p.host), hostType: fileops.Type(&p.host),
	}, nil
}

// addOverride records e as the override of p.
func (g *Guard) addOverride(p *place, e *override) {
	p.override, g.overrides[e.path] = e, e
	e.dropDir()
	e.dir, _ = unix.FcntlInt(uintptr(p.dir), unix.F_DUPFD_CLOEXEC, 0) // If this fails, the override does not follow renames.
	g.startReconciling()
}

// isStored reports whether the change set has a file for the override.
func (e *override) isStored() bool { return e.kind != kindRedacted && e.hostType != unix.S_IFDIR }

// overridesIn returns the overrides at and beneath dir.
func (g *Guard) overridesIn(dir string) []*override {
	return slices.DeleteFunc(slices.Collect(maps.Values(g.overrides)), func(e *override) bool { return !fileops.Within(dir, e.path) })
}

// relative returns the override's path within its tree.
func (e *override) relative() string { return e.tree.Relative(e.path) }

// markDeleted records, if the host has a directory there, whether the workload has deleted it.
func (e *override) markDeleted(isDeleted bool) {
	if e.hostType == unix.S_IFDIR {
		e.changes.MarkDeleted(e.relative(), isDeleted)
	}
}

func (e *override) dropDir() {
	if e.dir >= 0 {
		_ = unix.Close(e.dir)
	}
	e.dir = -1
}

func (e *override) dropStub() {
	_ = e.stub.Close() // It may be nil.
	e.stub = nil
}

// removeStub removes the override's stub from the host, and with it the mount. It reports false if
// there is no stub, or the stub stays.
func (e *override) removeStub() (removed bool) {
	if e.stub == nil {
		return false
	}
	e.dropStub()
	_ = fileops.InParent(e.path, func(dir int, name string) error { removed = held.RemoveStub(dir, name); return nil })
	return removed
}

// showHostFile unmounts an override and drops it, so that the workload sees the host's file again.
func (g *Guard) showHostFile(e *override) error {
	if !e.removeStub() {
		if err := g.view.Unshow(e.path); err != nil {
			return err
		}
	}
	g.dropOverride(e)
	return nil
}

// dropOverride releases an override whose mount has gone. e may be nil.
func (g *Guard) dropOverride(e *override) {
	if e == nil {
		return
	}
	e.dropContent()
	e.dropStub()
	e.dropDir()
	if g.indexes.Forget(e.path); e.isStored() && !e.staysStored {
		e.changes.Remove(e.relative())
	}
	e.markDeleted(false)
	delete(g.overrides, e.path)
}

// dropContent releases the content that an override has outside the change set.
func (e *override) dropContent() {
	if e.beingWritten != nil {
		e.beingWritten.Close()
		e.beingWritten = nil
	}
	if e.kind == kindRedacted && e.source != "" {
		_ = unix.Unlink(e.source) // At worst it takes room until the sandbox ends.
	}
}

// moveOverrides updates the overrides in a directory that has been renamed. Their mounts have
// moved with it.
func (g *Guard) moveOverrides(from, to string) (err error) {
	for _, e := range g.overridesIn(from) {
		err = errors.Join(err, g.moveOverride(e, to+strings.TrimPrefix(e.path, from)))
	}
	for _, e := range g.overridesIn(to) {
		e.markDeleted(true)
	}
	return err
}

func (g *Guard) moveOverride(e *override, to string) error {
	from := e.relative()
	delete(g.overrides, e.path)
	e.path, g.overrides[to] = to, e
	g.fixListing(e)
	if !e.isStored() {
		return nil
	}
	if err := e.changes.Move(from, e.relative()); err != nil {
		return err
	}
	if e.kind == kindHeld {
		e.source = e.changes.Path(e.relative())
	}
	return g.track(e, held.Tracking{})
}

// reload reads the host's file at p again, and covers any secrets in it.
func (g *Guard) reload(p *place) (err error) {
	if p.host, err = fileops.Stat(p.dir, p.name); err == nil {
		err = g.coverSecrets(p)
	}
	p.override = g.overrides[p.path]
	return err
}

// needsListingFix reports whether the host's directory lists the override with the wrong type, or
// lists it although it is deleted.
func (e *override) needsListingFix() bool { return e.fileType != e.hostType }

// fixListing starts to edit the listings of e's directory, if e needs that.
func (g *Guard) fixListing(e *override) {
	if g.listings != nil && e.needsListingFix() {
		g.listings.Add(fileops.Parent(e.path))
	}
}

// seenType returns the type of the override at name, if there is one. A deletion's is 0.
func (g *Guard) seenType(name string) (fileType uint32, isOverridden bool) {
	if e := g.overrides[name]; e != nil {
		return e.fileType, true
	}
	return 0, false
}
