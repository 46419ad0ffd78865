package handback

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	packedRefs = "packed-refs"
	tablesList = "reftable/tables.list"
	// lockTimeout is how long a helper waits for a lock that the host's git holds.
	lockTimeout = 3 * time.Second
)

// temporary returns the name of every temporary file of a sandbox's helpers, which take turns.
// The name is also the target of their lock links, so tidy can tell those from git's own locks.
func (t *transfer) temporary() string { return "tmp_cordon-" + t.SandboxID }

// quarantine returns the directory that holds new objects until they have been checked.
func (t *transfer) quarantine() string { return t.objects + "/tmp_objdir-cordon-" + t.SandboxID }

// replace atomically replaces a file in dir with text.
func (t *transfer) replace(dir gitdir.Dir, name, text string) error {
	return dir.Replace(name, t.temporary(), func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		return err
	})
}

// tidy removes what a killed helper of this sandbox has left in the host's repository.
func (t *transfer) tidy() error {
	above, lfs := t.hostLFS()
	errs := []error{t.unlock(), t.host.Own.Remove(t.temporary()), t.host.Common.Remove(t.temporary()), above.Remove(path.Join(lfs, t.temporary()))}
	if _, err := os.Lstat(t.quarantine()); err == nil {
		errs = append(errs, os.RemoveAll(t.quarantine()))
	}
	for _, prefix := range []string{t.Prefix(), t.PinPrefix()} {
		errs = append(errs, filepath.WalkDir(path.Join(t.scratch, prefix), func(name string, entry fs.DirEntry, _ error) error {
			if entry != nil && entry.Type().IsRegular() && strings.HasSuffix(name, ".lock") {
				return os.Remove(name)
			}
			return nil // What cannot be read matters only if git needs it, and then git says so.
		}))
	}
	return errors.Join(errs...)
}

// unlock releases the locks on packed refs and on reftables that this sandbox's helpers hold. others are further git directories.
func (t *transfer) unlock(others ...gitdir.Dir) error {
	errs := []error{t.host.Common.Unlock(packedRefs, t.temporary())}
	for _, dir := range append(others, t.host.Common, t.host.Own) {
		tables, err := dir.List("reftable")
		errs = append(errs, err)
		for _, name := range tables {
			if name, isLock := strings.CutSuffix(name, ".lock"); isLock {
				errs = append(errs, dir.Unlock("reftable/"+name, t.temporary()))
			}
		}
	}
	return errors.Join(errs...)
}

// updateRefs sets refs in the host's repository. An empty id deletes one from a reftable.
func (t *transfer) updateRefs(refs []gitmsg.Ref) error {
	var updates strings.Builder
	for _, ref := range refs {
		if ref.ID == "" {
			fmt.Fprintf(&updates, "delete %s\x00\x00", ref.Name)
		} else {
			fmt.Fprintf(&updates, "update %s\x00%s\x00\x00", ref.Name, ref.ID)
		}
	}
	update := func() error {
		return t.run(t.git(t.hostObjects(), updates.String(), "update-ref", "--no-deref", "-z", "--stdin"))
	}
	var err error
	if t.host.Reftable() {
		err = t.updateTables(t.host.Common, update)
	} else {
		err = update()
	}
	if err == nil {
		for _, ref := range refs {
			t.known[ref.Name] = ref.ID
		}
	}
	return err
}

// copyTables copies the reftables of one of the host's git directories to the scratch repository, and returns their names.
func (t *transfer) copyTables(host gitdir.Dir) ([]string, error) {
	copies := t.scratch + "/reftable/"
	if err := errors.Join(os.RemoveAll(copies), os.Mkdir(copies, 0o755)); err != nil {
		return nil, err
	}
	list, err := host.Optional(tablesList, gitdir.MaxRefBytes)
	if err != nil {
		return nil, err
	}
	names := strings.Fields(list)
	for _, name := range names {
		table, err := host.Text("reftable/"+name, gitdir.MaxRefBytes)
		if err == nil {
			err = os.WriteFile(copies+name, []byte(table), 0o644)
		}
		if err != nil {
			return nil, err
		}
	}
	return names, os.WriteFile(path.Join(t.scratch, tablesList), []byte(list), 0o644)
}

// updateTables lets git update a copy of the reftables of one of the host's git directories, and installs
// the result. Git's own lock would stop every change of a ref on the host if git were killed.
func (t *transfer) updateTables(host gitdir.Dir, update func() error) (err error) {
	defer func() { err = errors.Join(err, t.unlock(host)) }()
	copies := t.scratch + "/reftable/"
	if err := host.Lock(tablesList, t.temporary(), lockTimeout); err != nil {
		return err
	}
	before, err := t.copyTables(host)
	for _, name := range before {
		if err == nil && host.Lock("reftable/"+name, t.temporary(), 0) != nil {
			// The host's git is compacting this table, so the helper's git must not.
			err = os.WriteFile(copies+name+".lock", nil, 0o644)
		}
	}
	if err != nil {
		return err
	}
	if err := update(); err != nil {
		return err
	}
	updated, err := os.ReadFile(path.Join(t.scratch, tablesList))
	after := strings.Fields(string(updated))
	// The list goes last, since git reads only the tables that the list names.
	for _, name := range append(after, path.Base(tablesList)) {
		if err == nil && !slices.Contains(before, name) {
			err = t.install(copies+name, host, "reftable/"+name)
		}
	}
	for _, name := range before {
		if err == nil && !slices.Contains(after, name) {
			err = host.Remove("reftable/" + name)
		}
	}
	return err
}

// install copies a file of the scratch repository to the host's.
func (t *transfer) install(from string, dir gitdir.Dir, name string) error {
	content, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return t.replace(dir, name, string(content))
}

// deleteRefs deletes the host's refs beneath a prefix.
func (t *transfer) deleteRefs(prefix string) error {
	var refs []gitmsg.Ref
	for name := range t.known {
		if strings.HasPrefix(name, prefix) {
			refs = append(refs, gitmsg.Ref{Name: name})
		}
	}
	loose := path.Join(t.scratch, prefix)
	switch _, err := os.Lstat(loose); {
	case len(refs) == 0 && gitmsg.IsAbsent(err):
		return nil
	case t.host.Reftable():
		return t.updateRefs(refs)
	}
	// The loose refs go before the lock is taken, so that a git pack-refs has either missed them or finished.
	if err := os.RemoveAll(loose); err != nil {
		return err
	}
	_ = os.Remove(path.Dir(loose)) // This fails while another sandbox has refs there.
	lockErr := t.host.Common.Lock(packedRefs, t.temporary(), lockTimeout)
	packed, err := t.host.Common.Optional(packedRefs, 2*gitdir.MaxRefBytes)
	if err == nil && strings.Contains(packed, " "+prefix) {
		if err = lockErr; err == nil {
			err = t.replace(t.host.Common, packedRefs, gitdir.WithoutRefs(packed, func(name string) bool { return strings.HasPrefix(name, prefix) }))
		}
	}
	return errors.Join(err, t.unlock())
}
