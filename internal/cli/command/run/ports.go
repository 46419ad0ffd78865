package run

import (
	"context"
	"fmt"
	"sync"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/publish"
	"github.com/cordon/cordon/internal/cli/session"
)

// addPublishFlag registers -p, and returns its values.
func addPublishFlag(cmd *cobra.Command) *[]string {
	var values []string
	cmd.Flags().VarP(cmdline.Func(func(value string) error {
		if _, _, err := publish.Parse(value); err != nil {
			return fmt.Errorf("%w; if -p is meant for the program, put it after --", err)
		}
		values = append(values, value)
		return nil
	}), "publish", "p", "reach a server inside through a local port: `[ADDR:]LOCAL:PORT`, on 127.0.0.1 by default; repeatable")
	return &values
}

// ports are the ports that a run publishes.
type ports []publish.Port

// listenAll listens on all the ports that spec publishes, or on none. It takes them out of
// the spec, since they are not the supervisor's to open.
func listenAll(ctx context.Context, spec *cordonv1.Spec) (all ports, err error) {
	for _, text := range spec.GetPublish() {
		var port publish.Port
		address, inside, err := publish.Parse(text)
		if err == nil {
			port, err = publish.Listen(ctx, address, inside)
		}
		if err != nil {
			all.close()
			return nil, fmt.Errorf("cannot publish %s: %w", text, err)
		}
		all = append(all, port)
	}
	spec.Publish = nil
	return all, nil
}

func (all ports) close() {
	for _, port := range all {
		_ = port.Close() // Serve may have closed it.
	}
}

// serve carries the ports' connections into sandbox until stop is called.
func (all ports) serve(ctx context.Context, sess *session.Session, sandbox *client.Sandbox) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var servers sync.WaitGroup
	for _, port := range all {
		sess.Sayf("port %d is published at %s", port.Inside, port.Addr())
		servers.Go(func() {
			// A connection that comes before the server listens is reset. A message for
			// each would land in the middle of the command's screen.
			if err := port.Serve(ctx, sandbox, func(error) {}); ctx.Err() == nil {
				sess.Sayf("port %d is no longer published: %v", port.Inside, err)
			}
		})
	}
	return func() {
		cancel()
		servers.Wait()
	}
}
