package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/network"
	"github.com/cordon/cordon/internal/sandbox/state"
)

// machine stands in for the kernel. It is a back end and a maker of networks that
// need no root, and it outlives the supervisors that a test starts on it.
type machine struct {
	t        *testing.T
	stateDir string

	mu sync.Mutex
	// calls are the steps so far, and hooks decide what a step does.
	calls     []string
	hooks     map[string]func() error
	instances map[string]*fakeInstance
}

func newMachine(t *testing.T) *machine {
	return &machine{t: t, stateDir: t.TempDir(), hooks: map[string]func() error{}, instances: map[string]*fakeInstance{}}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// me is the caller. As root, a test is an ordinary user.
func me() caller.Identity {
	if os.Getuid() == 0 {
		return caller.Identity{UID: 41001, GID: 41001}
	}
	return caller.Identity{UID: uint32(os.Getuid()), GID: uint32(os.Getgid())}
}

// open returns a Manager with a real keeper and state directory, which has yet to look at them.
func (k *machine) open(configText string) *Manager {
	k.t.Helper()
	cfg, err := config.Parse([]byte(configText))
	must(k.t, err)
	m := newManager(Options{}, cfg, slog.New(slog.DiscardHandler))
	m.host.Records, err = state.Open(k.stateDir)
	must(k.t, err)
	m.host.Keeper, err = keeper.Open(m.host.Records.Dir(), keeper.Options{})
	must(k.t, err)
	maker := func(step string) func(egress.Config) (network.Network, error) {
		return func(egress.Config) (network.Network, error) {
			if err := k.call(step); err != nil {
				return nil, err
			}
			return fakeNetwork{machine: k}, nil
		}
	}
	m.backend, m.networks = k, network.Maker{New: maker("network.New"), Adopt: maker("network.Adopt")}
	return m
}

// start returns a Manager that has taken over what the last one left.
func (k *machine) start(configText string) *Manager {
	k.t.Helper()
	m := k.open(configText)
	must(k.t, m.takeOver(k.stateDir, func(func(string) bool) error { return nil }))
	k.t.Cleanup(func() {
		must(k.t, errors.Join(m.endAll(context.Background()), m.host.Keeper.Close()))
	})
	return m
}

// startDoomed is start for a Manager that die is to end as a kill would: what it does from
// then on reaches neither the keeper nor the machine.
func (k *machine) startDoomed() (m *Manager, die func()) {
	k.t.Helper()
	m = k.open("{}")
	must(k.t, m.takeOver(k.stateDir, func(func(string) bool) error { return nil }))
	return m, m.host.Keeper.Leave
}

func (k *machine) call(step string) error {
	k.mu.Lock()
	k.calls = append(k.calls, step)
	hook := k.hooks[step]
	k.mu.Unlock()
	if hook == nil {
		return nil
	}
	return hook()
}

// on sets what a step does. With nil, it succeeds.
func (k *machine) on(step string, hook func() error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.hooks[step] = hook
}

// take returns those of the steps so far that are among the given ones, and forgets all.
func (k *machine) take(among ...string) string {
	k.mu.Lock()
	defer k.mu.Unlock()
	calls := slices.DeleteFunc(k.calls, func(step string) bool { return !slices.Contains(among, step) })
	k.calls = nil
	return strings.Join(calls, " ")
}

func (k *machine) instance(id string) *fakeInstance {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.instances[id]
}

func (k *machine) New(backend.Request) backend.Instance {
	k.mu.Lock()
	defer k.mu.Unlock()
	i := &fakeInstance{machine: k, id: fmt.Sprintf("%016x", len(k.instances)+1)}
	i.alive, i.die = context.WithCancelCause(context.Background())
	k.instances[i.id] = i
	return i
}

// Restore returns a new handle, so that a dead supervisor's goroutines never hear of the instance again.
func (k *machine) Restore(id string, _ backend.Sandbox) (backend.Instance, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	i := &fakeInstance{machine: k, id: id}
	i.alive, i.die = context.WithCancelCause(context.Background())
	k.instances[id] = i
	return i, nil
}

func (k *machine) Reload() {}
func (k *machine) Close()  {}

// fakeInstance panics, through its nil Instance, on any call that these tests do not expect.
type fakeInstance struct {
	backend.Instance
	*machine
	id    string
	alive context.Context
	die   context.CancelCauseFunc
}

func (i *fakeInstance) ID() string                                   { return i.id }
func (i *fakeInstance) Return()                                      { _ = i.call("Return") }
func (i *fakeInstance) Start(backend.Sandbox, backend.Account) error { return i.call("Start") }
func (i *fakeInstance) Configure(*backend.Plan) error                { return i.call("Configure") }
func (i *fakeInstance) Connect(backend.Network) error                { return i.call("Connect") }
func (i *fakeInstance) Limit() error                                 { return i.call("Limit") }
func (i *fakeInstance) Ready(context.Context) error                  { return i.call("Ready") }
func (i *fakeInstance) Save() error                                  { return i.call("Save") }
func (i *fakeInstance) Adopt(context.Context, backend.Network) error { return i.call("Adopt") }
func (i *fakeInstance) Freeze(context.Context) error                 { return i.call("Freeze") }
func (i *fakeInstance) Thaw(context.Context) error                   { return i.call("Thaw") }
func (i *fakeInstance) KillAll(context.Context) error                { return i.call("KillAll") }
func (i *fakeInstance) Stop(context.Context) error                   { return i.call("Stop") }
func (i *fakeInstance) Release(context.Context) error                { return i.call("Release") }
func (i *fakeInstance) Destroy(context.Context) error                { return i.call("Destroy") }
func (i *fakeInstance) Kill(why error)                               { i.die(why) }
func (i *fakeInstance) Lost() <-chan struct{}                        { return i.alive.Done() }
func (i *fakeInstance) Err() error                                   { return context.Cause(i.alive) }
func (i *fakeInstance) MayBeUnconfined() bool                        { return i.call("MayBeUnconfined") != nil }
func (i *fakeInstance) NewFiles(string, int) []string                { return nil }
func (i *fakeInstance) OpenFiles() backend.Files                     { return fakeFiles{} }
func (i *fakeInstance) Ptmx() string                                 { return "" }
func (i *fakeInstance) Discard([]*os.File)                           {}

func (i *fakeInstance) Tell(_ initmsg.Refusal, done *os.File) { _ = done.Close() }

func (i *fakeInstance) Trust(context.Context, []byte, map[string]string) (map[string]string, error) {
	return nil, i.call("Trust")
}

func (i *fakeInstance) Inspect() (*backend.Confinement, []string, error) {
	var differences []string
	if err := i.call("Inspect"); err != nil {
		differences = append(differences, err.Error())
	}
	return &backend.Confinement{}, differences, nil
}

func (i *fakeInstance) NewProcess(uint64, backend.Timing) (backend.Process, error) {
	return &fakeProcess{instance: i}, i.call("NewProcess")
}

// Recall finds every process still running.
func (i *fakeInstance) Recall(_ context.Context, unfinished map[uint64]backend.Recalled) (map[uint64]backend.Process, error) {
	found := map[uint64]backend.Process{}
	for id := range unfinished {
		found[id] = &fakeProcess{instance: i, sleeps: true}
	}
	return found, i.call("Recall")
}

// fakeProcess is "sleep", which runs until it is killed, or prints its program's name and exits with 3.
type fakeProcess struct {
	instance *fakeInstance
	sleeps   bool
}

func (p *fakeProcess) Handle() backend.Handle               { return backend.Handle{} }
func (p *fakeProcess) Signal(unix.Signal)                   {}
func (p *fakeProcess) Usage() (backend.ProcessUsage, error) { return backend.ProcessUsage{}, nil }
func (p *fakeProcess) Release()                             {}

func (p *fakeProcess) Start(program initmsg.Program, stdio [3]*os.File) error {
	p.sleeps = string(program.Argv[0]) == "sleep"
	_, err := stdio[1].Write(program.Argv[0])
	return errors.Join(err, p.instance.call("process.Start"))
}

func (p *fakeProcess) Wait(ctx context.Context, started func(int)) (backend.Exit, error) {
	if started(2); !p.sleeps {
		return backend.Exit{Status: 3 << 8}, nil
	}
	select {
	case <-ctx.Done():
		return backend.Exit{}, context.Cause(ctx)
	case <-p.instance.Lost():
		return backend.Exit{}, p.instance.Err()
	}
}

type fakeFiles struct{ backend.Files }

func (fakeFiles) Close() {}

// fakeNetwork has seen 42 bytes refused.
type fakeNetwork struct {
	network.Network
	machine *machine
}

func (n fakeNetwork) Cookie() uint64                  { return 7 }
func (n fakeNetwork) Keep() error                     { return n.machine.call("network.Keep") }
func (n fakeNetwork) Close() error                    { return n.machine.call("network.Close") }
func (n fakeNetwork) Serve()                          {}
func (n fakeNetwork) Sync(context.Context)            {}
func (n fakeNetwork) Inspect() (egress.Report, error) { return egress.Report{}, nil }

func (n fakeNetwork) Counters() (egress.Counters, error) {
	return egress.Counters{RefusedBytes: 42}, nil
}

func (n fakeNetwork) SetOperator(context.Context, policy.Operator, *httpproxy.Proxy) error {
	return n.machine.call("network.SetOperator")
}
