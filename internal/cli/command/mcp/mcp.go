// Package mcp defines `supctl mcp`: its flags, its help, and the hand-over to supctl-mcp.
// The server is in package mcpserver, which only supctl-mcp links, because initialising
// the MCP SDK would slow every start of supctl. It runs with the user's rights.
package mcp

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client/gate"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// Options are the flags of supctl mcp.
type Options struct {
	Spec *specflag.Flags
	Gate gate.Gate
	// Timeout is the longest that a command may run.
	Timeout time.Duration
}

// ServeFunc launches a sandbox and serves the protocol until its client leaves.
type ServeFunc func(context.Context, *session.Session, *Options) error

// Command returns `supctl mcp`, which calls serve once its flags are parsed.
func Command(sess *session.Session, serve ServeFunc) *cobra.Command {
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
		Args: cmdline.Operands(),
	}
	f := &Options{Spec: specflag.Add(sess, cmd), Gate: gate.Gate{Tools: map[string]gate.Setting{}}, Timeout: 10 * time.Minute}
	flags := cmd.Flags()
	flags.Var(cmdline.Func(func(name string) (err error) {
		f.Gate.Preset, err = gate.ParsePreset(name)
		return err
	}), "gate", "`PRESET` is review-shell, which asks before each command, or allow-shell (default: review-shell)")
	flags.Var(cmdline.Func(func(text string) (err error) {
		name, setting, ok := strings.Cut(text, "=")
		if !ok {
			return errors.New("want NAME=SETTING, as in exec=ask")
		}
		f.Gate.Tools[name], err = gate.ParseSetting(setting)
		return err
	}), "tool", "override the preset for a tool: `NAME=SETTING`, with allow, ask, deny or hidden; repeatable")
	flags.Var(cmdline.SetDuration(&f.Timeout), "timeout", "kill each command and its descendants after `DURATION` (default: 10m)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return serve(cmd.Context(), sess, f) }
	return cmd
}
