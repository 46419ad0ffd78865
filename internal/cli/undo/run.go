package undo

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/cli/undo/snapshot"
)

// pulseInterval is how often a run's supctl notes that it is alive.
const pulseInterval = 2 * time.Second

// Run is a point whose run is under way in this process.
type Run struct {
	Point
	// Notices says what could not be saved.
	Notices []string

	history *History
	before  *snapshot.Snapshot
	// release stops the pulse and unlocks its file.
	release func()
}

// NewJournal makes an empty file for the journal of a point's sandbox, and returns its path. It comes before Begin.
func (h *History) NewJournal(id string) (string, error) {
	name := h.file(id, journalSuffix)
	if err := os.MkdirAll(filepath.Dir(name), 0o700); err != nil {
		return "", err
	}
	return name, os.WriteFile(name, nil, 0o600)
}

// Begin saves the project's state as the start of a point. The caller must call End.
func (h *History) Begin(ctx context.Context, id, agent string) (_ *Run, err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, h.drop(&Point{ID: id}))
		}
	}()
	unlock, err := h.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if _, err := h.settled(ctx); err != nil {
		return nil, err
	}
	before, err := h.store.Take(ctx, h.Root)
	if err != nil {
		return nil, err
	}
	r := &Run{Point: Point{ID: id, Root: []byte(h.Root), Agent: agent, Start: time.Now(), Before: before.ID()},
		Notices: omissions(before, h.store.Limits), history: h, before: before}
	name := h.file(id, pulseSuffix)
	if err := errors.Join(os.WriteFile(name, nil, 0o600), h.write(&r.Point)); err != nil {
		return nil, err
	}
	pulse, err := tryLock(name)
	if err != nil {
		return nil, err
	}
	stop := make(chan struct{})
	var beating sync.WaitGroup
	beating.Go(func() {
		for ticks := time.Tick(pulseInterval); ; {
			select {
			case <-stop:
				return
			case now := <-ticks:
				_ = os.Chtimes(name, now, now) // An older time only makes undo more careful.
			}
		}
	})
	r.release = func() {
		close(stop)
		beating.Wait()
		_ = pulse.Close()
	}
	return r, nil
}

// End records the project's state as the run's result, and prunes old points. It sets Summary, Lost or Made,
// unless the run has changed nothing. Such a point is not kept.
func (r *Run) End(ctx context.Context) error {
	defer r.release()
	h := r.history
	unlock, err := h.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	r.Point.End = time.Now()
	kept, err := h.finish(ctx, &r.Point, r.before)
	if err != nil {
		return err
	}
	return h.prune(kept)
}

// Discard drops the point of a run that never started.
func (r *Run) Discard() error {
	defer r.release()
	return r.history.drop(&r.Point)
}

// Abandon lets go of a run whose sandbox may still be running. A later supctl records its result.
func (r *Run) Abandon() { r.release() }
