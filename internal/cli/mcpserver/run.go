package mcpserver

import (
	"context"
	"errors"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/command/mcp"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// Run carries out `supctl mcp`: it launches a sandbox, serves the protocol on the
// session's stdin and stdout until either closes, and tears the sandbox down.
func Run(ctx context.Context, sess *session.Session, options *mcp.Options) error {
	for name := range options.Gate.Tools {
		if !slices.Contains(toolNames(), name) {
			return cmdline.Usagef("--tool: %q is not one of %s", name, strings.Join(toolNames(), ", "))
		}
	}
	spec, err := options.Spec.Spec(ctx)
	if err != nil {
		return err
	}
	specflag.EndWithClient(spec)

	// With SIGPIPE caught, a client that has gone still leads to a teardown.
	serving, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()
	sandbox, err := sess.Launch(serving, spec, false)
	if err != nil {
		return err
	}
	sess.Sayf("serving MCP for the sandbox %s", sandbox.ID())
	err = serve(serving, config{Sandbox: sandbox, Gate: options.Gate, Timeout: options.Timeout, Supctl: sess.Supctl(), Sayf: sess.Sayf}, sess.Stdin, sess.Stdout)
	if serving.Err() != nil {
		err = nil
	}
	_, teardownErr := sess.Teardown(ctx, sandbox, spec.GetKeep())
	return errors.Join(err, teardownErr)
}
