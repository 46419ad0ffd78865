// Package remote is cordon-api: its commands, and the server that joins the parts of E2B's
// API. It is an ordinary client of the supervisor, and needs no privilege.
package remote

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/model/version"
)

// Main runs cordon-api, and returns its exit code.
func Main(args []string, stdout, stderr io.Writer) int {
	root := Command()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	if err := root.Execute(); err != nil {
		fmt.Fprintln(stderr, "cordon-api:", err)
		return 1
	}
	return 0
}

// Command returns the program's commands.
func Command() *cobra.Command {
	root := &cobra.Command{
		Use: "cordon-api", Short: "Serve Cordon's sandboxes to E2B's SDK", Version: version.String(),
		SilenceErrors: true, SilenceUsage: true, CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(serveCommand(), keysCommand())
	return root
}
