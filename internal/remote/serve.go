package remote

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/remote/audit"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	headerTimeout  = 10 * time.Second
	maxHeaderBytes = 64 << 10
	// idleTimeout is longer than that of clients and load balancers, so that it is they who close.
	idleTimeout = 11 * time.Minute
	// endTimeout is how long a stream that is cut has to deliver what it has, and note how far that was.
	endTimeout = 4 * time.Second
)

// serveOptions is the flags of `cordon-api serve`.
type serveOptions struct {
	listen, keys, socket, domain string
	cert, certKey                string
	behindProxy                  bool
	baseImage                    string
	metrics, auditLog            string
	patience                     time.Duration
	connections                  int
	stopDelay, stopGrace         time.Duration
	fleet                        fleetOptions
}

func serveCommand() *cobra.Command {
	var o serveOptions
	cmd := &cobra.Command{
		Use: "serve", Short: "Serve E2B's API", Args: cobra.NoArgs,
		Long: "Serve E2B's API. It keeps nothing of its own, so it can be stopped and started at any time.\n" +
			"The keys and the certificate are read again when their files change. SIGHUP reopens the audit log.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
			defer stop()
			return serve(ctx, o, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)))
		},
	}
	keysFlag(cmd, &o.keys)
	flags := cmd.Flags()
	flags.StringVar(&o.listen, "listen", "127.0.0.1:3000", "the `ADDR:PORT` to serve on; any but loopback needs --tls-cert or --behind-tls-proxy")
	flags.StringVar(&o.socket, "socket", "", "the supervisor's socket, a `PATH` (default $CORDON_SOCKET, or "+client.DefaultSocket+")")
	flags.StringVar(&o.domain, "domain", "", "serve each sandbox's ports at PORT-ID.`DOMAIN`, for which you have wildcard DNS")
	flags.StringVar(&o.baseImage, "base-image", "", "make the template base this `IMAGE`, a reference or an absolute path (default: the host's own programs)")
	flags.StringVar(&o.cert, "tls-cert", "", "a PEM `FILE` with the server's certificate and its chain")
	flags.StringVar(&o.certKey, "tls-key", "", "a PEM `FILE` with the certificate's private key")
	flags.BoolVar(&o.behindProxy, "behind-tls-proxy", false, "a proxy ends TLS, and only it can reach the address")
	flags.StringVar(&o.metrics, "metrics", "", "serve Prometheus metrics, to anybody, at /metrics on `ADDR:PORT`")
	flags.StringVar(&o.auditLog, "audit-log", "", "append a line of JSON for each request to `FILE` (default: the log)")
	flags.DurationVar(&o.patience, "client-timeout", time.Minute, "cut off a client that sends or takes no byte of a body for this `DURATION`")
	flags.IntVar(&o.connections, "max-connections", 4096, "the most connections at once; at that `NUMBER`, the longest idle makes way")
	flags.DurationVar(&o.stopDelay, "stop-delay", 0, "after SIGTERM, serve for this `DURATION` and ask each client to reconnect, while a load balancer catches up")
	flags.DurationVar(&o.stopGrace, "stop-grace", 3*time.Second, "then give requests this `DURATION` to end; streams that are cut leave their commands running")
	o.fleet.addFlags(cmd)
	cmd.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	return cmd
}

func serve(ctx context.Context, o serveOptions, log *slog.Logger) (err error) {
	if o.patience <= 0 || o.connections <= 0 {
		return errors.New("--client-timeout and --max-connections must be above zero")
	}
	n := &node.Node{Log: log, Tag: o.fleet.tag()}
	if o.domain != "" {
		if n.Domain, err = policy.ParseName(o.domain); err != nil {
			return fmt.Errorf("--domain: %w", err)
		}
	}
	if n.Keys, err = keys.Open(o.keys, log); err != nil {
		return fmt.Errorf("%w; `cordon-api keys add NAME --keys %s` makes a key", err, o.keys)
	}
	front := newServer(log)
	listener, err := listen(o, front, log)
	if err != nil {
		return err
	}
	defer listener.Close()
	if n.Client, err = client.New(o.socket); err != nil {
		return err
	}
	defer n.Client.Close()
	if _, err := n.All(ctx); err != nil {
		return err
	}
	trail, err := audit.Open(o.auditLog, log)
	if err != nil {
		return fmt.Errorf("--audit-log: %w", err)
	}
	defer trail.Close()
	handler, closeRoutes, err := routes(ctx, n, o)
	if err != nil {
		return err
	}
	defer closeRoutes()
	meters := audit.NewMetrics(n)
	observe := func(next http.Handler) http.Handler {
		return web.Observe(next, o.patience, func(r *http.Request, note *web.Note, took time.Duration) {
			trail.Record(r, note, took)
			meters.Record(r, note, took)
		})
	}

	signalled := ctx
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	context.AfterFunc(signalled, func() { time.AfterFunc(o.stopDelay, stop) })
	group, ctx := errgroup.WithContext(ctx)
	handler, leave, err := join(ctx, group, n, o, handler, observe)
	if err != nil {
		return err
	}
	defer leave()
	front.Handler = lastOnConnectionAfter(signalled, observe(handler))
	if o.metrics != "" {
		metricsListener, err := net.Listen("tcp", o.metrics)
		if err != nil {
			return fmt.Errorf("--metrics: %w", err)
		}
		server := newServer(log)
		server.Handler, server.ReadTimeout, server.WriteTimeout = meters.Handler(), o.patience, o.patience
		group.Go(func() error {
			return serveUntil(ctx, server, web.LimitConnections(server, metricsListener, 64), o.stopGrace)
		})
	}
	group.Go(func() error { n.Run(ctx); return nil })
	group.Go(func() error { trail.ReopenOnHangUp(ctx); return nil })
	group.Go(func() error { return serveUntil(ctx, front, listener, o.stopGrace) })
	log.Info("serving", "address", listener.Addr().String(), "tls", front.TLSConfig != nil)
	return group.Wait()
}

// lastOnConnectionAfter has each request end its connection once ctx has ended. To close an idle one
// instead would race with the client's next request.
func lastOnConnectionAfter(ctx context.Context, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if ctx.Err() != nil && r.Header.Get("Upgrade") == "" {
			w.Header().Set("Connection", "close")
		}
		next.ServeHTTP(w, r)
	})
}

func newServer(log *slog.Logger) *http.Server {
	return &http.Server{
		ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		// Anybody can cause these, as with a failed handshake.
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
}

func serveUntil(ctx context.Context, server *http.Server, listener net.Listener, stopGrace time.Duration) error {
	requests, endRequests := context.WithCancelCause(context.Background())
	defer endRequests(nil)
	server.BaseContext = func(net.Listener) context.Context { return requests }
	failed := make(chan error, 1)
	go func() {
		if server.TLSConfig != nil {
			failed <- server.ServeTLS(listener, "", "")
		} else {
			failed <- server.Serve(listener)
		}
	}()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	defer time.AfterFunc(stopGrace, func() { endRequests(web.ErrStopping) }).Stop()
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopGrace+endTimeout)
	defer cancel()
	_ = server.Shutdown(grace) // Close ends what is left.
	_ = server.Close()
	if err := <-failed; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
