package sandbox

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/sandbox/tmpfs"
)

// planTmpfs divides the room for private files between the root and the spec's tmpfs.
// They count as memory and cannot be reclaimed. With a quarter left over, a full
// /tmp is an error and not a sandbox where nothing can run.
func (b *builder) planTmpfs() {
	room := b.spec.Limits.MemoryBytes / 4 * 3
	most, asked := float64(room/8*7), 0.0
	for _, t := range b.spec.Tmpfs {
		asked += float64(t.SizeBytes)
	}
	for i, t := range b.spec.Tmpfs {
		size := t.SizeBytes
		if asked > most {
			size = max(uint64(float64(size)*most/asked), 1)
			b.notice(fmt.Sprintf("%s holds %s, not %s: private files count as memory, so raise --memory for more",
				t.Target, humanize.IBytes(size), humanize.IBytes(t.SizeBytes)))
		}
		room -= size
		b.plan(rootplan.Mount{Kind: rootplan.Tmpfs, Target: t.Target, Writable: true, Size: size, Field: fmt.Sprintf("spec.tmpfs[%d].target", i)}, nil)
	}
	b.root.PrivateBytes = room
}

// countPrivateFiles counts them against the owner's memory, until stop is called.
func (s *Sandbox) countPrivateFiles() (stop func()) {
	var filesystems []*tmpfs.Filesystem
	for path, bytes := range s.root.Tmpfs() {
		filesystems = append(filesystems, &tmpfs.Filesystem{Path: s.init.Proc("root") + path, Most: tmpfs.Size{Bytes: bytes, Files: rootplan.MaxFiles(bytes)}})
	}
	return s.manager.privateFiles.Add(s.owner.UID, filesystems)
}
