// Package earlier chooses the held files that a sandbox takes over from earlier sandboxes in its
// workspace. Git has recorded what those wrote, so without the files it would find changes
// that nobody has made. It runs in init, as the workload's user, before any command.
package earlier

import (
	"cmp"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/tracked"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/child/guard/view"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
)

// Set is another sandbox's change set, laid out as package held describes.
type Set struct {
	Dir *os.File
	// Live says that its sandbox is running. Such a set is only read, and only for files that git has the content of.
	Live bool
}

// Open asks the supervisor for the sets that it has offered, and leaves out any that cannot be opened.
func Open(v *view.View, offered []guardmsg.EarlierSet) (sets []Set) {
	for n, set := range offered {
		if dir, err := v.OpenEarlier(n); err == nil {
			sets = append(sets, Set{Dir: dir, Live: set.Live})
		}
	}
	return sets
}

// Close closes the sets.
func Close(sets []Set) {
	for _, set := range sets {
		_ = set.Dir.Close()
	}
}

// File is a held file, a held deletion or a deleted directory in a Set.
type File struct {
	held.Record
	// Path is its path in the sandbox.
	Path string
	// Content is nil for a deletion. It is open only while the file is being taken.
	Content *fileops.Handle

	set Set
	// name is its path in a layer of the set, and stat describes it there.
	name string
	stat unix.Statx_t
}

// IsDir reports whether the file is a deleted directory.
func (f *File) IsDir() bool { return fileops.Type(&f.stat) == unix.S_IFDIR }

// TakeOver calls take for the newest version of each file that the host has not changed since it
// was held. Once sync has made the copies durable, it removes the files from the ended sets,
// along with checkouts that the host has replaced. Every other file stays where it is.
func TakeOver(t *trees.Tree, sets []Set, take func(*File) error, sync func() error) {
	var files, dirs, done []*File
	for _, set := range sets {
		set.walk(".", func(f *File) {
			if f.Path = t.Target + "/" + f.name; f.IsDir() {
				dirs = append(dirs, f)
			} else {
				files = append(files, f)
			}
		})
	}
	slices.SortStableFunc(files, func(a, b *File) int {
		return cmp.Or(cmp.Compare(b.stat.Mtime.Sec, a.stat.Mtime.Sec), cmp.Compare(b.stat.Mtime.Nsec, a.stat.Mtime.Nsec))
	})
	var indexes tracked.Indexes
	taken := map[string]*File{}
	for _, f := range files {
		inGit := f.Tracking.Entry != ""
		switch newer := taken[f.name]; {
		case !inGit && (f.set.Live || !f.hostHasOrigin()):
		case newer != nil || indexes.IsReplaced(t, f.Path, f.Tracking, nil):
			if inGit && f.Tracking.CheckedOut || newer != nil && newer.equals(f) {
				done = append(done, f)
			}
		case f.with(take) == nil:
			taken[f.name], done = f, append(done, f)
		}
	}
	for _, dir := range dirs {
		_ = take(dir) // It fails if the workload is to see files there.
	}
	if sync() != nil {
		return
	}
	for _, f := range done {
		if !f.set.Live {
			f.set.remove(f.name)
		}
	}
}

func (f *File) hostHasOrigin() bool {
	host, err := fileops.Stat(unix.AT_FDCWD, f.Path)
	return err == nil && held.OriginOf(&host) == f.Origin
}

// with calls fn while f's content is open.
func (f *File) with(fn func(*File) error) (err error) {
	if fileops.Type(&f.stat) != unix.S_IFCHR {
		if f.Content, err = fileops.OpenHandle(int(f.set.Dir.Fd()), held.Upper+"/"+f.name); err != nil {
			return err
		}
		defer f.Content.Close()
	}
	return fn(f)
}

// equals reports whether two files are known to have the same mode and content.
func (f *File) equals(other *File) bool {
	var texts []string
	read := func(f *File) (err error) {
		text := ""
		if f.Content != nil {
			text, err = f.Content.Text()
		}
		texts = append(texts, text)
		return err
	}
	return f.stat.Mode == other.stat.Mode && f.with(read) == nil && other.with(read) == nil && texts[0] == texts[1]
}

// open opens a directory in one of the set's layers, and follows no link.
func (s Set) open(layer, dir string) (int, error) {
	return unix.Openat2(int(s.Dir.Fd()), path.Join(layer, dir), &unix.OpenHow{Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
}

// walk yields what the set has beneath dir, each directory after its contents. It passes over what it cannot read.
func (s Set) walk(dir string, yield func(*File)) {
	fd, err := s.open(held.Upper, dir)
	if err != nil {
		return
	}
	listed := os.NewFile(uintptr(fd), dir)
	defer listed.Close()
	names, _ := listed.Readdirnames(0)
	for _, name := range names {
		f := &File{set: s, name: path.Join(dir, name)}
		if f.stat, err = fileops.Stat(fd, name); err != nil {
			continue
		}
		if f.IsDir() {
			if s.walk(f.name, yield); f.stat.Mode&held.DeletedDir != 0 {
				yield(f)
			}
		} else if text, err := fileops.Readlink(int(s.Dir.Fd()), held.Origins+"/"+f.name); err == nil {
			f.Record = held.ParseRecord(text)
			yield(f)
		}
	}
}

// remove removes a file from the set, with the directories that this leaves empty.
func (s Set) remove(file string) {
	for _, layer := range []string{held.Upper, held.Origins} {
		for name, flags := file, 0; name != "."; name, flags = path.Dir(name), unix.AT_REMOVEDIR {
			dir, err := s.open(layer, path.Dir(name))
			if err != nil {
				break
			}
			err = unix.Unlinkat(dir, path.Base(name), flags)
			if _ = unix.Close(dir); err != nil {
				break
			}
		}
	}
}
