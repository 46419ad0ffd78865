package guard

import (
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/tracked"
	"github.com/cordon/cordon/internal/model/held"
)

// track sets how a held file relates to git's index, and stores the file's record.
func (g *Guard) track(e *override, tracking held.Tracking) error {
	if e.tracking = tracking; g.config.OwnIndex {
		// The next sandbox starts from the host's index.
		tracking.Entry = ""
	}
	return e.changes.PutRecord(e.relative(), held.Record{Origin: e.origin, HasSecrets: e.hasSecrets, Tracking: tracking})
}

// noteIndex tracks the held files, if the file that is about to be renamed is a new index of git's.
func (c *call) noteIndex(from pathArg) {
	g := c.guard
	lock := tracked.LockAt(&c.Caller, from.dir, from.address)
	if lock == nil {
		return
	}
	defer g.indexes.Release()
	g.dropReplaced(lock)
	for _, e := range g.overrides {
		if next := g.indexes.Next(e.tree, e.path, e.source, e.tracking, lock); e.isStored() && next != e.tracking {
			_ = g.track(e, next) // At worst the next sandbox takes the file for an edit.
		}
	}
}

// dropReplaced shows the host's file in place of each held one that the host has replaced. One that
// the workload had edited stays in the change set. ownLock is as for tracked.Indexes.IsReplaced.
func (g *Guard) dropReplaced(ownLock *unix.Statx_t) {
	defer g.indexes.Release()
	for _, e := range g.overrides {
		if !g.indexes.IsReplaced(e.tree, e.path, e.tracking, ownLock) {
			continue
		}
		for _, name := range e.tree.Descent(fileops.Parent(e.path)) {
			if deleted := g.overrides[name]; deleted != nil {
				_ = g.showHostFile(deleted)
			}
		}
		e.staysStored = !e.tracking.CheckedOut
		_ = g.giveWay(e) // The next round tries again.
		e.staysStored = false
	}
}
