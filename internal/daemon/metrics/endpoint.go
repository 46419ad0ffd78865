// Package metrics serves Prometheus metrics. It runs in the supervisor, as root.
//
// A scraper is not identified, so there are only sums over all callers: no host,
// name, label, id or uid.
package metrics

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/sandbox"
)

// These bound what anybody who can reach the port costs the supervisor.
const (
	maxConnections = 32
	maxHeaderBytes = 8 << 10
	requestTimeout = 10 * time.Second
	pageLifetime   = time.Second
)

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
	// First, since the new address may overlap the old.
	e.Close()
	address := netip.AddrPort(cfg.Listen)
	if !address.IsValid() {
		return
	}
	network := "tcp"
	if address.Addr().Is4() {
		// Or 0.0.0.0 would open every IPv6 address too, which a firewall may not cover.
		network = "tcp4"
	}
	listener, err := net.Listen(network, address.String())
	if err != nil {
		e.log.Error("metrics are off until the next reload", "error", err)
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	c := newCollector(ctx, e.manager)
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", &cache{scrape: func() page { return c.scrape(ctx) }})
	server := &http.Server{
		Handler: routes, ReadTimeout: requestTimeout, WriteTimeout: requestTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog: slog.NewLogLogger(e.log.Handler(), slog.LevelDebug),
	}
	// Or a few idle clients would hold every connection.
	server.SetKeepAlivesEnabled(false)
	var running sync.WaitGroup
	running.Go(func() { c.watch(ctx) })
	running.Go(func() {
		if err := server.Serve(netutil.LimitListener(listener, maxConnections)); ctx.Err() == nil {
			e.log.Error("metrics are no longer served", "error", err)
		}
	})
	e.address, e.stop = cfg.Listen, func() {
		cancel()
		_ = server.Close() // Only closing the listener can fail.
		running.Wait()
	}
	e.log.Info("metrics are on", "url", "http://"+listener.Addr().String()+"/metrics")
}

// Close turns the endpoint off.
func (e *Endpoint) Close() {
	e.stop()
	e.address, e.stop = config.Address{}, func() {}
}

// cache lets requests share a scrape, which reads every sandbox's firewall.
type cache struct {
	scrape func() page

	mu    sync.Mutex
	page  page
	stale time.Time
}

func (c *cache) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", contentType)
	_, _ = w.Write(c.current()) // The scraper has gone.
}

func (c *cache) current() page {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Now().After(c.stale) {
		c.page = c.scrape()
		c.stale = time.Now().Add(pageLifetime)
	}
	return c.page
}
