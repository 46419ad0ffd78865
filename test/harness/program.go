package harness

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/world"
)

// Program is the body of a main function that uses the harness outside go test.
// It enters a world, calls run, and exits with 1 if run failed or was skipped.
// SIGINT and SIGTERM end t's context, so that the clean-ups still happen.
func Program(name string, run func(t testing.TB)) {
	prepareCgroups()
	w, err := world.Enter()
	if err == nil {
		_, err = install(w)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		os.Exit(1)
	}
	ctx, cancel := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	p := &program{name: name, ctx: ctx}
	if p.run(run, cancel); p.Failed() {
		os.Exit(1)
	}
	os.Exit(0)
}

// Scope gives a Program the equivalent of a subtest: the clean-ups that run registers
// are called before Scope returns.
func Scope(t testing.TB, run func(t testing.TB)) {
	ctx, cancel := context.WithCancel(t.Context())
	p := &program{name: t.Name(), ctx: ctx}
	if p.run(run, cancel); p.Failed() {
		t.Fatal("stopped after that failure")
	}
}

func (p *program) run(body func(t testing.TB), cancel context.CancelFunc) {
	runInGoroutine(func() { body(p) })
	cancel()
	for cleanup := p.nextCleanup(); cleanup != nil; cleanup = p.nextCleanup() {
		runInGoroutine(cleanup)
	}
}

// runInGoroutine calls f on a new goroutine and waits, so that a Fatal in f ends only
// f.
func runInGoroutine(f func()) {
	var done sync.WaitGroup
	done.Go(f)
	done.Wait()
}

// program implements the methods of testing.TB that the harness and testenv use. The
// embedded interface is nil, so any other method panics.
type program struct {
	testing.TB
	name   string
	ctx    context.Context
	failed atomic.Bool

	mu       sync.Mutex
	cleanups []func()
}

func (p *program) Helper()                  {}
func (p *program) Name() string             { return p.name }
func (p *program) Context() context.Context { return p.ctx }
func (p *program) Failed() bool             { return p.failed.Load() }

func (p *program) Log(args ...any)   { fmt.Fprint(os.Stderr, p.name, ": ", fmt.Sprintln(args...)) }
func (p *program) Error(args ...any) { p.Log(args...); p.failed.Store(true) }
func (p *program) Fatal(args ...any) { p.Error(args...); runtime.Goexit() }
func (p *program) Skip(args ...any)  { p.Fatal(args...) }

func (p *program) Logf(format string, args ...any)   { p.Log(fmt.Sprintf(format, args...)) }
func (p *program) Errorf(format string, args ...any) { p.Error(fmt.Sprintf(format, args...)) }
func (p *program) Fatalf(format string, args ...any) { p.Fatal(fmt.Sprintf(format, args...)) }

func (p *program) Cleanup(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, f)
}

func (p *program) nextCleanup() func() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.cleanups) == 0 {
		return nil
	}
	last := p.cleanups[len(p.cleanups)-1]
	p.cleanups = p.cleanups[:len(p.cleanups)-1]
	return last
}
