package changes

import (
	"errors"
	"io"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A helper may be killed between any two system calls. So it first stores what it is
// about to do, and the next helper checks how much of that was done.

// step is what an apply is about to do at one path.
type step struct {
	To state `json:"to"`
	// Removes is set if what is there is deleted first, and Makes if To is a new directory.
	Removes bool `json:"removes,omitempty"`
	Makes   bool `json:"makes,omitempty"`
}

// tempMode records that a helper has changed a file's mode from Mode to Temp in order to
// open it, and is to change it back.
type tempMode struct {
	Upper bool   `json:"upper,omitempty"`
	Inode uint64 `json:"inode"`
	Mode  uint32 `json:"mode"`
	Temp  uint32 `json:"lent"`
}

// noteTempMode stores a temporary mode before it is set, unless it is stored already.
func (b *base) noteTempMode(path string, l tempMode) {
	if b.upperTempModes[path] != l && b.tempModes[path] != l {
		// The record is needed only after a kill, so a full disk must not stop the review.
		_ = b.add(baseLine{Path: []byte(path), TempMode: &l})
	}
}

// notePlan stores what an apply is about to do.
func (b *base) notePlan(todo []*difference) error {
	var lines []baseLine
	if b.beganEmpty {
		lines = append(lines, baseLine{BeganEmpty: true})
	}
	for _, d := range todo {
		lines = append(lines, baseLine{Path: []byte(d.path), Planned: &step{To: d.new.state, Removes: d.removes(), Makes: d.new.isDir() && !d.old.isDir()}})
	}
	if err := b.add(lines...); err != nil {
		return err
	}
	// Ignore the error: on a full disk the sync can fail after the write succeeded, and must not stop the apply.
	_ = b.file.Sync()
	return nil
}

// finish stores what has been written to the host, and that nothing is half done.
func (h *helper) finish() error {
	b := h.base
	if len(b.plan)+len(b.tempModes)+len(b.upperTempModes) == 0 {
		return nil
	}
	if len(b.plan) > 0 {
		// Sync the host's files first: once a change is recorded as applied, the host's copy may be the only one.
		top, err := h.host.openTop()
		if err != nil {
			return err
		}
		err = unix.Syncfs(top.fd)
		if top.close(); err != nil {
			return os.NewSyscallError("syncfs", err)
		}
	}
	lines := append(h.written, baseLine{Finished: true})
	h.written = nil
	return b.add(lines...)
}

// resume clears up after a helper that was killed, and records what it wrote as applied.
func (h *helper) resume() error {
	h.upper.restoreModes(h.base.upperTempModes)
	h.host.restoreModes(h.base.tempModes)
	// Use the same extra permissions as the apply did, or some of its files could not be reached.
	host := h.host
	host.extraPerm = mayWrite
	for _, line := range h.base.plan {
		path, planned := string(line.Path), *line.Planned
		var n node
		err := host.in(path, func(dir *handle, name string) (err error) {
			// The killed helper may have left its temporary file here.
			_ = unix.Unlinkat(dir.fd, h.tempName, 0)
			if n, err = dir.stat(name); n.isFile() && planned.To.isFile() && n.Size == planned.To.Size {
				n.state, err = host.read(dir, name, n.state, io.Discard)
			}
			return err
		})
		switch {
		case err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, errReplaced):
			// The scan reports what cannot be read.
		case planned.Makes && n.isDir():
			h.written = append(h.written, madeDirectory(path, n))
		case n.state == planned.To, planned.Removes && !n.exists():
			h.written = append(h.written, agreement(path, n.state))
		}
	}
	return h.finish()
}

func madeDirectory(path string, n node) baseLine {
	return baseLine{Path: []byte(path), Agreed: &n.state, Listing: &listing{Inode: n.inode, Mode: n.Mode}}
}

// restoreModes restores the mode of each file that still has its temporary one.
func (t tree) restoreModes(tempModes map[string]tempMode) {
	// Innermost first: restoring a directory's mode may make the files in it unreachable.
	for _, path := range slices.Backward(slices.Sorted(maps.Keys(tempModes))) {
		l := tempModes[path]
		// A file that has gone or been replaced since needs nothing.
		_ = t.in(path, func(dir *handle, name string) error {
			if name == "" {
				name = "."
			}
			located, err := unix.Openat(dir.fd, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
			if err != nil {
				return err
			}
			defer unix.Close(located)
			var stat unix.Stat_t
			if err := unix.Fstat(located, &stat); err != nil || stat.Ino != l.Inode || stat.Mode&modeBits != l.Temp {
				return err
			}
			return setPermissions(located, l.Mode)
		})
	}
}
