package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

// Saved is the commands of an earlier supervisor, between Load and Resume.
type Saved struct {
	table    *Table
	commands []*Command
}

// Load reads the commands that an earlier supervisor kept. With an error, it still
// returns those that it could read. The caller must call Resume.
func (t *Table) Load() (*Saved, error) {
	spoolFiles, err := t.Bucket.Get(spoolEntry, nil)
	if errors.Is(err, keeper.ErrNotFound) {
		err = nil
	}
	errs := []error{err}
	var found []saved
	var files [][]*os.File
	var slots []int
	for _, key := range records.Keys(t.Bucket) {
		record, held, err := records.At(key).Load(t.Bucket)
		if errs = append(errs, err); err != nil {
			continue
		}
		if found, files = append(found, record), append(files, held); record.Streams.Slot != nil {
			slots = append(slots, *record.Streams.Slot)
		}
	}
	if len(spoolFiles) == 1 {
		if t.spool, err = stdio.AdoptSpool(spoolFiles[0], slots, t.Meter); err != nil {
			t.Bucket.Delete(spoolEntry)
			errs = append(errs, err)
		}
	}
	loaded := &Saved{table: t}
	for i, record := range found {
		c := t.newCommand(record.origin)
		c.progress = record.progress
		if c.streams, err = stdio.AdoptStreams(t.spool, record.Streams, files[i]); err != nil {
			errs = append(errs, fmt.Errorf("command %s: %w", c.id(), err))
			c.Drained, c.Dropped = true, true
			c.saveOrLog()
		}
		loaded.commands = append(loaded.commands, c)
		t.lastID.Store(max(t.lastID.Load(), record.LastID))
	}
	return loaded, errors.Join(errs...)
}

// Recall finds the processes of the commands that have no result yet.
func (s *Saved) Recall(ctx context.Context, runner backend.Runner) error {
	unfinished := map[uint64]backend.Recalled{}
	for _, c := range s.commands {
		if c.Result == nil {
			unfinished[c.Number] = backend.Recalled{Handle: c.Handle, Timing: c.timing()}
		}
	}
	processes, err := runner.Recall(ctx, unfinished)
	if err != nil {
		return err
	}
	s.commands = slices.DeleteFunc(s.commands, func(c *Command) bool {
		c.setProcess(processes[c.Number])
		// The last supervisor died before it started this one, so the caller's repeat will.
		neverStarted := c.Result == nil && c.process == nil
		if neverStarted {
			c.erase()
			c.streams.Close()
		}
		return neverStarted
	})
	return nil
}

// Fail reports the commands that have no result as killed, in place of Recall.
func (s *Saved) Fail(why error) {
	for _, c := range s.commands {
		if c.Result == nil {
			c.Result = new(c.resultOf(backend.Exit{}, why))
		}
	}
}

// Resume lists the commands, and goes on where each had got to. Their callers have
// grace in which to return. lease is called for each whose output is not over.
func (s *Saved) Resume(grace time.Duration, lease func() Lease) {
	t := s.table
	var over, rest []*Command
	t.mu.Lock()
	for _, c := range s.commands {
		t.add(c)
		c.awaitCallers(grace)
		if c.Drained {
			over = append(over, c)
		} else {
			rest = append(rest, c)
		}
	}
	slices.SortFunc(over, func(a, b *Command) int {
		return cmp.Or(cmp.Compare(a.Began.Add(a.Result.WallTime), b.Began.Add(b.Result.WallTime)), cmp.Compare(a.Number, b.Number))
	})
	for _, c := range over {
		close(c.started)
		close(c.ended)
		close(c.done)
		t.retire(c)
	}
	t.mu.Unlock()

	for _, c := range rest {
		(&watcher{Command: c, lease: lease(), adopted: true}).follow()
	}
}
