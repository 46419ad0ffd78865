// Package schedule stores schedules, and decides when each one runs. A Runner
// carries the runs out, and the time comes from a Clock. It runs in the
// supervisor, and makes no privileged call.
package schedule

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// Limits are the operator's.
type Limits struct {
	// Off starts no run, and takes no new schedule.
	Off bool
	// PerOwner bounds the number of schedules.
	PerOwner int
	// No timed run starts past either of these. Running counts only timed runs, and
	// RunningPerOwner those from RunNow as well.
	Running, RunningPerOwner int
}

// Scheduler holds the schedules of one state directory.
type Scheduler struct {
	store  store
	clock  Clock
	log    *slog.Logger
	zones  zones
	runner Runner
	// stopping is closed by Stop, and working counts the goroutines.
	stopping chan struct{}
	working  sync.WaitGroup

	// mu is never held while the disk or the Runner is waited for.
	mu      sync.Mutex
	limits  Limits
	owners  map[uint32]*owner
	alarm   time.Time
	running int
	// turns has each owner with a schedule that is due. The first is served first.
	turns []*owner
}

type owner struct {
	schedules map[string]*entry
	// due has the schedules that wait to start, the longest waiting first.
	due     []*entry
	running int
}

// entry is a schedule in memory.
type entry struct {
	key   Key
	owner *owner
	times timetable
	// writing is held while the files change, and is taken before Scheduler.mu.
	// A change to record needs both, and either is enough to read it.
	writing sync.Mutex
	record  Record

	// Scheduler.mu guards the rest. A hidden entry is being added or removed.
	hidden, queued bool
	// next is the first slot (a time that the cron expression names) after from,
	// or zero if the clock is to start none.
	from, next time.Time
	active     *activeRun
	// unsaved is the newest run's report, if the disk would not take it.
	unsaved json.RawMessage
}

// Info is a schedule at one moment.
type Info struct {
	Record
	// Next is zero while a run is under way, or the clock is to start none.
	Next time.Time
}

// Open reads the schedules in stateDir. It starts nothing.
func Open(stateDir string, clock Clock, log *slog.Logger) (*Scheduler, error) {
	s := &Scheduler{
		store: store{filepath.Join(stateDir, "schedules")}, clock: clock, log: log,
		stopping: make(chan struct{}), owners: map[uint32]*owner{},
	}
	return s, s.store.load(log, func(r Record) error {
		times, err := s.timetableOf(r.Definition)
		if err == nil {
			s.enter(r, times)
		}
		return err
	})
}

// timetableOf checks a definition, and returns its timetable.
func (s *Scheduler) timetableOf(d Definition) (timetable, error) {
	if err := d.check(); err != nil {
		return timetable{}, err
	}
	return s.zones.timetable(d.Cron, d.TimeZone)
}

// enter adds a schedule to memory. The caller holds mu.
func (s *Scheduler) enter(r Record, times timetable) *entry {
	o := s.owners[r.Owner.UID]
	if o == nil {
		o = &owner{schedules: map[string]*entry{}}
		s.owners[r.Owner.UID] = o
	}
	e := &entry{key: r.key(), owner: o, times: times, record: r}
	o.schedules[r.Name] = e
	return e
}

// drop removes a schedule from memory. The caller holds mu.
func (s *Scheduler) drop(e *entry) {
	if delete(e.owner.schedules, e.key.Name); len(e.owner.schedules) == 0 {
		delete(s.owners, e.key.Owner)
	}
}

// refusal says why nothing can be started. The caller holds mu.
func (s *Scheduler) refusal() error {
	select {
	case <-s.stopping:
		return errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down")
	default:
	}
	if s.limits.Off {
		return errdefs.New(errdefs.PolicyConflict, "", "the operator has switched schedules off")
	}
	return nil
}

// Refusal says why no schedule can be added or run just now, or is nil.
func (s *Scheduler) Refusal() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refusal()
}

// Add stores a schedule. Its first slot is after now.
func (s *Scheduler) Add(d Definition) (Info, error) {
	times, err := s.timetableOf(d)
	if err != nil {
		return Info{}, err
	}
	now := s.clock.Now()
	record := Record{Version: version, Definition: d, Created: now, Settled: now}
	e, err := s.reserve(record, times)
	if err != nil {
		return Info{}, err
	}
	err = s.store.create(record)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.drop(e)
		return Info{}, err
	}
	e.hidden = false
	s.plan(e)
	return e.info(), nil
}

// reserve takes the name and a place in the owner's quota.
func (s *Scheduler) reserve(r Record, times timetable) (*entry, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.refusal(); err != nil {
		return nil, err
	}
	switch own := s.schedulesOf(r.Owner.UID); {
	case own[r.Name] != nil:
		return nil, errdefs.New(errdefs.AlreadyExists, "name", "you have a schedule named %q; remove that or choose another", r.Name)
	case len(own) >= s.limits.PerOwner:
		return nil, errdefs.New(errdefs.QuotaExceeded, "",
			"uid %d is at its limit of %d schedules; remove some, or ask the operator to raise per_caller.schedules", r.Owner.UID, s.limits.PerOwner)
	}
	e := s.enter(r, times)
	e.hidden = true
	return e, nil
}

// schedulesOf returns an owner's schedules by name. The caller holds mu.
func (s *Scheduler) schedulesOf(uid uint32) map[string]*entry {
	if o := s.owners[uid]; o != nil {
		return o.schedules
	}
	return nil
}

// find returns a schedule, unless it is being added or removed. The caller holds mu.
func (s *Scheduler) find(key Key) (*entry, error) {
	if e := s.schedulesOf(key.Owner)[key.Name]; e != nil && !e.hidden {
		return e, nil
	}
	return nil, notFound(key)
}

func notFound(key Key) error {
	return errdefs.New(errdefs.ScheduleNotFound, "", "uid %d has no schedule %.80q", key.Owner, key.Name)
}

// info returns a snapshot of the schedule. The caller holds Scheduler.mu.
func (e *entry) info() Info { return Info{e.record, e.next} }

// Get returns a schedule.
func (s *Scheduler) Get(key Key) (Info, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, err := s.find(key)
	if err != nil {
		return Info{}, err
	}
	return e.info(), nil
}

// List returns the schedules of one owner, or with nil of all, by owner and name.
func (s *Scheduler) List(uid *uint32) []Info {
	var list []Info
	s.mu.Lock()
	uids := maps.Keys(s.owners)
	if uid != nil {
		uids = slices.Values([]uint32{*uid})
	}
	for uid := range uids {
		for _, e := range s.schedulesOf(uid) {
			if !e.hidden {
				list = append(list, e.info())
			}
		}
	}
	s.mu.Unlock()
	slices.SortFunc(list, func(a, b Info) int { return cmp.Or(cmp.Compare(a.Owner.UID, b.Owner.UID), cmp.Compare(a.Name, b.Name)) })
	return list
}

// SetEnabled says whether the clock is to start a schedule. The slots that
// passed while it was disabled are not made up for.
func (s *Scheduler) SetEnabled(key Key, enabled bool) error {
	s.mu.Lock()
	e, err := s.find(key)
	if err == nil && enabled {
		err = s.refusal()
	}
	s.mu.Unlock()
	if err != nil {
		return err
	}
	e.writing.Lock()
	defer e.writing.Unlock()
	s.mu.Lock()
	record, removed := e.record, e.hidden
	s.mu.Unlock()
	switch {
	case removed:
		return notFound(key)
	case record.Enabled == enabled:
		return nil
	}
	record.Enabled, record.Settled = enabled, settle(record.Settled, s.clock.Now())
	if err := s.store.save(record); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e.record = record
	s.plan(e)
	return nil
}

// Remove ends a schedule's run, and then removes it with its runs. In that order,
// a crash leaves no run that nobody watches.
func (s *Scheduler) Remove(key Key) error {
	s.mu.Lock()
	e, err := s.find(key)
	if err != nil {
		s.mu.Unlock()
		return err
	}
	e.hidden = true
	s.plan(e)
	run := e.active
	s.mu.Unlock()
	if run != nil {
		run.cancel(errors.New("its schedule was removed"))
		<-run.done
	}

	e.writing.Lock()
	defer e.writing.Unlock()
	err = s.store.remove(key)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		e.hidden = false
		s.plan(e)
		return err
	}
	s.drop(e)
	return nil
}

// Purge removes an owner's schedules, and returns their names.
func (s *Scheduler) Purge(ctx context.Context, uid uint32) (names []string, err error) {
	// Running schedules are removed last, or the end of each run would let a waiting one start.
	list := s.List(&uid)
	for _, underWay := range []bool{false, true} {
		for _, info := range list {
			if info.newest().underWay() != underWay {
				continue
			}
			if err := ctx.Err(); err != nil {
				return names, err
			}
			if err := s.Remove(info.key()); err == nil {
				names = append(names, info.Name)
			} else if errdefs.ReasonOf(err) != errdefs.ScheduleNotFound {
				return names, err
			}
		}
	}
	slices.Sort(names)
	return names, nil
}
