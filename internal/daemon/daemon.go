// Package daemon starts and stops the supervisor: it locks the state directory, binds the
// socket, handles signals and connects the other packages. It runs as root.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"os/signal"
	"runtime/debug"
	"sync"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/cordon/cordon/internal/daemon/metrics"
	"github.com/cordon/cordon/internal/daemon/server"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/version"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/sandbox/host"
)

const (
	teardownTimeout = time.Minute
	drainTimeout    = 2 * time.Second
)

// Options are the supervisor's flags.
type Options struct {
	Socket string
	// SocketGroup is a name or a number, or empty for root's group.
	SocketGroup string
	StateDir    string
	// Config is empty for the defaults.
	Config string
	// Keep leaves the sandboxes to the next supervisor at SIGTERM and SIGINT.
	Keep bool
	// The next four are as in sandbox.Options.
	Cgroup          string
	Transient       bool
	ReturnGrace     time.Duration
	TeardownTimeout time.Duration
	// Ready, if not nil, is called once the socket takes calls and signals are caught.
	Ready func()
}

// Run serves until SIGTERM or SIGINT, and then tears every sandbox down, unless
// opts.Keep is set: then it returns with everything still running, and the
// process must exit. SIGUSR1 always tears down. SIGHUP reloads the config.
func Run(opts Options, log *slog.Logger) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("the supervisor must run as root, since it makes namespaces and cgroups; start it with sudo")
	}
	// The caller's umask must not change the modes of files, here or in children.
	syscall.Umask(0o022)
	// Callers can hold threads in the kernel, within their quotas. At the runtime's
	// own limit, the supervisor would crash.
	debug.SetMaxThreads(math.MaxInt32)
	// Signals are caught before anything is created, so that no signal can skip its removal.
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGUSR1, syscall.SIGHUP)
	defer signal.Stop(signals)
	// Losing the reader of the log must not end every sandbox.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	cfg, err := loadConfig(opts.Config)
	if err != nil {
		return err
	}
	state, err := lockState(opts.StateDir, append(cfg.Files(), opts.Config, opts.Socket)...)
	if err != nil {
		return fmt.Errorf("--state-dir: %w", err)
	}
	var scheduled *schedules
	if !opts.Transient {
		if scheduled, err = openSchedules(state.dir, log); err != nil {
			return errors.Join(err, state.Close())
		}
	}
	// The socket is bound before the adoption, so that a bad flag costs no sandbox.
	socket, err := bind(opts.Socket, opts.SocketGroup)
	if err != nil {
		return errors.Join(err, state.Close())
	}
	manager, err := sandbox.NewManager(sandbox.Options{
		Options:     host.Options{Instance: state.instance, StateDir: state.dir, Cgroup: opts.Cgroup, Transient: opts.Transient},
		ReturnGrace: opts.ReturnGrace, TeardownTimeout: opts.TeardownTimeout,
	}, cfg, log)
	if err != nil {
		return errors.Join(err, socket.abandon(), state.Close())
	}
	// Listening starts after the adoption. A workload that it has just killed could otherwise
	// have left a call in the queue, from a namespace that is not known to be a sandbox's.
	listener, err := socket.listen()
	if err != nil {
		return fmt.Errorf("--socket: %w", err)
	}
	srv := server.New(manager, log)
	scheduled.start(manager, srv, socket.path)
	var background sync.WaitGroup
	keep := opts.Keep
	defer func() {
		awaitRuns := scheduled.stop()
		// With keep, the supervisor cleans nothing up, exactly as if it had been killed.
		// The state directory stays locked until the process exits.
		if !keep {
			err = errors.Join(err, stop(manager, srv, awaitRuns))
			background.Wait()
			_ = state.Close()
		}
	}()

	endpoint := metrics.NewEndpoint(manager, log)
	defer endpoint.Close()
	// Transient supervisors may share a config, but cannot share its port.
	if !opts.Transient {
		endpoint.Apply(cfg.Metrics)
	}

	failed := make(chan error, 1)
	background.Go(func() { failed <- srv.Serve(listener) })
	// The audit log scans every sandbox at each event, so it starts only once a config asks for it.
	audit := sync.OnceFunc(func() { background.Go(func() { _ = srv.Audit(context.Background()) }) })
	log.Info("serving", "socket", opts.Socket, "version", version.String(), "cgroups", manager.CgroupLayout())
	if opts.Ready != nil {
		opts.Ready()
	}
	for {
		if manager.Config().AuditLog != "" {
			audit()
		}
		select {
		case err := <-failed:
			return fmt.Errorf("serve: %w", err)
		case sig := <-signals:
			if sig != syscall.SIGHUP {
				keep = keep && sig != syscall.SIGUSR1
				log.Info("stopping", "signal", sig.String(), "keep", keep)
				return nil
			}
			reload(manager, scheduled, opts.Config, log)
			endpoint.Apply(manager.Config().Metrics)
		}
	}
}

func loadConfig(path string) (*config.Config, error) {
	cfg, err := config.Load(path)
	if err != nil {
		return nil, fmt.Errorf("--config: %w", err)
	}
	if cfg.AuditLog == "" {
		return cfg, nil
	}
	file, err := server.OpenAudit(cfg.AuditLog)
	if err != nil {
		return nil, fmt.Errorf("--config: %s: audit_log: %w", path, err)
	}
	return cfg, file.Close()
}

func reload(manager *sandbox.Manager, scheduled *schedules, path string, log *slog.Logger) {
	cfg, err := loadConfig(path)
	if err != nil {
		log.Error("the config was not reloaded; the old one stays in force", "error", err)
		return
	}
	manager.Reload(context.Background(), cfg)
	scheduled.apply(cfg)
	log.Info("reloaded the config")
}

// stop ends the sandboxes before the calls, so that each running command's
// caller is told how it ended.
func stop(manager *sandbox.Manager, srv *server.Server, awaitRuns func()) error {
	ctx, cancel := context.WithTimeout(context.Background(), teardownTimeout)
	defer cancel()
	err := manager.Shutdown(ctx)
	// The run of a sandbox that would not end is left to the next supervisor.
	if err == nil {
		awaitRuns()
	}
	ctx, cancel = context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	srv.Stop(ctx)
	return err
}

// NotifySystemd returns an Options.Ready for a unit of Type=notify. Anywhere else it does nothing.
func NotifySystemd(log *slog.Logger) func() {
	return func() {
		if _, err := systemd.SdNotify(false, systemd.SdNotifyReady); err != nil {
			log.Warn("cannot tell systemd that the supervisor is ready", "error", err)
		}
	}
}
