// Package gatewayproc is the supervisor's handle on a sandbox's gateway process: it
// starts or adopts one, queues orders for it, and reads its requests.
//
// It runs as root, and treats the gateway as hostile. Every message is bounded and
// checked, and no call waits for the gateway without a bound.
package gatewayproc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/process/reexec"
)

const (
	// AckTimeout is the least time that a gateway has to apply an order.
	AckTimeout = time.Second
	// reapTimeout bounds the wait for a killed gateway on a caller's behalf.
	reapTimeout = 5 * time.Second

	// entry names the keeper's entry that holds the process and its record.
	entry = "gateway"
)

// ErrOtherVersion is Adopt's error for a gateway that speaks another protocol.
var ErrOtherVersion = errors.New("the gateway was of another release and was ended, and its connections with it")

// record is saved with a gateway's process.
type record struct {
	// Version is the gatewaymsg.Version that the gateway speaks.
	Version int `json:"version"`
	// TakesUpstreams is set for a gateway that obeys Order.Upstreams. A gateway of an earlier
	// release cannot change its upstreams, and Fixed records them.
	TakesUpstreams bool                  `json:"takesUpstreams,omitempty"`
	Fixed          *gatewaymsg.Upstreams `json:"fixed,omitempty"`
}

// A Gateway is one run of the gateway process. Its owner must call Run.
type Gateway struct {
	*Session
	process *reexec.Process
	fixed   *gatewaymsg.Upstreams // set if its upstreams cannot be changed
	reaped  chan struct{}
}

// Start starts a gateway in a cgroup, and saves it in b.
func Start(ctx context.Context, placement cgroup.Placement, setup gatewaymsg.Setup, meter *os.File, b *keeper.Bucket) (*Gateway, error) {
	process, err := reexec.Start(gatewaymsg.Role, reexec.Options{
		// Use one processor: waking a second thread costs more than the work that it would take
		// over.
		Env:         []string{"GOMAXPROCS=1"},
		Cloneflags:  unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		CgroupDir:   placement.Dir,
		CgroupTasks: placement.Tasks,
		Limits:      Limits(),
	})
	if err != nil {
		return nil, err
	}
	// The setup is sent before the process is saved, so an adopted gateway never lacks it.
	var files ipc.Files
	setup.Meter = files.Add(meter)
	sendControl(process, setup, files...)
	return connect(ctx, process, nil, b)
}

// Adopt returns the gateway that an earlier supervisor saved in b, or keeper.ErrNotFound.
// An old gateway whose record has no upstreams is assumed to use proxy.
func Adopt(ctx context.Context, proxy *httpproxy.Proxy, b *keeper.Bucket) (*Gateway, error) {
	var r record
	process, err := reexec.Adopt(b, entry, &r, Limits())
	if err != nil {
		return nil, err
	}
	if r.Version != gatewaymsg.Version {
		process.Kill()
		b.Delete(entry)
		return nil, cmp.Or(process.Stop(), ErrOtherVersion)
	}
	if !r.TakesUpstreams && r.Fixed == nil {
		r.Fixed = &gatewaymsg.Upstreams{Proxy: proxy}
	}
	return connect(ctx, process, r.Fixed, b)
}

// connect saves a gateway and opens a session with it. If it fails it stops the process.
func connect(ctx context.Context, process *reexec.Process, fixed *gatewaymsg.Upstreams, b *keeper.Bucket) (*Gateway, error) {
	var conn *ipc.Conn
	var peer *os.File
	err := process.Keep(b, entry, record{gatewaymsg.Version, fixed == nil, fixed})
	if err == nil {
		conn, peer, err = ipc.Pair(Limits())
	}
	if err != nil {
		b.Delete(entry)
		return nil, errors.Join(err, process.Stop())
	}
	defer peer.Close()
	sendControl(process, gatewaymsg.Greeting{}, peer)

	g := &Gateway{Session: NewSession(ctx, conn, b), process: process, fixed: fixed, reaped: make(chan struct{})}
	g.OnKill = func() {
		process.Kill()
		b.Delete(entry)
	}
	return g, nil
}

// sendControl writes to the control socket. If that fails the gateway is dead or stuck,
// and its session ends at once, so the error is left for Run to find.
func sendControl(process *reexec.Process, message any, files ...*os.File) {
	_ = process.Conn.SetWriteDeadline(time.Now().Add(AckTimeout))
	_ = process.Conn.Send(message, files...)
}

// PID returns the process's id.
func (g *Gateway) PID() int { return g.process.PID }

// SendUpstreams queues an order with the operator's proxy, and whether the broker is
// withdrawn. A gateway that cannot change these settings is killed if they differ from its
// own.
func (g *Gateway) SendUpstreams(u gatewaymsg.Upstreams) {
	if g.fixed == nil {
		g.Send(gatewaymsg.Order{Upstreams: &u})
	} else if !reflect.DeepEqual(*g.fixed, u) {
		g.Kill(errors.New("it was of an earlier release, and had to be replaced for the operator's new proxy or policy"))
	}
}

// RequireInspection kills a gateway of an earlier release, which can neither end TLS nor
// read a rule's method and path.
func (g *Gateway) RequireInspection() {
	if g.fixed != nil {
		g.Kill(errors.New("it was of an earlier release, and had to be replaced for a secret or a rule with a method or a path"))
	}
}

// AwaitAck returns when the gateway has acknowledged an order or is dead, which closes
// its connections just as well. It kills a gateway that takes longer than timeout.
func (g *Gateway) AwaitAck(acked <-chan struct{}, timeout time.Duration) {
	g.bucket.Sync() // before the timeout starts: an earlier order may be waiting for the keeper
	g.unpaced.Store(true)
	defer g.unpaced.Store(false)
	select {
	case <-acked:
		return
	case <-g.reaped:
		return
	case <-time.After(timeout):
	}
	g.Kill(errors.New("it did not apply a policy change in time"))
	select {
	case <-g.reaped:
	case <-time.After(reapTimeout):
	}
}

// Run serves the gateway until it ends, reaps it, and returns why it ended. It calls ended
// once the process is gone. No order may be queued after ended returns.
func (g *Gateway) Run(handle Handler, ended func()) error {
	g.workers.Go(g.writeOrders)
	g.Kill(g.readRequests(handle))
	status, waitErr := g.process.Wait()
	close(g.reaped)
	stderr := g.readStderr()
	ended()
	g.workers.Wait()
	for _, e := range g.take() {
		e.release()
	}

	cause := context.Cause(g.ctx)
	switch gone := errors.Is(cause, io.EOF) || errors.Is(cause, unix.EPIPE) || errors.Is(cause, unix.ECONNRESET); {
	case !gone:
		return cause
	case stderr != nil:
		return stderr
	case waitErr != nil:
		return waitErr
	case status.Signaled():
		return fmt.Errorf("it got %s", unix.SignalName(status.Signal()))
	default:
		return fmt.Errorf("it exited with status %d", status.ExitStatus())
	}
}

// readStderr closes the control socket of a gateway that has ended, and returns
// what it wrote there as its stderr, if anything.
func (g *Gateway) readStderr() error {
	defer g.process.Conn.Close()
	_ = g.process.Conn.SetReadDeadline(time.Now().Add(reapTimeout)) // it fails only once closed
	if _, err := g.process.Conn.Recv(new(gatewaymsg.Greeting)); errors.Is(err, ipc.ErrProtocol) {
		return err
	}
	return nil
}
