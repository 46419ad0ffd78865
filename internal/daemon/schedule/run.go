package schedule

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// Runner carries runs out. Its methods return once nothing of the run is left,
// and cut the run short if ctx ends.
type Runner interface {
	Run(ctx context.Context, d Definition, runID string) Outcome
	// Resume waits for the end of a run that an earlier process began. It starts nothing.
	Resume(ctx context.Context, d Definition, runID string) Outcome
}

// Outcome is the result of a run.
type Outcome struct {
	ExitCode int
	// Err is a failure that is not the command's own.
	Err error
	// Report is stored for GetRun. It may be nil, and is at most MaxReportBytes.
	Report json.RawMessage
	// Ended is when the command ended, or zero if that is not known.
	Ended time.Time
}

// activeRun is a run that is under way. A schedule has at most one.
type activeRun struct {
	// Run and report are final once done is closed. Number never changes.
	Run
	report json.RawMessage
	cancel context.CancelCauseFunc
	// begun is closed once the run is in the record, with beginErr if the disk refused.
	begun, done chan struct{}
	beginErr    error
}

// activate makes run the schedule's active one, and calls work on a new goroutine. The caller holds mu.
func (s *Scheduler) activate(e *entry, run Run, work func(context.Context, *activeRun)) *activeRun {
	ctx, cancel := context.WithCancelCause(context.Background())
	a := &activeRun{Run: run, cancel: cancel, begun: make(chan struct{}), done: make(chan struct{})}
	e.active = a
	e.owner.running++
	s.running += run.byClock()
	s.plan(e)
	s.working.Go(func() {
		defer cancel(nil)
		work(ctx, a)
	})
	return a
}

// byClock returns what a run counts against Limits.Running: 1 if the clock started it. A run
// on request waits for no turn, so if it counted, one owner could use up the whole limit.
func (r Run) byClock() int {
	if r.Slot.IsZero() {
		return 0
	}
	return 1
}

// fire starts a new run, for a slot or, if that is zero, on request. The caller holds mu.
func (s *Scheduler) fire(e *entry, slot time.Time) *activeRun {
	d, run := e.record.Definition, Run{Number: e.record.newest().Number + 1, ID: rand.Text(), Slot: slot, Started: s.clock.Now()}
	return s.activate(e, run, func(ctx context.Context, a *activeRun) {
		// A run that is not on disk would be overlapped after a restart.
		a.beginErr = s.begin(e, run)
		close(a.begun)
		outcome := Outcome{Err: a.beginErr}
		if a.beginErr == nil {
			outcome = s.runner.Run(ctx, d, run.ID)
		}
		s.finish(e, a, outcome, settle)
	})
}

// resume follows a run that an earlier supervisor began. The caller holds mu.
func (s *Scheduler) resume(e *entry) {
	d := e.record.Definition
	s.activate(e, e.record.newest(), func(ctx context.Context, a *activeRun) {
		close(a.begun)
		outcome := s.runner.Resume(ctx, d, a.ID)
		// Slots between the command's end and now passed with no supervisor, so one run makes up for them.
		s.finish(e, a, outcome, func(settled, _ time.Time) time.Time { return later(settled, outcome.Ended) })
	})
}

// begin adds a run to the record, in memory and on disk.
func (s *Scheduler) begin(e *entry, run Run) error {
	e.writing.Lock()
	defer e.writing.Unlock()
	record := e.record
	record.Settled = settle(later(record.Settled, run.Slot), run.Started)
	record.Runs = slices.Concat(record.Runs[max(len(record.Runs)+1-KeptRuns, 0):], []Run{run})
	err := s.store.save(record)
	s.mu.Lock()
	defer s.mu.Unlock()
	e.record, e.unsaved = record, nil
	return err
}

// finish records the end of a run, in memory even if the disk refuses, and lets the next one start.
func (s *Scheduler) finish(e *entry, a *activeRun, outcome Outcome, advance func(settled, now time.Time) time.Time) {
	if len(outcome.Report) > MaxReportBytes {
		outcome.Err, outcome.Report = errors.Join(outcome.Err, fmt.Errorf("its report of %d bytes is too large to keep", len(outcome.Report))), nil
	}
	a.Ended, a.ExitCode, a.report = s.clock.Now(), outcome.ExitCode, outcome.Report
	if outcome.Err != nil {
		a.fail(outcome.Err)
		s.log.Warn("a scheduled run failed", "owner", e.key.Owner, "schedule", e.key.Name, "run", a.Number, "error", a.Error)
	}

	e.writing.Lock()
	defer e.writing.Unlock()
	record := e.record
	record.Settled = advance(record.Settled, a.Ended)
	record.Runs = slices.Concat(record.Runs[:len(record.Runs)-1], []Run{a.Run})
	s.store.prune(record)
	var reportErr error
	if a.report != nil {
		reportErr = s.store.saveReport(e.key, a.Number, a.report)
	}
	if err := errors.Join(reportErr, s.store.save(record)); err != nil {
		s.log.Error("cannot store a scheduled run", "owner", e.key.Owner, "schedule", e.key.Name, "run", a.Number, "error", err)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if reportErr != nil {
		e.unsaved = a.report
	}
	e.record, e.active = record, nil
	e.owner.running--
	s.running -= a.byClock()
	close(a.done)
	s.plan(e)
	s.dispatch()
}

// RunNow starts a run without waiting for a turn. It returns once that is on
// record, or with wait once it has ended. The run outlives ctx.
func (s *Scheduler) RunNow(ctx context.Context, key Key, wait bool) (Run, json.RawMessage, error) {
	a, run, err := s.fireNow(key)
	if err != nil {
		return Run{}, nil, err
	}
	if <-a.begun; a.beginErr != nil {
		<-a.done
		return Run{}, nil, a.beginErr
	}
	if wait {
		return a.await(ctx)
	}
	return run, nil, nil
}

func (s *Scheduler) fireNow(key Key) (*activeRun, Run, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, err := s.find(key)
	if err == nil {
		err = s.refusal()
	}
	if err != nil {
		return nil, Run{}, err
	}
	if e.active != nil {
		return nil, Run{}, errdefs.New(errdefs.ScheduleRunning, "", "run %d of %s is still under way, and runs never overlap", e.active.Number, key.Name)
	}
	// Reading a.Run is safe: finish cannot change it before begin has taken mu.
	a := s.fire(e, time.Time{})
	return a, a.Run, nil
}

func (a *activeRun) await(ctx context.Context) (Run, json.RawMessage, error) {
	select {
	case <-a.done:
		return a.Run, a.report, nil
	case <-ctx.Done():
		return Run{}, nil, ctx.Err()
	}
}

// GetRun returns a run and its report, if it has one. Number 0 is the newest.
func (s *Scheduler) GetRun(ctx context.Context, key Key, number uint64, wait bool) (Run, json.RawMessage, error) {
	s.mu.Lock()
	e, err := s.find(key)
	if err != nil {
		s.mu.Unlock()
		return Run{}, nil, err
	}
	record, active, unsaved := e.record, e.active, e.unsaved
	s.mu.Unlock()

	newest := record.newest()
	if newest.Number == 0 {
		return Run{}, nil, errdefs.New(errdefs.ScheduleNotFound, "", "%s has not run yet", key.Name)
	}
	run := newest
	if number != 0 {
		i := slices.IndexFunc(record.Runs, func(r Run) bool { return r.Number == number })
		if i < 0 {
			return Run{}, nil, errdefs.New(errdefs.ScheduleNotFound, "", "%s has no run %d on record, only %d to %d", key.Name, number, record.Runs[0].Number, newest.Number)
		}
		run = record.Runs[i]
	}
	switch isNewest := run.Number == newest.Number; {
	case isNewest && run.underWay() && wait:
		return active.await(ctx)
	case run.underWay():
		return run, nil, nil
	case isNewest && unsaved != nil:
		return run, unsaved, nil
	}
	report, err := s.store.report(key, run.Number)
	if err != nil {
		s.log.Error("cannot read a run's report", "owner", key.Owner, "schedule", key.Name, "run", run.Number, "error", err)
		return run, nil, nil
	}
	return run, report, nil
}
