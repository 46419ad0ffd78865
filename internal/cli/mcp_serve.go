//go:build !slim

package cli

import (
	"context"
	"errors"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/mcpserver"
)

func (a *app) mcp(ctx context.Context, flags *mcpFlags) error {
	for name := range flags.gate.Tools {
		if !slices.Contains(mcpserver.Tools(), name) {
			return usagef("--tool: %q is not one of %s", name, strings.Join(mcpserver.Tools(), ", "))
		}
	}
	spec, err := flags.spec.spec()
	if err != nil {
		return err
	}
	ensure(&spec.Lifetime).EndsWithClient = true

	// With SIGPIPE caught, a client that has gone still leads to a teardown.
	session, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()
	sandbox, err := a.launch(session, spec, false)
	if err != nil {
		return err
	}
	a.sayf("serving MCP for the sandbox %s", sandbox.ID())
	err = mcpserver.Serve(session, mcpserver.Config{
		Sandbox: sandbox, Gate: flags.gate, Timeout: flags.timeout, ExplainEnd: explainEnd,
		ExplainDenials: func(denials []*cordonv1.Denial, mode cordonv1.NetworkMode) []string {
			// With no network, only the next sandbox can be given a rule.
			closed := mode == cordonv1.NetworkMode_NETWORK_MODE_NONE
			return explainDenials(denials, remedies{supctl: a.supctl(), sandbox: sandbox.ID(), ended: closed})
		},
	}, a.stdin, a.stdout)
	if session.Err() != nil {
		err = nil
	}

	ctx, cancel := context.WithTimeout(ctx, cleanupTimeout)
	defer cancel()
	final, teardownErr := sandbox.Teardown(ctx)
	notices := final.GetSandbox().GetNotices()
	a.sayAll(notices[min(len(notices), len(sandbox.Notices())):])
	return errors.Join(err, teardownErr)
}
