package main

import (
	"encoding/json"
	"log/slog"
	"os"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/daemon"
	"github.com/cordon/cordon/internal/daemon/doctor"
)

// standaloneCommand is for supctl alone.
func standaloneCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:    "standalone",
		Short:  "Serve one `supctl run --standalone`, until stdin ends",
		Hidden: true,
		Args:   cobra.NoArgs,
	}
	config := cmd.Flags().String("config", "", "`FILE` with the operator's policy")
	sweep := cmd.Flags().Bool("sweep", false, "only remove what killed runs have left")
	probe := cmd.Flags().Bool("probe", false, "only try the kernel's features, and print the results as JSON")
	cmd.RunE = func(*cobra.Command, []string) error {
		if *probe {
			return json.NewEncoder(os.Stdout).Encode(doctor.Host())
		}
		if *sweep {
			return daemon.Sweep()
		}
		log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
		return daemon.Standalone(*config, os.Stdin, os.Stdout, log)
	}
	return cmd
}
