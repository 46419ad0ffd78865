// Package guest is PID 1 in a gVisor sandbox. It starts commands, owns their pipes and terminals, and
// relays the sandbox's loopback. It is root to gVisor's kernel, and has no right on the host that the sandbox lacks.
//
// Its only link to the host is the socket on its stdin, and all its other descriptors are gVisor's own, so a
// checkpoint holds all of its state. A workload cannot take that socket without CAP_SYS_PTRACE. One that does
// can lie about its own sandbox, and no more: the bridge and the supervisor trust nothing that comes from here.
package guest

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/signal"
	"path"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
	"github.com/cordon/cordon/internal/child/teller"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

func init() {
	if len(os.Args) != 1 || os.Args[0] != guestmsg.Role {
		return
	}
	if err := run(); !errors.Is(err, io.EOF) {
		fmt.Fprintf(os.Stderr, "%s: %v\n", guestmsg.Role, err)
		os.Exit(1)
	}
	os.Exit(0)
}

type guest struct {
	// setup and what follows it are set by the first Configure.
	setup   guestmsg.Setup
	groups  *groups
	spawner *spawner
	// links and addresses count those that the kernel has booted with.
	links, addresses int
	// emptyNetworks has the names of the network namespaces that were not set up at the last survey.
	emptyNetworks sync.Map
	// staged has the writable paths of the Staged mounts.
	staged      []string
	relays      relays
	memoryBytes atomic.Uint64
	// teller is made by the first refusal.
	teller *teller.Teller

	mu sync.Mutex
	// host is the current session's.
	host *mux.Messages
	jobs map[uint64]*job
}

func run() error {
	if os.Getpid() != 1 {
		return errors.New("not started by a supervisor")
	}
	// gVisor does not shield PID 1 from signals. They are caught, since commands would inherit their being ignored.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGABRT, unix.SIGPIPE, unix.SIGTSTP)
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return err
	}
	unix.Umask(0o022)
	g := &guest{jobs: map[uint64]*job{}}
	var serving sync.Mutex
	// The supervisor made the socket non-blocking, so it is in the poller.
	return mux.Accept(os.Stdin, func(session *mux.Session) {
		go func() {
			// The requests that came before a checkpoint are carried out first.
			serving.Lock()
			defer serving.Unlock()
			g.serve(session)
		}()
	})
}

// serve handles a session's requests in order, and waits for none.
func (g *guest) serve(session *mux.Session) {
	host := session.Messages()
	g.mu.Lock()
	g.host = host
	g.mu.Unlock()
	g.relays.dropPending()
	for {
		var req guestmsg.Request
		if host.Receive(&req, math.MaxUint32) != nil {
			return
		}
		var channels [3]*mux.Channel
		for i, id := range req.Channels {
			if id != 0 {
				channels[i] = session.Channel(id)
			}
		}
		g.handle(host, &req, channels)
	}
}

// report sends a report to the current bridge.
func (g *guest) report(r guestmsg.Report) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.host.Send(r)
}

func (g *guest) handle(host *mux.Messages, req *guestmsg.Request, channels [3]*mux.Channel) {
	answer := guestmsg.Report{Kind: guestmsg.Done, ID: req.Call}
	done := func(err error) {
		if err != nil {
			answer.Text = initmsg.Shorten(err.Error())
			closeAll(channels)
		}
		host.Send(answer)
	}
	if g.spawner == nil && req.Op != guestmsg.Prepare && req.Op != guestmsg.Configure {
		done(errors.New("the guest is not set up"))
		return
	}
	switch req.Op {
	case guestmsg.Prepare:
		done(g.prepare())
	case guestmsg.Configure:
		done(g.configure(req.Setup))
	case guestmsg.Start:
		g.start(host, req, channels)
	case guestmsg.Resume:
		g.resume(host, req, channels)
	case guestmsg.Signal:
		g.job(req.ID).signal(req.Signal)
	case guestmsg.Kill:
		g.job(req.ID).kill()
	case guestmsg.Resize:
		done(g.job(req.ID).resize(req.Size))
	case guestmsg.Forget:
		g.forget(func(id uint64) bool { return id == req.ID })
	case guestmsg.Retain:
		g.retain(req.IDs)
	case guestmsg.Terminate:
		go func() { done(g.terminate()) }()
	case guestmsg.Listen:
		taken, err := g.listen(req.Listen)
		answer.Numbers = taken
		done(err)
	case guestmsg.Claim:
		g.retain(req.IDs)
		for _, j := range g.allJobs() {
			answer.Numbers = append(answer.Numbers, j.id, j.streams.input.taken())
		}
		done(nil)
	case guestmsg.Count:
		answer.Numbers = []uint64{uint64(g.groups.usedPids())} //nolint:gosec // It is a count.
		done(nil)
	case guestmsg.Survey:
		go func() {
			if g.setup.Root.Image == nil {
				answer.Files = mappedFiles()
			}
			if g.hasOwnNetwork() {
				answer.Numbers = []uint64{guestmsg.OwnNetwork}
			}
			done(nil)
		}()
	case guestmsg.Dial:
		go dial(req.Port, channels[0], done)
	case guestmsg.Relay, guestmsg.Answer:
		g.relays.answered(req, channels[0])
	case guestmsg.Helper:
		go g.runHelper(req, channels, done)
	case guestmsg.Tell:
		g.tell(req.Refusal, done)
	default:
		done(fmt.Errorf("the guest cannot %q", req.Op))
	}
}

func closeAll(channels [3]*mux.Channel) {
	for _, c := range channels {
		c.Close()
	}
}

// prepare does the part of the set-up that depends on no sandbox, once.
func (g *guest) prepare() (err error) {
	if g.groups != nil {
		return nil
	}
	if g.groups, err = newGroups(); err != nil {
		return fmt.Errorf("make the commands' cgroups: %w", err)
	}
	g.links, g.addresses = networkParts()
	return os.Symlink(guestmsg.Binary, runscmsg.Dockerd)
}

func (g *guest) configure(setup *guestmsg.Setup) (err error) {
	if g.spawner == nil {
		g.setup = *setup
		if err := g.prepare(); err != nil {
			return err
		}
		if err := enterRoot(setup); err != nil {
			return err
		}
		if g.staged, err = showStaged(&setup.Root); err != nil {
			return err
		}
		// An image's workload owns /, and could otherwise move the guest's program aside and put its own there.
		if run := path.Dir(rootplan.RunDir); setup.Root.Image != nil {
			if err := unix.Mount(run, run, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
				return fmt.Errorf("fix %s in place: %w", run, err)
			}
		}
		if g.spawner, err = newSpawner(setup); err != nil {
			return err
		}
		go g.watchMemory()
	}
	g.memoryBytes.Store(setup.MemoryBytes)
	if err := errors.Join(g.groups.limit(setup.Pids), g.spawner.showCPUs(setup.CPUs)); err != nil {
		return err
	}
	if setup.Hostname != "" {
		if err := unix.Sethostname([]byte(setup.Hostname)); err != nil {
			return os.NewSyscallError("sethostname", err)
		}
	}
	taken, err := g.listen(setup.Listen)
	if len(taken) > 0 {
		return fmt.Errorf("port %d of the sandbox's loopback is in use", taken[0])
	}
	return err
}

// tell writes a refusal to the stderr of the process that was refused.
func (g *guest) tell(r initmsg.Refusal, done func(error)) {
	if g.teller == nil {
		g.teller = teller.New()
		go g.teller.Serve()
	}
	told, telling, err := os.Pipe()
	if err != nil {
		done(err)
		return
	}
	g.teller.Tell(r, []*os.File{telling})
	go func() {
		_, _ = told.Read(make([]byte, 1)) // It ends when the teller closes its end.
		done(told.Close())
	}()
}
