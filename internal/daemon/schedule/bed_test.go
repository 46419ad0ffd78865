package schedule

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantReason(t *testing.T, err error, reason errdefs.Reason) {
	t.Helper()
	if errdefs.ReasonOf(err) != reason {
		t.Fatalf("got %v, want %s", err, reason)
	}
}

// steppedClock moves only when it is told to.
type steppedClock struct {
	mu         sync.Mutex
	now, alarm time.Time
	rings      chan struct{}
	rung       int
}

func (c *steppedClock) Now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.now
}

func (c *steppedClock) Rings() <-chan struct{} { return c.rings }
func (c *steppedClock) SetAlarm(at time.Time)  { c.change(&c.alarm, at) }

func (c *steppedClock) change(field *time.Time, to time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.now
	if *field = to; !c.alarm.IsZero() && (!c.alarm.After(c.now) || c.now.Before(before)) {
		c.alarm = time.Time{}
		c.rung++
		select {
		case c.rings <- struct{}{}:
		default:
		}
	}
}

// bed is a scheduler whose runs last until the test ends them.
type bed struct {
	*Scheduler
	t     *testing.T
	dir   string
	clock *steppedClock
	log   bytes.Buffer
	stop  func()

	guard   sync.Mutex
	started []string
	ends    map[string]chan Outcome
}

func roomy() Limits { return Limits{PerOwner: 100, Running: 100, RunningPerOwner: 100} }

// inBed runs test in a bubble, where synctest.Wait returns once the scheduler has done all that it will.
func inBed(t *testing.T, test func(*testing.T, *bed)) {
	synctest.Test(t, func(t *testing.T) { test(t, startBed(t, t.TempDir(), "2026-01-05T12:00Z", roomy())) })
}

func startBed(t *testing.T, dir, now string, limits Limits) *bed {
	b := &bed{t: t, dir: dir, clock: &steppedClock{now: at(now), rings: make(chan struct{}, 1)}, ends: map[string]chan Outcome{}}
	var err error
	b.Scheduler, err = Open(dir, b.clock, slog.New(slog.NewTextHandler(&b.log, nil)))
	check(t, err)
	b.Start(b, limits)
	b.stop = sync.OnceFunc(func() {
		wait := b.Stop()
		synctest.Wait()
		for _, end := range b.ends {
			close(end)
		}
		wait()
	})
	t.Cleanup(b.stop)
	synctest.Wait()
	return b
}

// crash returns a scheduler that finds the disk as it is at this moment.
func (b *bed) crash(now string) *bed {
	dir := b.t.TempDir()
	check(b.t, os.CopyFS(dir, os.DirFS(b.dir)))
	b.stop()
	return startBed(b.t, dir, now, roomy())
}

func (b *bed) Run(ctx context.Context, d Definition, _ string) Outcome {
	return b.hold(ctx, d.Name, d.Name)
}

func (b *bed) Resume(ctx context.Context, d Definition, runID string) Outcome {
	return b.hold(ctx, d.Name, "resumed:"+runID)
}

func (b *bed) hold(ctx context.Context, name, entry string) Outcome {
	end := make(chan Outcome)
	b.guard.Lock()
	b.started, b.ends[name] = append(b.started, entry), end
	b.guard.Unlock()
	select {
	case outcome := <-end:
		return outcome
	case <-ctx.Done():
		return Outcome{Err: context.Cause(ctx)}
	}
}

func definition(uid uint32, name, cron string) Definition {
	return Definition{Name: name, Owner: Owner{UID: uid}, Cron: cron, TimeZone: "UTC", Enabled: true, Job: json.RawMessage("{}")}
}

func (b *bed) add(uid uint32, name, cron string) Key {
	b.t.Helper()
	_, err := b.Add(definition(uid, name, cron))
	check(b.t, err)
	return Key{uid, name}
}

func (b *bed) step(to string) *bed {
	b.clock.change(&b.clock.now, at(to))
	synctest.Wait()
	return b
}

func (b *bed) end(name string, outcome Outcome) *bed {
	synctest.Wait()
	b.ends[name] <- outcome
	synctest.Wait()
	return b
}

// starts wants exactly these runs to have started since it was last called.
func (b *bed) starts(names ...string) *bed {
	b.t.Helper()
	synctest.Wait()
	if slices.Sort(b.started); !slices.Equal(b.started, names) {
		b.t.Fatalf("at %v, started [%s], want %v", b.clock.Now(), strings.Join(b.started, " "), names)
	}
	b.started = nil
	return b
}

func (b *bed) info(key Key) Info {
	b.t.Helper()
	info, err := b.Get(key)
	check(b.t, err)
	return info
}
