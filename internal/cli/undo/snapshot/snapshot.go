// Package snapshot records the files and git directories of a project, and puts them back. It
// runs with the user's rights.
//
// A workload may have written anything in the project. So each path is opened one name at a
// time with no link followed, and git is never run in the project's repositories: their git
// directories are saved and restored as files. Git only reads copies, in a scratch repository
// whose config this package writes.
//
// A file that equals its blob in a repository's index is not copied. The store has hard links to
// that repository's object files instead, which outlast `git gc` and the repository itself.
package snapshot

import (
	"iter"
	"path"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/fileacl"
	"golang.org/x/sys/unix"
)

// Snapshot is the state of a project at one time. Its exported fields are the stored format.
type Snapshot struct {
	// Root is the project's real path.
	Root string
	// Outside is the real path of the project's git directory if that lies outside Root, as for a
	// linked worktree. It is the directory that holds the objects.
	Outside string
	// OwnGitDir is the git directory that Root's .git file names, if Outside is set.
	OwnGitDir string
	Entries   []Entry
	// GitDirs are the paths of the git directories among the entries.
	GitDirs []string
	// Elsewhere are the paths of the branches that worktrees outside Root have checked out.
	Elsewhere []string
	// Activity is the total size of those worktrees' reflogs of HEAD. It changes when somebody commits,
	// stashes or switches in one.
	Activity int64

	id     string
	byPath map[string]*Entry
}

// Entry is one file, link or directory.
type Entry struct {
	// Path is relative to Root, which is ".", or absolute if it lies in Outside.
	Path string
	// Mode is st_mode, with the file's type.
	Mode, UID, GID uint32
	Stamp          Stamp
	// ACL is read only in a working tree.
	ACL fileacl.ACL
	// Sum is the hash that git would give a file's bytes, in binary, or a link's target.
	Sum string
	// Repository is the git directory whose objects have the file's content, or "" if the store has a copy.
	Repository string
	// Unlike is the index's blob for a file that is too large to copy, once that is known to have another size.
	Unlike string
	// Omitted says why the content was not saved, if it was not.
	Omitted Omission
	// Ignored marks a file that git ignores.
	Ignored bool
	// Object marks one of git's object files. Its name identifies its content, so it has no Sum, and its
	// Stamp has only the inode.
	Object bool
	// Fresh marks a file that was changed just before it was read. A further change could have
	// left its Stamp the same.
	Fresh bool
}

// Stamp tells whether a file has changed, without reading it. The times are in nanoseconds.
type Stamp struct {
	Inode uint64
	// A directory's Size is 1 if it is omitted and not empty, and else 0.
	Size, Mtime, Ctime int64
	// Birth is set only for an omitted directory, by which it is known after a rename.
	Birth int64
}

// Omission is the reason why a file or a directory was not saved.
type Omission uint8

// The reasons. Their numbers are stored.
const (
	Saved Omission = iota
	IgnoredByGit
	TooLarge
	OverBudget
	Unreadable
)

// ID returns the name under which the snapshot is stored. Equal snapshots have the same one.
func (s *Snapshot) ID() string { return s.id }

// index makes at work, once Entries is complete.
func (s *Snapshot) index() {
	s.byPath = make(map[string]*Entry, len(s.Entries))
	for i := range s.Entries {
		s.byPath[s.Entries[i].Path] = &s.Entries[i]
	}
}

// at returns the entry at a path, or nil. A nil Snapshot has none.
func (s *Snapshot) at(name string) *Entry {
	if s == nil {
		return nil
	}
	return s.byPath[name]
}

// IsDir reports whether e is a directory. A nil Entry is none.
func (e *Entry) IsDir() bool { return e.is(unix.S_IFDIR) }

func (e *Entry) is(kind uint32) bool { return e != nil && e.Mode&unix.S_IFMT == kind }

func (e *Entry) omitted() bool { return e != nil && e.Omitted != Saved }

// copied reports whether the store has a copy of e's content.
func (e *Entry) copied() bool {
	return e.is(unix.S_IFREG) && !e.Object && !e.omitted() && e.Repository == "" && e.Stamp.Size > 0
}

// same reports whether two entries, either of which may be nil, have the same type, mode and
// content. Omitted directories always count as the same.
func same(a, b *Entry) bool {
	switch {
	case a == nil || b == nil:
		return a == b
	case a.IsDir() && b.IsDir():
		return a.omitted() == b.omitted() && (a.omitted() || a.Mode == b.Mode)
	case a.Mode != b.Mode:
		return false
	case a.Sum == "" || b.Sum == "":
		return !a.omitted() && !b.omitted() || a.Stamp.Inode == b.Stamp.Inode && a.Stamp.Size == b.Stamp.Size && a.Stamp.Mtime == b.Stamp.Mtime
	}
	return a.Sum == b.Sum
}

func entryOf(name string, st *unix.Stat_t) Entry {
	return Entry{Path: name, Mode: st.Mode, UID: st.Uid, GID: st.Gid,
		Stamp: Stamp{Inode: st.Ino, Size: st.Size, Mtime: st.Mtim.Nano(), Ctime: st.Ctim.Nano()}}
}

// isFresh reports whether a file could change again within the same tick of its filesystem's clock.
func isFresh(stamp Stamp, read time.Time) bool {
	tick := 20 * time.Millisecond
	if stamp.Ctime%int64(time.Second) == 0 {
		tick = 2 * time.Second
	}
	return stamp.Ctime > read.Add(-tick).UnixNano()
}

// join is path.Join for a clean directory and one name.
func join(dir, name string) string {
	if dir == "." {
		return name
	}
	return dir + "/" + name
}

// beneath returns the part of name that lies beneath dir.
func beneath(dir, name string) (rest string, ok bool) {
	if dir == "." {
		return name, name != "." && !path.IsAbs(name)
	}
	if len(name) <= len(dir) || name[len(dir)] != '/' || !strings.HasPrefix(name, dir) {
		return "", false
	}
	return name[len(dir)+1:], true
}

// within reports whether name is dir or lies beneath it.
func within(dir, name string) bool {
	_, ok := beneath(dir, name)
	return ok || dir == name
}

// parents yields the directories above a path, nearest first, without "." or "/".
func parents(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for end := strings.LastIndexByte(name, '/'); end > 0 && yield(name[:end]); {
			end = strings.LastIndexByte(name[:end], '/')
		}
	}
}
