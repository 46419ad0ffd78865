// Package guestproc is the supervisor's handle on a gVisor sandbox's guest, which is PID 1 inside, by way of
// the bridge, which holds the guest's stream. It runs as root. It receives bounded, typed reports, each on
// the socket of its own request, and no descriptor.
package guestproc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/seccomp"
)

const (
	bucketName = "bridge"
	// sendTimeout is how long the bridge may leave a message unread before it counts as dead.
	sendTimeout = 30 * time.Second
)

// Options say where the bridge runs.
type Options struct {
	// Stream is the bridge's end of the guest's stream.
	Stream *os.File
	User   account.User
	// Network is the namespace on whose loopback the gateway listens.
	Network   *os.File
	Placement cgroup.Placement
}

// Config describes the sandbox.
type Config struct {
	Setup guestmsg.Setup
	// Workspace is the directory that relative paths in the commands' variables start from.
	Workspace string
	// Notice tells the owner of something that is not as asked.
	Notice func(format string, args ...any)
}

// Guest is the handle. Its owner must call Stop.
type Guest struct {
	bridge *reexec.Process
	config Config
	sendMu sync.Mutex
	paused atomic.Bool
	died   atomic.Pointer[func() error]
	// trusting lets one Trust run at a time.
	trusting sync.Mutex
	// counting is held while the guest owes a count, and pids is its last one.
	counting sync.Mutex
	pids     atomic.Uint64

	// bucketMu orders Keep and Kill.
	bucketMu sync.Mutex
	bucket   *keeper.Bucket

	killOnce sync.Once
	lost     chan struct{}
	err      error
}

// kept is the value that the keeper stores with the bridge.
type kept struct {
	Version int `json:"version"`
}

func limits() ipc.Limits { return ipc.Limits{Bytes: guestmsg.MaxReportBytes} }

// NewStream returns the two ends of a guest's stream: the bridge's, and the guest's stdin.
func NewStream() (bridge, guest *os.File, _ error) { return socketPair(unix.SOCK_SEQPACKET) }

// Start starts a bridge. The options' files stay the caller's.
func Start(options Options) (*Guest, error) {
	filter, err := seccomp.Gateway()
	if err != nil {
		return nil, err
	}
	g := &Guest{lost: make(chan struct{})}
	g.bridge, err = reexec.Start(guestmsg.BridgeRole, reexec.Options{
		Env: []string{"GOMAXPROCS=1", "GOGC=50"}, Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC, Network: options.Network,
		CgroupDir: options.Placement.Dir, CgroupTasks: options.Placement.Tasks, Limits: limits(),
	})
	if err != nil {
		return nil, err
	}
	go g.watch()
	var files ipc.Files
	setup := guestmsg.BridgeSetup{User: options.User, Filter: filter, Stream: files.Add(options.Stream)}
	setup.User.RealUID = account.InitID
	_ = g.send(setup, files...) // If it fails the guest is lost, and its first call says why.
	return g, nil
}

// socketPair returns two non-blocking sockets.
func socketPair(kind int) (a, b *os.File, _ error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}

// watch waits for the bridge's end. It sends nothing on its own connection but the text of a crash.
func (g *Guest) watch() {
	_, err := g.bridge.Conn.Recv(&struct{}{})
	if err == nil {
		err = fmt.Errorf("%w: the bridge sent a message that answers no request", ipc.ErrProtocol)
	}
	g.Kill(err)
}

// Prepare waits until a guest that has no sandbox yet has done what it can ahead.
func (g *Guest) Prepare(ctx context.Context) error {
	_, err := g.call(ctx, guestmsg.Request{Op: guestmsg.Prepare})
	return err
}

// Configure sets the guest up, whether it is new or restored, and waits until commands can run. Init must have attached the root.
func (g *Guest) Configure(ctx context.Context, config Config) error {
	g.config = config
	_, err := g.call(ctx, guestmsg.Request{Op: guestmsg.Configure, Setup: &config.Setup})
	return err
}

// Alive reports whether the bridge runs, which it does as long as the guest.
func (g *Guest) Alive() bool { return g.bridge.Alive() }

// Keep hands the bridge to the keeper, so that it outlives the supervisor. Kill undoes that.
func (g *Guest) Keep(bucket *keeper.Bucket) error {
	g.bucketMu.Lock()
	defer g.bucketMu.Unlock()
	select {
	case <-g.lost:
		return g.err
	default:
		g.bucket = bucket
		return g.bridge.Keep(bucket, bucketName, kept{Version: guestmsg.Version})
	}
}

// Adopt returns the guest that an earlier supervisor kept, or backend.ErrDied.
func Adopt(bucket *keeper.Bucket, config Config) (*Guest, error) {
	var record kept
	bridge, err := reexec.Adopt(bucket, bucketName, &record, limits())
	if errors.Is(err, keeper.ErrNotFound) {
		return nil, backend.ErrDied
	} else if err != nil {
		return nil, err
	}
	g := &Guest{bridge: bridge, config: config, bucket: bucket, lost: make(chan struct{})}
	switch {
	case record.Version != guestmsg.Version:
		return nil, errors.Join(fmt.Errorf("its guest speaks version %d, which this release does not know", record.Version), g.Stop())
	case !bridge.Alive():
		return nil, errors.Join(backend.ErrDied, g.Stop())
	}
	go g.watch()
	return g, nil
}

// SetPaused says whether the guest is frozen, and so cannot be expected to answer.
func (g *Guest) SetPaused(paused bool) { g.paused.Store(paused) }

// ExplainDeath has why called for the Err of a guest that dies.
func (g *Guest) ExplainDeath(why func() error) { g.died.Store(&why) }

// Lost returns a channel that is closed once the guest or the bridge has died, or after Kill.
func (g *Guest) Lost() <-chan struct{} { return g.lost }

// Err waits until the guest is lost, and returns the reason.
func (g *Guest) Err() error {
	<-g.lost
	return g.err
}

// Kill kills the bridge. A guest that is well then exits. Unless it is lost already, why becomes its Err.
func (g *Guest) Kill(why error) {
	g.killOnce.Do(func() {
		if g.err = why; errors.Is(why, io.EOF) {
			g.err = backend.ErrDied
			if died := g.died.Load(); died != nil {
				g.err = (*died)()
			}
		}
		g.bridge.Kill()
		g.bucketMu.Lock()
		defer g.bucketMu.Unlock()
		if g.bucket != nil {
			g.bucket.Delete(bucketName)
		}
		_ = g.bridge.Conn.Close()
		close(g.lost)
	})
}

// Stop kills the bridge and waits until it has gone.
func (g *Guest) Stop() error {
	g.Kill(errors.New("the guest was stopped"))
	return g.bridge.Stop()
}

func (g *Guest) send(message any, files ...*os.File) error {
	g.sendMu.Lock()
	defer g.sendMu.Unlock()
	err := g.bridge.Conn.SetWriteDeadline(time.Now().Add(sendTimeout))
	if err == nil {
		err = g.bridge.Conn.Send(message, files...)
	}
	if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		return g.Err() // watch is about to learn why.
	} else if err != nil {
		g.Kill(fmt.Errorf("the bridge does not take requests: %w", err))
		return g.Err()
	}
	return nil
}

// ask sends a request with copies of its streams, and returns the connection on which its reports come, for the caller to close.
func (g *Guest) ask(req guestmsg.Request, streams ...*os.File) (*ipc.Conn, error) {
	ours, theirs, err := socketPair(unix.SOCK_SEQPACKET)
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	var files ipc.Files
	req.Reply = files.Add(theirs)
	for i, stream := range streams {
		req.Streams[i] = files.Add(stream)
	}
	if err := g.send(req, files...); err != nil {
		_ = ours.Close()
		return nil, err
	}
	return ipc.FromFile(ours, limits())
}

// receive returns a request's next report. If ctx ends first, the connection is of no further use.
func (g *Guest) receive(ctx context.Context, reports *ipc.Conn) (r guestmsg.Report, err error) {
	defer context.AfterFunc(ctx, func() { _ = reports.SetReadDeadline(time.Now()) })()
	switch _, err = reports.Recv(&r); {
	case err == nil:
		return r, nil
	case ctx.Err() != nil:
		return r, context.Cause(ctx)
	case errors.Is(err, io.EOF):
		// The bridge has exited, and its own connection has the reason.
		select {
		case <-g.lost:
		case <-time.After(time.Second):
		}
	}
	g.Kill(err)
	return r, g.Err()
}

// refusal is the guest's reason for failing a call.
type refusal string

func (r refusal) Error() string { return string(r) }

func (g *Guest) awaitDone(ctx context.Context, reports *ipc.Conn) (guestmsg.Report, error) {
	r, err := g.receive(ctx, reports)
	if err == nil && r.Text != "" {
		err = refusal(printable(r.Text))
	}
	return r, err
}

// call makes a call that is over when it is done.
func (g *Guest) call(ctx context.Context, req guestmsg.Request) (guestmsg.Report, error) {
	reports, err := g.ask(req)
	if err != nil {
		return guestmsg.Report{}, err
	}
	defer reports.Close()
	return g.awaitDone(ctx, reports)
}
