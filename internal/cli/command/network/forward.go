package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os/signal"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/session"
)

// acceptRetry is the pause after running out of descriptors.
const acceptRetry = 100 * time.Millisecond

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
			address, port, err := parseForward(args[1])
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

func parseForward(text string) (address string, port uint16, err error) {
	bad := fmt.Errorf("want [ADDR:]LOCAL:PORT, as in 8080:3000, not %q", text)
	i := strings.LastIndexByte(text, ':')
	if i < 0 {
		return "", 0, bad
	}
	if address = text[:i]; !strings.Contains(address, ":") {
		address = "127.0.0.1:" + address
	}
	// An empty address would mean every interface, which has to be asked for by name.
	host, local, err := net.SplitHostPort(address)
	if _, localErr := strconv.ParseUint(local, 10, 16); err != nil || localErr != nil || host == "" {
		return "", 0, bad
	}
	port, err = cmdline.ParsePort(text[i+1:])
	return address, port, err
}

func forward(ctx context.Context, sess *session.Session, ref, address string, port uint16) error {
	record, err := sess.Client.Sandbox(ref).WaitLaunched(ctx)
	if err != nil {
		return err
	}
	if record.GetEndTime() != nil {
		return fmt.Errorf("sandbox %s has ended", ref)
	}
	sandbox := sess.Client.Sandbox(record.GetId())
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer cancel(nil)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	if err := sess.Println(listener.Addr().String()); err != nil {
		return err
	}
	workers.Go(func() { cancel(awaitEnd(ctx, sandbox)) })

	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			workers.Go(func() {
				if err := carry(ctx, conn.(*net.TCPConn), sandbox, port); err != nil && ctx.Err() == nil {
					sess.Sayf("%v", err)
				}
			})
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
			time.Sleep(acceptRetry)
		default:
			return err
		}
	}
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

// carry relays one connection, and returns an error only if it could not be
// made. A failure reaches the local side as a reset, never as a clean end.
func carry(ctx context.Context, local *net.TCPConn, sandbox *client.Sandbox, port uint16) error {
	defer local.Close()
	remote, err := sandbox.Dial(ctx, port)
	if err != nil {
		_ = local.SetLinger(0)
		return err
	}
	defer remote.Close()
	reset := func() {
		_ = local.SetLinger(0)
		_ = local.Close()
		_ = remote.Close()
	}
	defer context.AfterFunc(ctx, reset)()

	var upload sync.WaitGroup
	upload.Go(func() {
		// Only a local failure resets: a server that has stopped reading may
		// have an answer on the way.
		if _, err := io.Copy(remote, local); errors.Is(err, syscall.ECONNRESET) {
			reset()
		}
		_ = remote.CloseWrite()
	})
	if _, err := io.Copy(local, remote); err != nil || local.CloseWrite() != nil {
		reset()
	}
	upload.Wait()
	return nil
}
