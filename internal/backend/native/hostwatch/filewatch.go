package hostwatch

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// timeGranularity is the coarsest that a filesystem keeps times. A file that changed less
// than this long ago could change again and keep its ctime.
const timeGranularity = 2 * time.Second

// fileWatch describes a list of files that is costly to make. It makes the list again
// only if stat shows a change in one of the files, or in a directory that they are found in.
type fileWatch struct {
	// list returns the files, which need not exist, and the directories that it has read to
	// find them. Its result must follow from the content of those files and directories.
	list func() (files, dirs []string)

	mu          sync.Mutex
	description string
	// watched are the paths that show any change to the last list.
	watched []string
	// stamps are those of watched from before the description was made, or nil if
	// equal stamps would not prove that it still holds.
	stamps []stamp
}

// stamp changes whenever a file does. It is zero for a missing file.
type stamp struct {
	device, inode uint64
	size, changed int64
}

func stampOf(name string) stamp {
	var stat unix.Stat_t
	if unix.Stat(name, &stat) != nil {
		return stamp{}
	}
	return stamp{stat.Dev, stat.Ino, stat.Size, stat.Ctim.Nano()}
}

// describe returns a text that changes when one of the files comes, goes or changes.
func (w *fileWatch) describe(now time.Time) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	// The stamps come first, so that a change while the list is made shows at the next call.
	stamps := make([]stamp, len(w.watched))
	for i, name := range w.watched {
		stamps[i] = stampOf(name)
	}
	if w.stamps != nil && slices.Equal(stamps, w.stamps) {
		return w.description
	}
	files, dirs := w.list()
	var text []byte
	for _, name := range files {
		if s := stampOf(name); s != (stamp{}) {
			text = fmt.Appendln(text, name, s)
		}
	}
	watched := pathsToWatch(slices.Concat(files, dirs))
	isRecent := func(s stamp) bool { return s.changed > now.Add(-timeGranularity).UnixNano() }
	if !slices.Equal(watched, w.watched) || slices.ContainsFunc(stamps, isRecent) {
		stamps = nil
	}
	w.description, w.watched, w.stamps = string(text), watched, stamps
	return w.description
}

// pathsToWatch replaces each missing path with the nearest one above it that exists, which
// changes when the path is created. A dangling link stays, since its target may appear.
func pathsToWatch(names []string) []string {
	for i, name := range names {
		var stat unix.Stat_t
		for name = strings.TrimRight(name, "/"); name != "" && errors.Is(unix.Lstat(name, &stat), unix.ENOENT); {
			name = name[:max(strings.LastIndexByte(name, '/'), 0)]
		}
		names[i] = cmp.Or(name, "/")
	}
	slices.Sort(names)
	return slices.Compact(names)
}
