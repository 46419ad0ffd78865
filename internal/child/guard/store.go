package guard

import (
	"errors"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
)

// attachStore has the supervisor make a tree's change set. Most sandboxes never need one.
func (g *Guard) attachStore(t *tree) error {
	if t.store != "" {
		return nil
	}
	dir := guardmsg.OwnDir + "/held-" + strconv.Itoa(t.number)
	if err := unix.Mkdir(dir, 0o700); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	_, err := g.supervisor.ask(func(r *guardmsg.Request) ([]*os.File, error) {
		// The last supervisor may have done it, and died.
		if exists(dir + "/" + held.Upper) {
			return nil, errDone
		}
		r.Op, r.Tree = guardmsg.Store, t.number
		target, err := openHandle(unix.AT_FDCWD, dir)
		return []*os.File{target}, err
	})
	if err == nil {
		t.store = dir
	}
	return err
}

// stored returns the entry's path in a directory of the change set.
func (e *entry) stored(layer string) string {
	return e.tree.store + "/" + layer + "/" + e.tree.relative(e.path)
}

// openParent makes and opens the directory that is to hold the entry in a layer. The
// workload's links lie there too, so it follows none.
func (g *Guard) openParent(e *entry, layer string) (int, error) {
	dir, err := openPath(unix.AT_FDCWD, e.tree.store+"/"+layer, unix.O_DIRECTORY)
	for name := range strings.SplitSeq(path.Dir(e.tree.relative(e.path)), "/") {
		if err != nil {
			break
		}
		above := dir
		if err = unix.Mkdirat(above, name, 0o755); err == nil {
			err = unix.Fchmodat(above, name, 0o755, 0)
		}
		if err == nil || errors.Is(err, unix.EEXIST) {
			dir, err = openPath(above, name, unix.O_DIRECTORY)
		}
		_ = unix.Close(above)
	}
	return dir, err
}

// storeAt puts a file in the change set, and returns the entry of its place.
func (g *Guard) storeAt(p *place, create maker) (*entry, error) {
	e, err := g.entryFor(p)
	if err == nil {
		err = g.attachStore(p.tree)
	}
	if err == nil && !e.isStored() {
		err = g.storeOrigin(e)
	}
	if err == nil {
		err = g.storeIn(e, held.Upper, create)
	}
	if err != nil {
		return nil, err
	}
	e.dropContent()
	g.enter(p, e)
	return e, nil
}

func (g *Guard) storeOrigin(e *entry) error {
	text := string(e.origin)
	if e.hasSecrets {
		text = held.HasSecrets + text
	}
	return g.storeIn(e, held.Origins, func(dir int, name string) error { return unix.Symlinkat(text, dir, name) })
}

func (g *Guard) storeIn(e *entry, layer string, create maker) error {
	scratch, err := openPath(unix.AT_FDCWD, e.tree.store, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(scratch)
	dir, err := g.openParent(e, layer)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return install(scratch, dir, path.Base(e.path), create)
}

// unstore removes an entry from the change set, with the directories that it leaves empty.
func (e *entry) unstore() {
	for _, layer := range []string{held.Upper, held.Origins} {
		_ = inDirectory(e.stored(layer), func(dir int, name string) error { return unix.Unlinkat(dir, name, 0) })
		for dir := parent(e.stored(layer)); dir != e.tree.store+"/"+layer; dir = parent(dir) {
			if inDirectory(dir, func(dir int, name string) error { return unix.Unlinkat(dir, name, unix.AT_REMOVEDIR) }) != nil {
				break
			}
		}
	}
}

// markDeleted notes in the change set whether a directory has been deleted with its files.
func (e *entry) markDeleted(isDeleted bool) {
	if e.hostType != unix.S_IFDIR || e.tree.store == "" {
		return
	}
	mode := uint32(0o755)
	if isDeleted {
		mode |= held.DeletedDir
	}
	if dir, err := openPath(unix.AT_FDCWD, e.stored(held.Upper), unix.O_DIRECTORY); err == nil {
		_ = unix.Chmod(ownLink(dir), mode) // At worst an empty directory stays.
		_ = unix.Close(dir)
	}
}

// restore moves an entry within the change set, from where it was before.
func (g *Guard) restore(e, before *entry) error {
	for _, layer := range []string{held.Origins, held.Upper} {
		dir, err := g.openParent(e, layer)
		if err != nil {
			return err
		}
		err = inDirectory(before.stored(layer), func(from int, name string) error { return unix.Renameat(from, name, dir, name) })
		if _ = unix.Close(dir); err != nil {
			return err
		}
	}
	if e.kind == kindHeld {
		e.source = e.stored(held.Upper)
	}
	before.unstore()
	return nil
}
