package cow

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// base is what is known of the files that the sandbox started from. There is no
// copy of them. A file whose ctime precedes the launch is as it was, and the base
// adds what ctimes cannot tell: which names have gone, which directories have
// been swapped, and which later changes were the sandbox's own.
//
// It is stored as lines of JSON, of which later ones replace earlier ones. Losing
// one can cause a needless conflict, but not hide one. While the sandbox runs, it
// could also hide an edit that returns a file to a state that was agreed earlier.
type base struct {
	file  *os.File
	since int64
	// precise is set if the filesystem is known to keep fractions of a second.
	precise bool
	// final is set once the sandbox can write no more.
	final    bool
	listings map[string]*listing
	// agreed has, by directory and name, the last state that both sides shared.
	agreed map[string]map[string]state
}

type baseLine struct {
	Path    []byte   `json:"path"`
	Listing *listing `json:"listing,omitempty"`
	Agreed  *state   `json:"agreed,omitempty"`
}

// listing is a host directory as it was at the launch, or when apply made it.
type listing struct {
	Inode uint64 `json:"inode"`
	Mode  uint32 `json:"mode"`
	// Names are separated by slashes.
	Names []byte `json:"names,omitempty"`
}

func loadBase(file *os.File, since time.Time) (*base, error) {
	b := &base{file: file, since: since.UnixNano(), listings: map[string]*listing{}, agreed: map[string]map[string]state{}}
	for reader, whole := bufio.NewReader(file), int64(0); ; {
		text, err := reader.ReadBytes('\n')
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		var line baseLine
		switch {
		case len(text) == 0:
			return b, nil
		case err != nil || json.Unmarshal(text, &line) != nil:
			// Its writer was killed, or the machine was.
			return b, file.Truncate(whole)
		}
		b.note(line)
		whole += int64(len(text))
	}
}

func (b *base) note(line baseLine) {
	if line.Listing != nil {
		b.listings[string(line.Path)] = line.Listing
	}
	if line.Agreed != nil {
		dir, name := split(string(line.Path))
		if b.agreed[dir] == nil {
			b.agreed[dir] = map[string]state{}
		}
		b.agreed[dir][name] = *line.Agreed
	}
}

func (b *base) add(line baseLine) error {
	b.note(line)
	err := json.NewEncoder(b.file).Encode(line)
	full := errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT)
	switch {
	case err == nil, full && b.final:
		// The changes may be what has filled the disk, and must still come out.
		return nil
	case full:
		return errors.New("the supervisor's state directory is full; delete files in the sandbox, or tear it down first")
	}
	return fmt.Errorf("write to the supervisor's state directory: %w", err)
}

func (b *base) agree(path string, shared state) error {
	return b.add(baseLine{Path: []byte(path), Agreed: &shared})
}

// stateOf returns the state from which both sides went on, if that is known.
func (b *base) stateOf(path string) (state, bool) {
	dir, name := split(path)
	if shared, ok := b.agreed[dir][name]; ok {
		return shared, true
	}
	if l := b.listings[path]; l != nil {
		return state{Mode: l.Mode}, true
	}
	return state{}, false
}

// touched reports whether a host file may have changed since the launch. Unlike
// the mtime, the ctime cannot be set back, and a rename moves it too.
func (b *base) touched(n node) bool {
	if !b.precise && n.ctime%int64(time.Second) == 0 {
		// The filesystem may round down, by as much as two seconds.
		return n.ctime+int64(2*time.Second) > b.since
	}
	return n.ctime > b.since
}

// history is what can be said of one of the host's directories.
type history struct {
	// names are those that it held at the launch, or nil if they are unknown.
	names map[string]bool
	// busy is set if it has changed, and foreign if it may have come from
	// elsewhere. Then the ctimes of the files in it prove nothing.
	busy, foreign bool
}

// recall returns the history of the directory at path, and lists it if that is
// not too late. n is what the host has there, and dir is nil unless a directory.
func (b *base) recall(parent history, path string, n node, dir *handle) (history, error) {
	_, name := split(path)
	busy := b.touched(n)
	switch l := b.listings[path]; {
	case l != nil:
		return history{names: l.nameSet(), busy: busy, foreign: l.Inode != n.inode}, nil
	case parent.names != nil && !parent.names[name], dir == nil && n.exists() && !busy && !parent.foreign:
		// At the launch there was nothing here, or a file.
		return history{names: map[string]bool{}, busy: true, foreign: true}, nil
	case dir == nil || busy || parent.foreign:
		// A rename touches both a directory and its new parent.
		return history{busy: true, foreign: parent.foreign || parent.busy}, nil
	}
	names, err := dir.names()
	if err != nil {
		return history{}, err
	}
	if n, err = dir.stat(""); err != nil || b.touched(n) {
		return history{busy: true}, err
	}
	l := &listing{Inode: n.inode, Mode: n.Mode, Names: []byte(strings.Join(names, "/"))}
	return history{names: l.nameSet()}, b.add(baseLine{Path: []byte(path), Listing: l})
}

func (l *listing) nameSet() map[string]bool {
	names := map[string]bool{}
	for name := range strings.SplitSeq(string(l.Names), "/") {
		names[name] = true
	}
	return names
}

// conflict says what the host has done at path, where it now has n, since the
// sandbox could have seen it. own is n's history if it is a directory.
func (b *base) conflict(parent history, path string, n node, own history) string {
	const changed, created, deleted = "changed on the host", "created on the host", "deleted on the host"
	_, name := split(path)
	was, known := b.stateOf(path)
	existed := known && was.exists() || !known && parent.names[name]
	switch {
	case n.exists() && !existed && (known || parent.names != nil):
		return created
	case !n.exists() && existed:
		return deleted
	case n.isDir() && own.foreign:
		return "replaced on the host"
	case known && was != n.state:
		return changed
	case known:
		return ""
	case !n.exists() && parent.names == nil:
		return "perhaps deleted on the host, where its directory has changed"
	case n.exists() && parent.foreign:
		return "its directory may have been replaced on the host"
	case n.exists() && b.touched(n):
		return changed
	}
	return ""
}
