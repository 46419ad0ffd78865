package sandbox

import (
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// What sandboxes keep in memory is held to per_caller.buffers, but apart from the
// caller's calls, so that one who has too much can still tear some down.

const (
	// endedShare divides the limit for the records of ended sandboxes.
	endedShare = 4
	// minEndedRecords stay whatever their size, for watchers and the audit file.
	minEndedRecords = 16
)

func (m *Manager) bufferLimit() int {
	return int(m.Config().PerCaller.Buffers) //nolint:gosec // The config bounds it.
}

// meterOutput is the stdio.Meter of the sandbox's spool.
func (s *Sandbox) meterOutput(change int) (crowded bool) {
	return s.manager.records.output.Add(s.owner.UID, change) > s.manager.bufferLimit()
}

// checkStored fails if the buckets of the owner's live sandboxes hold too much.
func (s *Sandbox) checkStored() error {
	limit := s.manager.bufferLimit()
	if s.manager.records.storedBy(s.owner.UID) <= limit {
		return nil
	}
	return errdefs.New(errdefs.QuotaExceeded, "",
		"uid %d is at its limit of %s of specs, rules, events and results; end some sandboxes, or ask the operator to raise per_caller.buffers",
		s.owner.UID, humanize.IBytes(uint64(limit))) //nolint:gosec // It is positive.
}

// checkGrowth is checkStored for what adds to a running sandbox. It spares one
// that holds no more than an even share, so that a flood in another cannot stop it.
func (s *Sandbox) checkGrowth() error {
	if size, _ := s.bucket.Size(); size <= s.manager.bufferLimit()/s.manager.Config().PerCaller.Sandboxes {
		return nil
	}
	return s.checkStored()
}

func (r *registry) storedBy(owner uint32) (total int) {
	// The keeper's lock can be slow to get, so it is not taken under this one.
	r.mu.RLock()
	live := r.filter(func(s *Sandbox) bool {
		_, ended := r.weights[s]
		return s.owner.UID == owner && !ended
	})
	r.mu.RUnlock()
	for _, s := range live {
		size, _ := s.bucket.Size()
		total += size
	}
	return total
}

// surplus returns how many of an owner's ended records are to go, from the oldest on.
func (r *registry) surplus(owner uint32, room int) int {
	ended := r.ended[owner]
	for i, s := range slices.Backward(ended) {
		room -= r.weights[s]
		if kept := len(ended) - i; kept > MaxEndedRecords || kept > minEndedRecords && room < 0 {
			return i + 1
		}
	}
	return 0
}
