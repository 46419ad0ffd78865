// Package metrics gathers the figures for Prometheus, and runs the unprivileged child
// that serves them over HTTP. It runs in the supervisor, as root, and binds the port
// but never reads from it.
//
// A scraper is not identified, so there are only sums over all callers: no host,
// name, label, id or uid.
package metrics

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/jpillora/backoff"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/metricsmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/seccomp"
)

// maxMessageBytes is room for a Request, or for the text of the child's failure.
const maxMessageBytes = 1 << 10

// Endpoint is the listener that the config asks for, if any. One goroutine owns it.
type Endpoint struct {
	manager *sandbox.Manager
	log     *slog.Logger
	address config.Address
	stop    func()
}

// NewEndpoint returns an endpoint that is off.
func NewEndpoint(manager *sandbox.Manager, log *slog.Logger) *Endpoint {
	return &Endpoint{manager: manager, log: log, stop: func() {}}
}

// Apply turns the endpoint on or off, or moves it. A failure is only logged:
// any user can take a port, and must not keep the supervisor from starting by that.
func (e *Endpoint) Apply(cfg config.Metrics) {
	if cfg.Listen == e.address {
		return
	}
	// The old listener closes first, since the new address may overlap its own.
	e.Close()
	address := netip.AddrPort(cfg.Listen)
	if !address.IsValid() {
		return
	}
	listener, bound, err := listen(address)
	if err != nil {
		e.log.Error("metrics are off until the next reload", "error", err)
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	c := newCollector(ctx, e.manager)
	var running sync.WaitGroup
	running.Go(func() { c.watch(ctx) })
	running.Go(func() { e.keepChildRunning(ctx, listener, c) })
	e.address, e.stop = cfg.Listen, func() {
		cancel()
		running.Wait()
		_ = listener.Close() // A listener buffers nothing.
	}
	e.log.Info("metrics are on", "url", "http://"+bound.String()+"/metrics")
}

// Close turns the endpoint off.
func (e *Endpoint) Close() {
	e.stop()
	e.address, e.stop = config.Address{}, func() {}
}

func listen(address netip.AddrPort) (*os.File, net.Addr, error) {
	network := "tcp"
	if address.Addr().Is4() {
		// With "tcp", 0.0.0.0 would open every IPv6 address too, which a firewall may not cover.
		network = "tcp4"
	}
	listener, err := net.ListenTCP(network, net.TCPAddrFromAddrPort(address))
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	file, err := listener.File()
	return file, listener.Addr(), err
}

// keepChildRunning starts the child, and again whenever it ends, until ctx does.
// Meanwhile connections wait in the listener's queue.
func (e *Endpoint) keepChildRunning(ctx context.Context, listener *os.File, c *collector) {
	retry := backoff.Backoff{Min: 100 * time.Millisecond, Max: 30 * time.Second}
	for ctx.Err() == nil {
		started := time.Now()
		if err := runChild(ctx, listener, c); ctx.Err() == nil {
			e.log.Error("the metrics server has ended; starting another", "error", err)
		}
		if time.Since(started) > retry.Max {
			retry.Reset()
		}
		sleep(ctx, retry.Duration())
	}
}

// runChild starts one child and answers its requests, until it fails or ctx ends.
func runChild(ctx context.Context, listener *os.File, c *collector) error {
	filter, err := seccomp.Metrics()
	if err != nil {
		return err
	}
	child, err := reexec.Start(metricsmsg.Role, reexec.Options{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWIPC, Limits: ipc.Limits{Bytes: maxMessageBytes},
	})
	if err != nil {
		return err
	}
	defer child.Stop() //nolint:errcheck // The connection's error says why the child ended.
	defer context.AfterFunc(ctx, child.Kill)()
	// No account and no workload has InitID, so none of them can signal the child.
	var files ipc.Files
	setup := metricsmsg.Setup{ID: account.InitID, Filter: filter, Listener: files.Add(listener)}
	if err := child.Conn.Send(setup, files...); err != nil {
		return err
	}
	for {
		if _, err := child.Conn.Recv(&metricsmsg.Request{}); err != nil {
			return err
		}
		if err := child.Conn.Send(c.snapshot(ctx)); err != nil {
			return err
		}
		sleep(ctx, metricsmsg.Interval)
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
