package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/child/pid1"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

func (b *builder) keepChildren() error {
	if err := b.network.Keep(); err != nil {
		return err
	}
	return b.init.Keep(b.bucket.Sub(initBucket))
}

func (b *builder) adoptInit() (err error) {
	b.init, err = pid1.Adopt(b.bucket.Sub(initBucket))
	if errors.Is(err, pid1.ErrDied) || errors.Is(err, keeper.ErrNotFound) {
		b.end(events.InitDied, pid1.ErrDied.Error())
		return nil
	}
	if err == nil {
		b.undo.push("stop init", func(context.Context) error { return b.init.Stop() })
	}
	return err
}

// adoptCommands takes over the commands of an earlier supervisor. If it fails,
// adoptEndedCommands must follow.
func (s *Sandbox) adoptCommands(ctx context.Context) error {
	if err := s.loadCommands(); err != nil {
		return err
	}
	var unfinished []uint64
	for _, c := range s.commands.loaded {
		if c.Result == nil {
			unfinished = append(unfinished, c.Number)
		}
	}
	processes, err := s.init.Recall(ctx, unfinished)
	if err != nil {
		return err
	}
	var watchers []*watcher
	for _, c := range s.commands.loaded {
		w := &watcher{Command: c}
		c.init, c.process = s.init, processes[c.Number]
		if c.Result == nil {
			w.leaf = s.cgroup.AdoptLeaf(c.Leaf)
		}
		if c.Result != nil || c.process != nil {
			watchers = append(watchers, w)
			continue
		}
		// The last supervisor died before it asked init, so the caller's repeat
		// will start it. Init's word for that does not get it out of its timeout.
		w.killTree()
		w.leaf.Release()
		c.erase()
		c.streams.Close()
	}
	s.resumeCommands(watchers)
	return nil
}

// adoptEndedCommands restores the records of a sandbox that has no init any more.
func (s *Sandbox) adoptEndedCommands() {
	if err := s.loadCommands(); err != nil {
		s.manager.log.Error("some commands' records are lost", "sandbox", s.id, "error", err)
	}
	why := pid1.ErrDied.Error()
	if ending := s.endingOf(); ending != nil {
		why = ending.message
	}
	var watchers []*watcher
	for _, c := range s.commands.loaded {
		if c.Result == nil {
			c.Result = new(killed("the sandbox has ended: " + why))
			c.Result.WallTime = pid1.Now().Sub(c.Began)
		}
		watchers = append(watchers, &watcher{Command: c})
	}
	s.resumeCommands(watchers)
}

// loadCommands reads the bucket into the table's loaded, once. It leaves out what
// it cannot read.
func (s *Sandbox) loadCommands() error {
	t := &s.commands
	if t.bucket != nil {
		return nil
	}
	t.bucket = s.commandBucket()
	spoolFiles, err := t.bucket.Get(spoolEntry, nil)
	if errors.Is(err, keeper.ErrNotFound) {
		err = nil
	}
	errs := []error{err}
	var records []keptCommand
	var files [][]*os.File
	var slots []int
	for _, name := range t.bucket.Names(commandPrefix) {
		var k keptCommand
		held, err := t.bucket.Get(name, &k)
		if errs = append(errs, err); err != nil {
			continue
		}
		if records, files = append(records, k), append(files, held); k.Streams.Slot != nil {
			slots = append(slots, *k.Streams.Slot)
		}
	}
	if len(spoolFiles) == 1 {
		if t.spool, err = stdio.AdoptSpool(spoolFiles[0], slots, s.meterOutput); err != nil {
			t.bucket.Delete(spoolEntry)
			errs = append(errs, err)
		}
	}
	for i, k := range records {
		c := s.newCommand(k.commandOrigin)
		c.commandProgress = k.commandProgress
		if c.streams, err = stdio.AdoptStreams(t.spool, k.Streams, files[i]); err != nil {
			errs = append(errs, fmt.Errorf("command %s: %w", c.id(), err))
			c.Drained, c.Dropped = true, true
			c.save()
		}
		t.loaded = append(t.loaded, c)
		t.lastID.Store(max(t.lastID.Load(), k.LastID))
	}
	slices.SortFunc(t.loaded, func(a, b *Command) int { return cmp.Compare(a.Number, b.Number) })
	return errors.Join(errs...)
}

// resumeCommands lists adopted commands, and goes on where each had got to.
func (s *Sandbox) resumeCommands(watchers []*watcher) {
	var over, rest []*watcher
	s.mu.Lock()
	s.commands.loaded = nil
	for _, w := range watchers {
		s.commands.add(w.Command)
		w.awaitCallers(s.manager.returnGrace)
		if w.Drained {
			over = append(over, w)
		} else {
			rest = append(rest, w)
		}
	}
	slices.SortFunc(over, func(a, b *watcher) int {
		return cmp.Compare(a.Began.Add(a.Result.WallTime), b.Began.Add(b.Result.WallTime))
	})
	for _, w := range over {
		close(w.started)
		close(w.ended)
		close(w.done)
		s.commands.retire(w.Command)
	}
	s.mu.Unlock()

	for _, w := range rest {
		var err error
		if w.releaseQuota, err = s.manager.commands.Take(s.owner.UID, math.MaxInt, "commands"); err != nil {
			// What runs already is counted, and never refused.
			command, _ := s.manager.commands.TakeN(s.owner.UID, 1, math.MaxInt, "commands")
			descriptors, _ := s.manager.descriptors.TakeN(s.owner.UID, commandDescriptors, math.MaxInt, "descriptors")
			w.releaseQuota = func() { command(); descriptors() }
		}
		w.adopted = true
		s.holders.Add(1)
		w.follow(s.holders.Done)
	}
}
