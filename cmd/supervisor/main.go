// Command supervisor is Cordon's root daemon. It also runs as each sandbox's
// init and gateway, whose packages take over before main.
package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/daemon"
	"github.com/cordon/cordon/internal/model/version"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/sandbox"
)

func main() {
	// A child whose role did not take over must never become a second supervisor.
	if reexec.IsChild() {
		fmt.Fprintf(os.Stderr, "supervisor: this binary has no role %q\n", os.Args[0])
		os.Exit(1)
	}
	if err := command().Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "supervisor:", err)
		os.Exit(1)
	}
}

func command() *cobra.Command {
	var opts daemon.Options
	var logLevel, onExit, releases string
	var inContainer bool
	cmd := &cobra.Command{
		Use:   "supervisor",
		Short: "Run sandboxes for unprivileged clients",
		Long: `Serves Cordon's API on a Unix socket, as root. Whoever may open the socket can run
confined commands as themselves. SIGHUP reloads the config. SIGTERM does what --on-exit says,
and SIGUSR1 tears every sandbox down. Sandboxes outlive a supervisor that is killed, and the
next one on the same state directory adopts them.`,
		Example: `  sudo supervisor --socket-group "$(id -g)"
  sudo supervisor --socket-group cordon --config /etc/cordon/config.yaml`,
		Version:       version.String(),
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE: func(*cobra.Command, []string) error {
			var level slog.Level
			if err := level.UnmarshalText([]byte(logLevel)); err != nil {
				return fmt.Errorf("--log-level: %q is not debug, info, warn or error", logLevel)
			}
			if opts.Keep = onExit == "keep"; !opts.Keep && onExit != "teardown" {
				return fmt.Errorf("--on-exit: %q is not teardown or keep", onExit)
			}
			if opts.ReturnGrace <= 0 {
				return fmt.Errorf("--client-grace: %v is not a positive duration", opts.ReturnGrace)
			}
			if opts.TeardownTimeout <= 0 {
				return fmt.Errorf("--teardown-timeout: %v is not a positive duration", opts.TeardownTimeout)
			}
			log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
			if inContainer {
				return runInContainer(opts, releases, log)
			}
			if releases != "" {
				return errors.New("--releases needs --container")
			}
			opts.Ready = daemon.NotifySystemd(log)
			return daemon.Run(opts, log)
		},
	}
	cmd.CompletionOptions.HiddenDefaultCmd = true
	cmd.AddCommand(standaloneCommand(), installCommand())
	flags := cmd.Flags()
	flags.StringVar(&opts.Socket, "socket", "/run/cordon/supervisor.sock", "`PATH` of the API's socket, made with mode 0660")
	flags.StringVar(&opts.SocketGroup, "socket-group", "", "`NAME|GID` of the group that may use the socket (default: root's)")
	flags.StringVar(&opts.StateDir, "state-dir", "/var/lib/cordon", "`DIR` for this supervisor's state")
	flags.StringVar(&opts.Config, "config", "", "`FILE` with the operator's policy")
	flags.StringVar(&opts.Cgroup, "cgroup", "", "`PATH` of a cgroup delegated to the sandboxes, as /proc/PID/cgroup shows it (default: the supervisor's own)")
	flags.BoolVar(&inContainer, "container", false, "be a container's first process: make its cgroup and /proc/sys writable, reap orphans, and restart after a crash")
	flags.StringVar(&releases, "releases", "", "with --container, run the supervisor and config that \"supervisor install\" has last put in `DIR`")
	flags.StringVar(&onExit, "on-exit", "teardown", "`teardown|keep`: end the sandboxes at SIGTERM and SIGINT, or leave them to the next supervisor")
	flags.DurationVar(&opts.ReturnGrace, "client-grace", sandbox.ReturnGrace, "`DURATION` for which adopted runs and commands wait for their clients to reconnect")
	flags.DurationVar(&opts.TeardownTimeout, "teardown-timeout", sandbox.TeardownTimeout, "`DURATION` after which a teardown's caller is told that it is not finished")
	flags.StringVar(&logLevel, "log-level", "info", "`LEVEL` of the log on stderr: debug, info, warn or error")
	return cmd
}
