package changes

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/changesmsg"
)

// base is what is known of the files that the sandbox started from. There is no
// copy of them. A file whose ctime precedes the launch is unchanged, and the base
// adds what ctimes cannot tell: which names have gone, which directories have
// been replaced, what the replaced files held, and which later changes were the
// sandbox's own.
//
// The base is stored as lines of JSON, of which later ones replace earlier ones. A lost line
// can cause a needless conflict, but not hide one. While the sandbox runs, a lost line
// could also hide an edit that returns a file to a state that was agreed earlier.
type base struct {
	file *os.File
	// size is the length of the file's complete lines, and since the launch time in Unix nanoseconds.
	size  int64
	since int64
	// precise is set if the filesystem is known to keep fractions of a second.
	precise bool
	// ended is set once the sandbox can write no more.
	ended bool
	// early is set while the launch waits for the survey, when the sandbox has seen nothing yet.
	early bool

	// listings and originals describe the workspace at the launch, by path.
	listings  map[string]*listing
	originals map[string]state
	// upperTempModes are the upper layer's temporary modes that no helper has reported as restored.
	upperTempModes map[string]tempMode

	// other identifies the host directory that the changes are compared with. It is nil for the workspace.
	other *changesmsg.Directory
	// progress is for that directory, and workspace for the workspace. They are the same if other is nil.
	*progress
	workspace *progress
}

// progress is how far the changes have been applied to one directory.
type progress struct {
	// agreed has, by directory and name, the last state that the host and the sandbox shared.
	agreed map[string]map[string]state
	// made has the inodes of the directories that apply has made.
	made map[string]uint64
	// beganEmpty is set if the directory held nothing before the first apply.
	beganEmpty bool
	// plan and tempModes record what a helper that has not finished was doing.
	plan      []baseLine
	tempModes map[string]tempMode
}

func newProgress() *progress {
	return &progress{agreed: map[string]map[string]state{}, made: map[string]uint64{}, tempModes: map[string]tempMode{}}
}

// baseLine is one line of the stored base. docs/internals/stored-formats.md describes its keys.
type baseLine struct {
	Path []byte `json:"path"`
	// A line with both Listing and Agreed describes a directory that apply has made.
	Listing    *listing   `json:"listing,omitempty"`
	Original   *state     `json:"original,omitempty"`
	Agreed     *state     `json:"agreed,omitempty"`
	Planned    *step      `json:"planned,omitempty"`
	TempMode   *tempMode  `json:"loan,omitempty"`
	Finished   bool       `json:"finished,omitempty"`
	BeganEmpty bool       `json:"began_empty,omitempty"`
	Other      *otherLine `json:"other,omitempty"`
}

// otherLine is a line about a directory that is not the workspace.
type otherLine struct {
	Directory changesmsg.Directory `json:"directory"`
	Line      baseLine             `json:"line"`
}

// loadBase reads the base for a comparison with other, or with the workspace if that is nil.
func loadBase(file *os.File, since time.Time, other *changesmsg.Directory) (*base, error) {
	b := &base{
		file: file, since: since.UnixNano(), other: other, workspace: newProgress(),
		listings: map[string]*listing{}, originals: map[string]state{}, upperTempModes: map[string]tempMode{},
	}
	if b.progress = b.workspace; other != nil {
		b.progress = newProgress()
	}
	for reader := bufio.NewReader(file); ; {
		text, err := reader.ReadBytes('\n')
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		var line baseLine
		switch {
		case len(text) == 0:
			return b, nil
		case err != nil || json.Unmarshal(text, &line) != nil:
			// The last line is torn: its writer was killed, or the machine stopped.
			return b, file.Truncate(b.size)
		case line.Other == nil:
			b.note(b.workspace, line)
		case other != nil && line.Other.Directory == *other:
			b.note(b.progress, line.Other.Line)
		default:
			b.note(newProgress(), line.Other.Line)
		}
		b.size += int64(len(text))
	}
}

// note updates the base in memory from a line. p is the progress of the line's directory.
func (b *base) note(p *progress, line baseLine) {
	path := string(line.Path)
	switch l := line.Listing; {
	case l != nil && line.Agreed != nil:
		p.made[path] = l.Inode
	case l != nil:
		b.listings[path] = l
		if l.Mode != 0 {
			b.originals[path] = state{Mode: l.Mode}
		}
	case line.Original != nil:
		b.originals[path] = *line.Original
	case line.Planned != nil:
		p.plan = append(p.plan, line)
	case line.TempMode != nil && line.TempMode.Upper:
		b.upperTempModes[path] = *line.TempMode
	case line.TempMode != nil:
		p.tempModes[path] = *line.TempMode
	case line.BeganEmpty:
		p.beganEmpty = true
	case line.Finished:
		p.plan = nil
		clear(p.tempModes)
		clear(b.upperTempModes)
	}
	if line.Agreed != nil {
		dir, name := split(path)
		if p.agreed[dir] == nil {
			p.agreed[dir] = map[string]state{}
		}
		p.agreed[dir][name] = *line.Agreed
	}
}

// add records lines in memory, and appends all of them or none to the file.
func (b *base) add(lines ...baseLine) error {
	out := bufio.NewWriter(b.file)
	encoder := json.NewEncoder(out)
	var err error
	for _, line := range lines {
		if b.note(b.progress, line); b.other != nil {
			line = baseLine{Other: &otherLine{*b.other, line}}
		}
		if err == nil {
			err = encoder.Encode(line)
		}
	}
	if err == nil {
		err = out.Flush()
	}
	if err == nil {
		b.size, err = b.file.Seek(0, io.SeekEnd)
		return err
	}
	// Cut off any partial line, or the next load would drop every line after it.
	_ = b.file.Truncate(b.size)
	switch full := errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT); {
	case full && b.ended:
		// Ignore the error: the changes may be what has filled the disk, and must still be applicable.
		return nil
	case full:
		return errors.New("the supervisor's state directory is full; delete files in the sandbox, or tear it down first")
	}
	return fmt.Errorf("write to the supervisor's state directory: %w", err)
}

// agreement returns the line which says that the host and the sandbox share a state at path.
func agreement(path string, shared state) baseLine {
	return baseLine{Path: []byte(path), Agreed: &shared}
}

// stateOf returns the last state of path that the host and the sandbox shared. It is known
// only if it was agreed, or if path is a listed directory.
func (b *base) stateOf(path string) (state, bool) {
	if shared, ok := b.agreedAt(path); ok {
		return shared, true
	}
	if original := b.originals[path]; original.isDir() {
		return original, true
	}
	return state{}, false
}

// uneditedAt returns the original file or link at path, unless something else has
// been applied to the workspace there.
func (b *base) uneditedAt(path string) (state, bool) {
	original := b.originals[path]
	applied, wasApplied := b.workspace.agreedAt(path)
	return original, original.Sum != "" && (!wasApplied || applied == original)
}

func (p *progress) agreedAt(path string) (state, bool) {
	dir, name := split(path)
	shared, ok := p.agreed[dir][name]
	return shared, ok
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
