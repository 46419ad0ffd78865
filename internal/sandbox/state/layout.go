package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/process/atomicfile"
)

// entry describes some of the names that a supervisor makes in one directory.
type entry struct {
	name *regexp.Regexp
	kind fs.FileMode
	// within is what such a directory may hold. If it is nil, the directory's
	// content belongs to a workload or an image, and is not checked.
	within []entry
	// leftover marks the temporary file of a write that a crash interrupted.
	leftover bool
}

func named(pattern string, kind fs.FileMode, within ...entry) entry {
	return entry{regexp.MustCompile("^(?:" + pattern + ")$"), kind, within, false}
}

func leftover(pattern string) entry {
	e := named(pattern, 0)
	e.leftover = true
	return e
}

// lookup returns the entry that describes f. The temporary file of an atomic write counts as a
// leftover in any directory that may hold its target.
func lookup(within []entry, f fs.DirEntry) (entry, bool) {
	target, isTemp := atomicfile.Target(f.Name())
	for _, e := range within {
		if e.kind == f.Type() && e.name.MatchString(f.Name()) {
			return e, true
		}
		if isTemp && e.kind.IsRegular() && f.Type().IsRegular() && e.name.MatchString(target) {
			return entry{leftover: true}, true
		}
	}
	return entry{}, false
}

// layout returns every name that any release puts in a state directory. The stores delete unknown
// files in their own subdirectories, so add a new name here before using it.
func layout() []entry {
	const (
		file, dir, socket = 0, fs.ModeDir, fs.ModeSocket
		id, uid           = `[0-9a-f]{16}`, `[0-9]+`
	)
	work := named(`(record\.json|disk\.img)(\.new)?|abandoned`, file)
	image := []entry{named(`rootfs`, dir), named(`image\.json`, file), leftover(`image\.json\.new`)}
	inLayer := named(`files|plain|devices`, dir)
	layer := named(`[0-9a-f]{64}`, dir, inLayer)
	return []entry{
		named(`lock`, file),
		named(`lost\+found`, dir),
		// The API's socket, wherever an earlier supervisor was told to put it.
		named(`.*`, socket),
		named(`sandboxes`, dir, named(`(`+id+`\.json|cgroup)(\.new)?`, file), named(`.*`, socket), named(`aside`, dir)),
		named(`git`, dir, named(`lost\+found`, dir),
			named(`views|`+uid, dir, named(id, dir, work, named(`dirs|bases`, dir), named(`pointer-[0-9]+|owner\.json`, file)))),
		named(`changes`, dir, named(`lost\+found`, dir),
			named(id+`(-[0-9]+)?`, dir, work, named(`upper|work|lower|held`, dir), named(`base\.jsonl|shown`, file))),
		named(`images`, dir, named(`lost\+found`, dir), named(`v1`, dir,
			named(`tmp`, dir, named(`[0-9]+|[A-Z2-7]{26}`, dir, image...), named(`[0-9]+`, file)),
			named(uid, dir, named(`[0-9a-f]{64}`, dir, image...))),
			named(`v2`, dir,
				named(`tmp`, dir, named(`[0-9]+`, dir, layer, named(`record`, dir, image...)), named(`[A-Z2-7]{26}`, dir, append(image, inLayer)...), named(`[0-9]+`, file)),
				named(uid, dir, named(`[0-9a-f]{64}`, dir, image...), named(`layers`, dir, layer)))),
		named(`volumes`, dir, named(`lost\+found`, dir), named(`v1`, dir,
			named(uid, dir, named(`[A-Za-z0-9][A-Za-z0-9._-]*`, dir, named(`volume\.json|disk\.img`, file), named(`files(\.new)?`, dir))))),
		named(`kept`, dir, named(`lost\+found`, dir), named(`memory\.key`, file), named(`programs`, dir, named(`[0-9a-f]{64}`, file)), named(`v1`, dir,
			named(uid, dir, named(id+`|snapshot-[A-Z2-7]{26}`, dir, work, named(`layer-[0-9]+\.img|copying`, file), named(`memory(\.new)?`, dir))))),
		named(`schedules`, dir, named(`aside`, dir),
			named(uid, dir, named(`.*`, dir, named(`schedule\.json|run-[0-9]+\.json`, file), leftover(`pending`)))),
	}
}

// Check fails unless dir is root's alone, and holds only what a supervisor has made. It changes
// nothing. The operator's own files, such as the config, may be there if their paths start with a
// path in allowed, which also admits backup copies.
func Check(dir string, allowed []string) error {
	return check(dir, layout(), allowed, func(string) {})
}

// RemoveLeftovers removes the temporary files of interrupted writes from a directory
// that has passed [Check]. The caller holds the directory's lock.
func RemoveLeftovers(dir string, allowed []string) error {
	return check(dir, layout(), allowed, func(path string) {
		_ = os.Remove(path) // The file is never read, and the next start tries again.
	})
}

func check(dir string, within []entry, allowed []string, onLeftover func(path string)) error {
	info, err := os.Lstat(dir)
	if err != nil {
		return err
	}
	if uid := info.Sys().(*syscall.Stat_t).Uid; uid != 0 {
		return fmt.Errorf("%q belongs to uid %d, and must be root's; name a directory of root's, or one that does not exist yet", dir, uid)
	}
	// With an ACL, the group's bits are the most that any other user is given.
	if mode := info.Mode().Perm(); mode&0o022 != 0 {
		return fmt.Errorf("%q can be written by other users (mode %04o); run `chmod go-w` on it, or name a directory that does not exist yet", dir, mode)
	}
	found, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, f := range found {
		path := filepath.Join(dir, f.Name())
		switch e, known := lookup(within, f); {
		case e.leftover:
			onLeftover(path)
		case e.within != nil:
			// A supervisor that is still running may have just removed it.
			if err := check(path, e.within, nil, onLeftover); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		case !known && !slices.ContainsFunc(allowed, func(own string) bool { return strings.HasPrefix(path, own) || strings.HasPrefix(own, path+"/") }):
			return fmt.Errorf("%q was not made by Cordon, and nothing has been changed; move it away, or name a directory that is empty or does not exist yet", path)
		}
	}
	return nil
}
