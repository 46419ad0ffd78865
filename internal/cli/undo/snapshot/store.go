package snapshot

import (
	"bytes"
	"cmp"
	"crypto/sha1" //nolint:gosec // Git names its objects with it.
	"crypto/sha256"
	"encoding/gob"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
)

// The store's directories.
const (
	snapshotsDir = "snapshots"
	contentsDir  = "contents"
	objectsDir   = "objects"
	scratchDir   = "scratch"
	// latestLink names the newest snapshot, whose stamps save the next one from reading each file.
	latestLink = "latest"
)

// Limits bound what one snapshot holds. Whatever exceeds one is recorded as omitted.
type Limits struct {
	// File bounds the size of a file that must be copied. Those over Small may take three quarters of Copies.
	File, Small int64
	// Copies bounds the sum of the sizes of such files. Ignored ones have IgnoredCopies besides.
	Copies int64
	// Untracked bounds the names in directories that hold no tracked file.
	Untracked int64
	// Objects bounds the bytes of git's objects that are copied because they cannot be linked.
	Objects int64
}

// IgnoredCopies bounds the sum of the sizes of the ignored files that are copied.
func (l Limits) IgnoredCopies() int64 { return l.Copies / 4 }

// DefaultLimits returns the limits that supctl uses.
func DefaultLimits() Limits {
	return Limits{File: 100 << 20, Small: 1 << 20, Copies: 1 << 30, Untracked: 100_000, Objects: 1 << 30}
}

// Store is a directory that holds one project's snapshots. The caller makes sure that only one
// process uses it at a time.
type Store struct {
	Dir    string
	Limits Limits
	// Git is the path of git, or "" if there is none, and Env is the environment to run it in.
	Git string
	Env []string
}

func (s *Store) path(names ...string) string {
	return filepath.Join(append([]string{s.Dir}, names...)...)
}

// prepare makes the store's directories. The returned function empties the scratch directory.
func (s *Store) prepare() (clean func(), err error) {
	clean = func() { _ = os.RemoveAll(s.path(scratchDir)) } // The next use tries again.
	clean()
	for _, name := range []string{snapshotsDir, contentsDir, objectsDir, scratchDir} {
		if err := os.MkdirAll(s.path(name), 0o700); err != nil {
			return nil, err
		}
	}
	return clean, nil
}

// Load reads a stored snapshot.
func (s *Store) Load(id string) (*Snapshot, error) {
	name := s.path(snapshotsDir, filepath.Base(id))
	data, err := os.ReadFile(name)
	if err != nil {
		return nil, err
	}
	loaded := &Snapshot{id: id}
	if snapshotID(data) != id || gob.NewDecoder(bytes.NewReader(data)).Decode(loaded) != nil {
		return nil, fmt.Errorf("%s is damaged", name)
	}
	loaded.index()
	return loaded, nil
}

func snapshotID(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:16])
}

// latest returns the newest snapshot, or nil if there is none that can be read.
func (s *Store) latest() *Snapshot {
	id, _ := os.Readlink(s.path(latestLink))
	loaded, _ := s.Load(id)
	return loaded
}

// save stores a snapshot as the newest.
func (s *Store) save(taken *Snapshot) error {
	var data bytes.Buffer
	if err := gob.NewEncoder(&data).Encode(taken); err != nil {
		return err
	}
	taken.id = snapshotID(data.Bytes())
	draft, link := s.path(scratchDir, taken.id), s.path(scratchDir, latestLink)
	if err := os.WriteFile(draft, data.Bytes(), 0o600); err != nil {
		return err
	}
	if err := errors.Join(os.Rename(draft, s.path(snapshotsDir, taken.id)), os.Symlink(taken.id, link)); err != nil {
		return err
	}
	return os.Rename(link, s.path(latestLink))
}

// contentPath returns where the store keeps the content with a sum.
func (s *Store) contentPath(sum string) string {
	return s.Dir + "/" + contentsDir + "/" + hex.EncodeToString([]byte(sum))
}

// objectsPath returns the directory with the store's links to a git directory's object files.
// Each git directory has its own, so that a forged object in one cannot stand for another's.
func (s *Store) objectsPath(gitDir string) string {
	return s.path(objectsDir, snapshotID([]byte(gitDir)))
}

// objectPath returns the store's link for the object file at name, which is GITDIR/objects/DIR/FILE.
func (s *Store) objectPath(name string) string {
	objects := filepath.Dir(filepath.Dir(name))
	return s.objectsPath(filepath.Dir(objects)) + name[len(objects):]
}

// hasContent reports whether the store has a copy of e. A copy that a power failure cut short does not count.
func (s *Store) hasContent(e *Entry) bool {
	var st syscall.Stat_t
	return syscall.Stat(s.contentPath(e.Sum), &st) == nil && st.Size == e.Stamp.Size
}

// errResized is the error for content that ends before its stated size.
var errResized = errors.New("it changed while it was read")

const bufferSize = 64 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// sumOf hashes size bytes of r as git hashes a blob, with the hash that has this length, and writes them to w.
func sumOf(w io.Writer, r io.Reader, size int64, length int) (string, error) {
	h := sha1.New() //nolint:gosec // Git names its objects with it.
	if length == sha256.Size {
		h = sha256.New()
	}
	_, _ = fmt.Fprintf(h, "blob %d\x00", size)
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	if n, err := io.CopyBuffer(io.MultiWriter(h, w), io.LimitReader(r, size), buffer[:]); err != nil || n < size {
		return "", cmp.Or(err, errResized)
	}
	return string(h.Sum(nil)), nil
}

// addContent copies size bytes of r into the store, and returns their sum.
func (s *Store) addContent(r io.Reader, size int64, length int) (string, error) {
	draft, err := os.CreateTemp(s.path(scratchDir), "")
	if err != nil {
		return "", err
	}
	sum, err := sumOf(draft, r, size, length)
	if err := errors.Join(err, draft.Close()); err != nil {
		return "", err
	}
	return sum, os.Rename(draft.Name(), s.contentPath(sum))
}

// readContent returns the content of a file that was copied, or "" if there is none.
func (s *Store) readContent(e *Entry) (string, error) {
	if !e.copied() {
		return "", nil
	}
	data, err := os.ReadFile(s.contentPath(e.Sum))
	return string(data), err
}

// Sweep removes all that neither the newest snapshot nor the first groups of snapshots need. It
// keeps as many groups as fit in budget bytes, but at least the first least, and returns their number.
func (s *Store) Sweep(groups [][]string, least int, budget int64) (kept int, err error) {
	needed, seen := map[string]bool{}, map[string]bool{}
	// filesOf returns the files that some snapshots need beyond those counted so far, and their size.
	filesOf := func(ids ...string) (files []string, size int64) {
		add := func(name string) {
			var st syscall.Stat_t
			if !seen[name] {
				seen[name], files = true, append(files, name)
				// A file that the project has too takes no space.
				if syscall.Stat(name, &st) == nil && st.Nlink == 1 {
					size += st.Size
				}
			}
		}
		for _, id := range ids {
			if seen[s.path(snapshotsDir, id)] {
				continue
			}
			loaded, loadErr := s.Load(id)
			if _, failed := errors.AsType[*fs.PathError](loadErr); failed && !errors.Is(loadErr, fs.ErrNotExist) {
				err = loadErr
			}
			if loadErr != nil {
				continue
			}
			add(s.path(snapshotsDir, id))
			for i := range loaded.Entries {
				if e := &loaded.Entries[i]; e.copied() {
					add(s.contentPath(e.Sum))
				} else if e.Object {
					add(s.objectPath(e.Path))
				}
			}
		}
		return files, size
	}
	if id, linkErr := os.Readlink(s.path(latestLink)); linkErr == nil {
		groups, kept = append([][]string{{id}}, groups...), -1
	}
	for _, group := range groups {
		files, size := filesOf(group...)
		if budget -= size; budget < 0 && kept >= least {
			break
		}
		for _, name := range files {
			needed[name] = true
		}
		kept++
	}
	for _, dir := range []string{snapshotsDir, contentsDir, objectsDir} {
		if err == nil {
			err = removeAllBut(s.path(dir), needed)
		}
	}
	return kept, err
}

// removeAllBut removes the files beneath dir that are not needed, and the directories that this empties.
func removeAllBut(dir string, needed map[string]bool) error {
	files, err := os.ReadDir(dir)
	for _, file := range files {
		switch name := dir + "/" + file.Name(); {
		case file.IsDir():
			err = errors.Join(err, removeAllBut(name, needed))
			_ = syscall.Rmdir(name) // It fails unless the directory is empty.
		case !needed[name]:
			err = errors.Join(err, os.Remove(name))
		}
	}
	return err
}

// HasOthers reports whether the store has a snapshot that is neither the newest nor in groups.
func (s *Store) HasOthers(groups [][]string) bool {
	known, _ := os.Readlink(s.path(latestLink))
	for _, group := range groups {
		known += " " + strings.Join(group, " ")
	}
	files, _ := os.ReadDir(s.path(snapshotsDir))
	for _, file := range files {
		if !strings.Contains(known, file.Name()) {
			return true
		}
	}
	return false
}
