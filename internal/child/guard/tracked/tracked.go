// Package tracked relates held files to the indexes of their git worktrees. The host's git cannot
// write a held file, so this is how the guard learns that git has replaced one. It runs in init,
// as the workload's user.
//
// The guard sees each rename by which the workload's git installs an index, and notes then which
// held files that index has. Any other change to their entries is the host's.
package tracked

import (
	"fmt"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitindex"
	"github.com/cordon/cordon/internal/model/held"
)

// lockName is the file that git writes a new index to, and then renames.
const lockName = "index.lock"

// maxIndexBytes bounds the memory that an index takes. A larger one is not read.
const maxIndexBytes = 64 << 20

// locate returns the git directory of the worktree that holds a file, and the file's path in
// that worktree. Both are empty if there is none.
func locate(t *trees.Tree, name string) (gitDir, relative string) {
	for top := name; top != t.Target; {
		top = fileops.Parent(top)
		if gitDir = top + "/.git"; !fileops.Exists(gitDir) {
			continue
		}
		if text, err := fileops.ReadText(unix.AT_FDCWD, gitDir); err == nil {
			gitDir = t.PointedTo(gitDir, text)
		}
		return gitDir, name[len(top)+1:]
	}
	return "", ""
}

// Written returns the tracking of a file that the workload is creating or deleting. Git has the
// index locked while it checks files out.
func Written(t *trees.Tree, name string) held.Tracking {
	gitDir, _ := locate(t, name)
	return held.Tracking{CheckedOut: gitDir != "" && fileops.Exists(gitDir+"/"+lockName)}
}

// LockAt describes the file at a path argument of the caller's, if it is named as an index's lock.
// Otherwise it returns nil.
func LockAt(caller *trapped.Caller, dir int, address uint64) *unix.Statx_t {
	name, err := caller.Text(address)
	if err != nil || path.Base(name) != lockName {
		return nil
	}
	if !path.IsAbs(name) {
		base, _ := caller.PathOf(dir) // Without it no lock is found.
		name = base + "/" + name
	}
	if lock, err := fileops.Stat(unix.AT_FDCWD, name); err == nil {
		return &lock
	}
	return nil
}

// Indexes reads indexes, each once until Release. The zero value is ready, and is not safe for
// concurrent use.
type Indexes struct {
	// parsed has the indexes by path, and nil for one that cannot be read.
	parsed map[string]*gitindex.Index
	// checked has, for a held file, the version of the index that was last found to have its entry.
	checked map[string]check
}

type check struct {
	index held.Origin
	entry string
}

// Release frees the indexes that have been read.
func (x *Indexes) Release() { clear(x.parsed) }

// Forget is called for a file that is no longer held.
func (x *Indexes) Forget(name string) { delete(x.checked, name) }

// IsReplaced reports whether the host has replaced a held file that git has the content of: by
// writing its own file, or by changing the index. ownLock is the lock that the workload's git is
// about to rename, if any.
func (x *Indexes) IsReplaced(t *trees.Tree, name string, was held.Tracking, ownLock *unix.Statx_t) bool {
	if was.Entry == "" {
		return false
	}
	if host, err := fileops.Stat(unix.AT_FDCWD, name); err == nil && held.OriginOf(&host) != was.Host {
		return true
	}
	gitDir, relative := locate(t, name)
	// Behind any other lock, the index may be older than was.
	if gitDir == "" || fileops.Exists(gitDir+"/"+lockName) && !isLockOf(gitDir, ownLock) {
		return false
	}
	stat, _ := fileops.Stat(unix.AT_FDCWD, gitDir+"/index") // Reading it fails too.
	now := check{held.OriginOf(&stat), was.Entry}
	if x.checked[name] == now {
		return false
	}
	if index := x.read(gitDir, "index"); index != nil && entryOf(index.At(relative)) != was.Entry {
		return true
	}
	if x.checked == nil {
		x.checked = map[string]check{}
	}
	x.checked[name] = now
	return false
}

// Next returns a held file's tracking once the workload's git has renamed lock to be the index.
// source is where the file is stored, and is empty for a deletion.
func (x *Indexes) Next(t *trees.Tree, name, source string, was held.Tracking, lock *unix.Statx_t) held.Tracking {
	gitDir, relative := locate(t, name)
	if gitDir == "" || !isLockOf(gitDir, lock) {
		return was
	}
	next := held.Tracking{CheckedOut: was.CheckedOut}
	index := x.read(gitDir, lockName)
	if index == nil {
		return next
	}
	stages := index.At(relative)
	if entryOf(stages) == was.Entry {
		return was
	}
	if host, err := fileops.Stat(unix.AT_FDCWD, name); err == nil && describe(stages, source) {
		next.Entry, next.Host = entryOf(stages), held.OriginOf(&host)
	}
	return next
}

func isLockOf(gitDir string, lock *unix.Statx_t) bool {
	stat, err := fileops.Stat(unix.AT_FDCWD, gitDir+"/"+lockName)
	return err == nil && lock != nil && stat.Mode != 0 && stat.Ino == lock.Ino && stat.Dev_major == lock.Dev_major && stat.Dev_minor == lock.Dev_minor
}

// describe reports whether a path's entries were made from the file at source. Like git it goes
// by the size and the time, which also works where a filter changes the content.
func describe(stages gitindex.Stages, source string) bool {
	if source == "" || len(stages) != 1 {
		return source == "" && len(stages) == 0
	}
	stat, err := fileops.Stat(unix.AT_FDCWD, source)
	e := stages[0]
	return err == nil && e.Merged() && uint64(e.Size()) == stat.Size && e.Modified().Equal(time.Unix(stat.Mtime.Sec, int64(stat.Mtime.Nsec)))
}

func entryOf(stages gitindex.Stages) string {
	switch {
	case len(stages) == 0:
		return held.NoEntry
	case !stages[0].Merged():
		return "unmerged"
	}
	return fmt.Sprintf("%o %s", stages[0].Mode(), stages[0].ID())
}

// read returns an index of a git directory's, or nil if it is missing or damaged.
func (x *Indexes) read(gitDir, file string) *gitindex.Index {
	if index, known := x.parsed[gitDir+"/"+file]; known {
		return index
	}
	readFile := func(name string) (string, error) {
		h, err := fileops.OpenHandle(unix.AT_FDCWD, gitDir+"/"+name)
		if err != nil {
			return "", err
		}
		defer h.Close()
		return h.Content(maxIndexBytes)
	}
	var found *gitindex.Index
	if text, err := readFile(file); err == nil {
		if index, err := gitindex.Parse(text, usesSHA256(gitDir), readFile); err == nil {
			found = &index
		}
	}
	if x.parsed == nil {
		x.parsed = map[string]*gitindex.Index{}
	}
	x.parsed[gitDir+"/"+file] = found
	return found
}

// usesSHA256 reports whether a repository's objects are named by SHA-256. A config that cannot be read says no.
func usesSHA256(gitDir string) bool {
	if fileops.Exists(gitDir + "/commondir") {
		gitDir = path.Join(gitDir, "../..")
	}
	text, _ := fileops.ReadText(unix.AT_FDCWD, gitDir+"/config")
	settings, _ := gitconfig.Parse(text)
	return slices.Contains(settings, gitconfig.Setting{Key: "extensions.objectformat", Value: "sha256"})
}
