// Package daemon is the supervisor's own life: its state directory, its socket
// and its signals. It runs as root.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/cordon/cordon/internal/config"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/server"
	"github.com/cordon/cordon/internal/version"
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
	// Ready, if not nil, is called once the socket takes calls and signals are caught.
	Ready func()
}

// Run serves until SIGTERM or SIGINT, and then tears every sandbox down.
// SIGHUP reloads the config.
func Run(opts Options, log *slog.Logger) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("the supervisor must run as root, since it makes namespaces and cgroups; start it with sudo")
	}
	// Modes are chosen where files are made, and helpers inherit this.
	syscall.Umask(0o022)
	// Before anything is created, so that no signal can skip its removal.
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	defer signal.Stop(signals)
	// Losing the reader of the log must not end every sandbox.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	cfg, err := loadConfig(opts.Config)
	if err != nil {
		return err
	}
	state, err := lockState(opts.StateDir)
	if err != nil {
		return fmt.Errorf("--state-dir: %w", err)
	}
	defer state.Close()
	manager, err := sandbox.NewManager(state.instance, state.dir, cfg, log)
	if err != nil {
		return err
	}
	srv := server.New(manager, log)
	var background sync.WaitGroup
	defer func() {
		err = errors.Join(err, stop(manager, srv))
		background.Wait()
	}()

	listener, err := listen(opts.Socket, opts.SocketGroup)
	if err != nil {
		return err
	}
	failed := make(chan error, 1)
	background.Go(func() { failed <- srv.Serve(listener) })
	// It scans every sandbox at each event, so it does not run unless it is wanted.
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
				log.Info("stopping", "signal", sig.String())
				return nil
			}
			reload(manager, opts.Config, log)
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

func reload(manager *sandbox.Manager, path string, log *slog.Logger) {
	cfg, err := loadConfig(path)
	if err != nil {
		log.Error("the config was not reloaded; the old one stays in force", "error", err)
		return
	}
	manager.Reload(context.Background(), cfg)
	log.Info("reloaded the config")
}

// stop ends the sandboxes before the calls, so that each running command's
// caller is told how it ended.
func stop(manager *sandbox.Manager, srv *server.Server) error {
	ctx, cancel := context.WithTimeout(context.Background(), teardownTimeout)
	defer cancel()
	err := manager.Shutdown(ctx)
	ctx, cancel = context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	srv.Stop(ctx)
	return err
}
