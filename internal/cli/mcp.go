package cli

import (
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client/gate"
)

// mcpFlags are the flags of supctl mcp.
type mcpFlags struct {
	spec    *specFlags
	gate    gate.Gate
	timeout time.Duration
}

func (a *app) mcpCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "mcp [flags]",
		Short: "Offer a new sandbox to a model, as an MCP server",
		Long: `Mcp launches a sandbox and serves the Model Context Protocol on stdin and stdout,
with the tools exec, read_file, write_file, list_files and network_report. No
tool changes the sandbox's policy. The sandbox ends when stdin does.

A gate allows each call, denies it, or has the client ask the user. The gate is
a convenience; the sandbox is the boundary.`,
		Example: `  supctl mcp --workspace . --allow registry.example
  supctl mcp -f sandbox.yaml --gate allow-shell --tool write_file=ask`,
		Args: operands(),
	}
	f := &mcpFlags{spec: addSpecFlags(cmd), gate: gate.Gate{Tools: map[string]gate.Setting{}}, timeout: 10 * time.Minute}
	flags := cmd.Flags()
	flags.Var(flagFunc(func(name string) (err error) {
		f.gate.Preset, err = gate.ParsePreset(name)
		return err
	}), "gate", "`PRESET` is review-shell, which asks before each command, or allow-shell (default: review-shell)")
	flags.Var(flagFunc(func(text string) (err error) {
		name, setting, ok := strings.Cut(text, "=")
		if !ok {
			return errors.New("want NAME=SETTING, as in exec=ask")
		}
		f.gate.Tools[name], err = gate.ParseSetting(setting)
		return err
	}), "tool", "override the preset for a tool: `NAME=SETTING`, with allow, ask, deny or hidden; repeatable")
	flags.Var(setDuration(&f.timeout), "timeout", "kill each command and its descendants after `DURATION` (default: 10m)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return a.mcp(cmd.Context(), f) }
	return cmd
}
