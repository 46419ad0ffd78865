// Package hidden recognises the paths whose content a workload must never see, and their
// drafts: the temporary files and backups that the host's editors make beside them. It runs
// in init, as the workload's user.
package hidden

import (
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/view"
	"github.com/cordon/cordon/internal/model/guardmsg"
)

// maxOwnDrafts bounds Paths.ownDrafts.
const maxOwnDrafts = 1 << 16

// Paths are the hidden paths of one sandbox. They are not safe for concurrent use.
type Paths struct {
	paths, absent []string
	launched      time.Time
	// ownDrafts are the workload's own files that are named like drafts.
	ownDrafts map[guardmsg.FileID]bool
}

// New returns the hidden paths of a sandbox that was launched at the given time.
func New(config *guardmsg.Config, launched time.Time) *Paths {
	return &Paths{paths: config.Hidden, absent: config.Absent, launched: launched, ownDrafts: map[guardmsg.FileID]bool{}}
}

// IsFixed reports whether the workload must leave a name where it is: a hidden path, or a directory above
// one that was absent at the launch. Those above any other are mount points.
func (h *Paths) IsFixed(name string) bool {
	return slices.Contains(h.paths, name) || slices.ContainsFunc(h.absent, func(absent string) bool { return fileops.Within(name, absent) })
}

// Cover mounts an empty file or directory over each hidden path whose mount is missing,
// as it is after the host has made or replaced the file. It calls found with each file that it covers.
func (h *Paths) Cover(v *view.View, found func(*unix.Statx_t)) {
	for _, name := range h.paths {
		host, err := fileops.Stat(unix.AT_FDCWD, name)
		if err != nil || host.Mode == 0 || fileops.IsMountRoot(&host) {
			continue
		}
		empty := guardmsg.OwnDir + "/empty-file"
		if fileops.Type(&host) == unix.S_IFDIR {
			empty = guardmsg.OwnDir + "/empty-dir"
			_ = unix.Mkdir(empty, 0o555) // It may exist, and Show fails if it does not.
		} else {
			_ = fileops.NewFile(0o444, fileops.WithText(""))(unix.AT_FDCWD, empty)
			found(&host)
		}
		if !v.Shows(name, empty) {
			// Until this works, opening the file is refused.
			_ = v.Show(name, empty)
		}
	}
}

// AnyIn reports whether an entry of dir is hidden.
func (h *Paths) AnyIn(dir string) bool {
	return slices.ContainsFunc(h.paths, func(hidden string) bool { return fileops.Parent(hidden) == dir })
}

// clockTick is the most by which a file's times lag behind the clock.
const clockTick = 10 * time.Millisecond

// Contains reports whether name is a hidden path or lies beneath one.
func (h *Paths) Contains(name string) bool {
	return slices.ContainsFunc(h.paths, func(hidden string) bool { return fileops.Within(hidden, name) })
}

// IsDraft reports whether a file may be a draft of a hidden file that the host has made since the
// launch.
func (h *Paths) IsDraft(name string, stat *unix.Statx_t) bool {
	id := guardmsg.IDOf(stat)
	return h.HasDraftName(name) && !h.ownDrafts[id] && (id.Birth == 0 || id.Birth >= h.launched.Add(-clockTick).UnixNano())
}

// NoteOwnFile records that the workload has made the file at the path name, whose directory is
// dir. Such a file is no draft, whatever its name.
func (h *Paths) NoteOwnFile(dir int, name string) {
	if !h.HasDraftName(name) || len(h.ownDrafts) >= maxOwnDrafts {
		return
	}
	if stat, err := fileops.Stat(dir, path.Base(name)); err == nil {
		h.ownDrafts[guardmsg.IDOf(&stat)] = true
	}
}

// HasDraftName reports whether an editor would give that name to a draft of a hidden file.
func (h *Paths) HasDraftName(name string) bool {
	dir, base := fileops.Split(name)
	for _, hidden := range h.paths {
		hiddenDir, hiddenBase := fileops.Split(hidden)
		before, after, found := strings.Cut(base, hiddenBase)
		if dir != hiddenDir || !found || strings.Trim(before, ".#") != "" {
			continue
		}
		if slices.ContainsFunc([]string{"~", "[#]", ".sw?", ".tmp", ".tmp[^a-z]*", ".new", ".bak", ".orig", ".save*", ".kate-swp", "___jb_*"}, func(ending string) bool {
			matched, _ := path.Match(ending, after) // The patterns are well formed.
			return matched
		}) {
			return true
		}
	}
	return false
}
