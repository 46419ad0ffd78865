package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/cordon/cordon/internal/daemon"
	"github.com/cordon/cordon/internal/daemon/container"
)

// runInContainer runs twice: as the container's first process, and as its child.
func runInContainer(opts daemon.Options, log *slog.Logger) error {
	switch {
	case opts.Keep:
		return errors.New("--on-exit keep cannot be combined with --container: sandboxes end with their container")
	case opts.Cgroup != "":
		return errors.New("--cgroup cannot be combined with --container, which uses the container's cgroup")
	}
	if container.IsChild() {
		giveBack, err := container.BorrowCgroup()
		if err != nil {
			return fmt.Errorf("cgroups: %w", err)
		}
		return errors.Join(daemon.Run(opts, log), giveBack())
	}
	status, err := container.Run(log)
	if err != nil {
		return fmt.Errorf("--container: %w", err)
	}
	if status != 0 {
		os.Exit(status)
	}
	return nil
}
