// Package publish listens on the host, and carries each connection to a port on a sandbox's
// loopback. It runs with the user's rights.
package publish

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/cli/cmdline"
)

// acceptRetry is the pause after running out of descriptors.
const acceptRetry = 100 * time.Millisecond

// Parse reads [ADDR:]LOCAL:PORT, and returns the address to listen on and the port inside. A port alone stands for both.
func Parse(text string) (address string, port uint16, err error) {
	bad := fmt.Errorf("want [ADDR:]LOCAL:PORT, as in 8080:3000, not %q", text)
	i := strings.LastIndexByte(text, ':')
	if i < 0 {
		if port, err = cmdline.ParsePort(text); err != nil {
			return "", 0, bad
		}
		return "127.0.0.1:" + text, port, nil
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

// A Port is a listener on the host, and the port inside that it leads to.
type Port struct {
	net.Listener
	Inside uint16
}

// Listen listens on address for the port inside. The caller closes the Port.
func Listen(ctx context.Context, address string, inside uint16) (Port, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("%w; choose another local port, or 0 for any that is free", err)
	}
	return Port{listener, inside}, err
}

// Serve carries connections into sandbox until ctx ends, and then closes them and the
// listener. It passes failed the error of each connection that could not be made.
func (p Port) Serve(ctx context.Context, sandbox *client.Sandbox, failed func(error)) error {
	ctx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer cancel()
	context.AfterFunc(ctx, func() { _ = p.Close() })
	for {
		conn, err := p.Accept()
		switch {
		case err == nil:
			workers.Go(func() {
				if err := carry(ctx, conn.(*net.TCPConn), sandbox, p.Inside); err != nil && ctx.Err() == nil {
					failed(err)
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
