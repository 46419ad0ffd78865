package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/daemon"
	"github.com/cordon/cordon/internal/daemon/container"
)

// runInContainer runs twice: as the container's first process, and as its child.
func runInContainer(opts daemon.Options, releases string, log *slog.Logger) (err error) {
	switch {
	case opts.Keep:
		return errors.New("--on-exit keep cannot be combined with --container: sandboxes end with their container")
	case opts.Cgroup != "":
		return errors.New("--cgroup cannot be combined with --container, which uses the container's cgroup")
	}
	if container.IsChild() {
		if releases != "" {
			report := container.Reporter()
			defer func() { report(err) }()
			opts.Keep, opts.Ready = true, func() { report(nil) }
		}
		giveBack, err := container.BorrowCgroup()
		if err != nil {
			return fmt.Errorf("cgroups: %w", err)
		}
		return errors.Join(daemon.Run(opts, log), giveBack())
	}
	if releases != "" && opts.Config != "" {
		return errors.New("--config cannot be combined with --releases: give it to supervisor install")
	}
	status, err := container.Run(releases, log)
	if err != nil {
		return fmt.Errorf("--container: %w", err)
	}
	if status != 0 {
		os.Exit(status)
	}
	return nil
}

func installCommand() *cobra.Command {
	var wait time.Duration
	cmd := &cobra.Command{
		Use:   "install DIR CONFIG",
		Short: "Upgrade the supervisor of a running container, and keep its sandboxes",
		Long: `Copies this program and the file CONFIG to DIR. The container that was started with
--releases DIR then changes to them, and the new supervisor adopts the sandboxes. If it does
not start, the old one returns, and this command fails and says why.`,
		Example: "  supervisor install /var/lib/cordon-releases /etc/cordon/config.yaml",
		Args:    cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), wait)
			defer cancel()
			return container.Install(ctx, args[0], args[1])
		},
	}
	cmd.Flags().DurationVar(&wait, "wait", 2*time.Minute, "`DURATION` to wait for the container to start")
	return cmd
}
