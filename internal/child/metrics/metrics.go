// Package metrics is the child that serves Prometheus metrics over HTTP. It starts as
// root and confines itself before it accepts a connection: it has no privilege, an empty
// root directory, and no way to open a file or a socket. The supervisor gives it the
// listener and the figures.
package metrics

import (
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/metricsmsg"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// Limits on what an unauthenticated client can consume.
const (
	maxConnections = 32
	maxHeaderBytes = 8 << 10
	requestTimeout = 10 * time.Second
)

func init() { reexec.Main(metricsmsg.Role, run) }

func run(supervisor *ipc.Conn) error {
	var setup metricsmsg.Setup
	files, err := supervisor.Recv(&setup)
	if err != nil {
		return err
	}
	listener, err := net.FileListener(files.Get(setup.Listener))
	if err != nil {
		return err
	}
	ipc.CloseAll(files)
	if err := harden.Confine(harden.Confinement{
		User: account.User{UID: setup.ID, GID: setup.ID}, Umask: 0o077, Root: harden.EmptyRoot{}.Enter, Filter: setup.Filter,
	}); err != nil {
		return err
	}

	handler := &handler{supervisor: supervisor, snapshots: make(chan metricsmsg.Snapshot, 1)}
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", handler)
	server := &http.Server{
		Handler: routes, ReadTimeout: requestTimeout, WriteTimeout: requestTimeout, MaxHeaderBytes: maxHeaderBytes,
		// The supervisor takes any text on stderr for a failure.
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelDebug),
	}
	// With keep-alives, a few idle clients would hold every connection.
	server.SetKeepAlivesEnabled(false)
	failed := make(chan error, 2)
	go func() { failed <- server.Serve(netutil.LimitListener(listener, maxConnections)) }()
	go func() { failed <- handler.receive() }()
	return <-failed
}

// handler serves the latest snapshot, and asks the supervisor for another when that one has expired.
type handler struct {
	supervisor *ipc.Conn
	snapshots  chan metricsmsg.Snapshot

	mu      sync.Mutex
	page    page
	expires time.Time
}

// receive reads snapshots until the supervisor has gone. It also reads between requests,
// so that the child ends with the supervisor and frees the port for the next one.
func (h *handler) receive() error {
	for {
		var snapshot metricsmsg.Snapshot
		if _, err := h.supervisor.Recv(&snapshot); err != nil {
			return err
		}
		h.snapshots <- snapshot
	}
}

func (h *handler) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	page, err := h.current()
	if err != nil {
		http.Error(w, "the supervisor has gone", http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", contentType)
	_, _ = w.Write(page) // A failure means that the scraper has gone.
}

func (h *handler) current() (page, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if time.Now().After(h.expires) {
		if err := h.supervisor.Send(metricsmsg.Request{}); err != nil {
			return nil, err
		}
		h.page = format(<-h.snapshots)
		h.expires = time.Now().Add(metricsmsg.Interval)
	}
	return h.page, nil
}
