package network

import (
	"context"
	"fmt"
	"os/signal"
	"sync"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/publish"
	"github.com/cordon/cordon/internal/cli/session"
)

// ForwardCommand returns `supctl forward`.
func ForwardCommand(sess *session.Session) *cobra.Command {
	return &cobra.Command{
		Use:   "forward ID [ADDR:]LOCAL:PORT",
		Short: "Reach a server in a sandbox through a local port",
		Long: `Forward listens on the port LOCAL, prints the address, and carries each
connection to PORT on the sandbox's loopback. It runs until it is interrupted or
the sandbox ends. ADDR is 127.0.0.1 unless given; a LOCAL of 0 picks a free port.`,
		Example: `  supctl forward dev 8080:3000
  supctl forward dev 0:3000
  supctl forward dev '[::1]:8080:3000'`,
		Args: cmdline.Operands("ID", "LOCAL:PORT"),
		RunE: func(cmd *cobra.Command, args []string) error {
			address, port, err := publish.Parse(args[1])
			if err != nil {
				return cmdline.Usagef("%w", err)
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
			defer stop()
			if err := forward(ctx, sess, args[0], address, port); ctx.Err() == nil {
				return err
			}
			return nil
		},
	}
}

func forward(ctx context.Context, sess *session.Session, ref, address string, port uint16) error {
	record, err := sess.Client.Sandbox(ref).WaitLaunched(ctx)
	if err != nil {
		return err
	}
	if record.GetEndTime() != nil {
		return fmt.Errorf("sandbox %s has %s", ref, output.Choose(record.GetSpec().GetKeep(), "stopped", "ended"))
	}
	sandbox := sess.Client.Sandbox(record.GetId())
	listener, err := publish.Listen(ctx, address, port)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer cancel(nil)
	defer listener.Close()
	if err := sess.Println(listener.Addr().String()); err != nil {
		return err
	}
	workers.Go(func() { cancel(awaitEnd(ctx, sandbox)) })
	return listener.Serve(ctx, sandbox, func(err error) { sess.Sayf("%v", err) })
}

// awaitEnd waits until the sandbox can no longer be reached, and returns the reason.
func awaitEnd(ctx context.Context, sandbox *client.Sandbox) error {
	for event, err := range sandbox.Events(ctx, client.EventOptions{Follow: true}) {
		if err != nil {
			return err
		}
		if event.GetType() == cordonv1.EventType_EVENT_TYPE_ENDED {
			break
		}
	}
	return fmt.Errorf("sandbox %s has ended", sandbox.ID())
}
