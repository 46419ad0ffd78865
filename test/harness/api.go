package harness

import (
	"context"
	"errors"
	"io"
	"net"
	"path/filepath"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/process/osthread"
	"github.com/cordon/cordon/test/testenv"
)

// Context returns a context that ends with the test, or after testenv.Patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

// Conn returns a new gRPC connection to the supervisor, with the user's peer
// credentials.
func (c Caller) Conn(options ...grpc.DialOption) *grpc.ClientConn {
	c.t.Helper()
	conn, err := grpc.NewClient("passthrough:///cordon", append(options,
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return c.dial() }),
		grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	Check(c.t, err)
	c.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// Stub returns the generated client, on a new connection as the user.
func (c Caller) Stub() cordonv1.SupervisorServiceClient {
	c.t.Helper()
	return cordonv1.NewSupervisorServiceClient(c.Conn())
}

// Client returns a new Go client that connects as the user. The client opens its own
// connections as root, so for any other user they pass through a relay.
func (c Caller) Client() *client.Client {
	c.t.Helper()
	socket := c.socket
	if c.User.UID != 0 {
		socket = c.relay()
	}
	api, err := client.New(socket)
	Check(c.t, err)
	c.t.Cleanup(func() { _ = api.Close() })
	return api
}

// relay returns the path of a socket that forwards each connection to the supervisor
// as the user.
func (c Caller) relay() string {
	c.t.Helper()
	path := filepath.Join(TempDir(c.t, Root), "relay.sock")
	listener, err := net.Listen("unix", path)
	Check(c.t, err)
	var running sync.WaitGroup
	c.t.Cleanup(func() { _ = listener.Close(); running.Wait() })
	running.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := c.dial()
			if err != nil {
				_ = near.Close()
				continue
			}
			running.Go(func() { _, _ = io.Copy(far, near); _ = far.Close() })
			running.Go(func() { _, _ = io.Copy(near, far); _ = near.Close() })
		}
	})
	return path
}

// dial connects to the supervisor from a thread that has the user's effective ids,
// which the kernel reports as the peer credentials. It makes raw system calls, because
// Go's wrappers would change the ids of every thread.
func (c Caller) dial() (conn net.Conn, err error) {
	const keep = ^uintptr(0)
	err = osthread.Do(func() (err error) {
		groups := c.User.Groups
		_, _, e1 := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(groups)), uintptr(unsafe.Pointer(unsafe.SliceData(groups))), 0)
		_, _, e2 := unix.RawSyscall(unix.SYS_SETRESGID, keep, uintptr(c.User.GID), keep)
		_, _, e3 := unix.RawSyscall(unix.SYS_SETRESUID, keep, uintptr(c.User.UID), keep)
		if e1 != 0 || e2 != 0 || e3 != 0 {
			return errors.Join(e1, e2, e3)
		}
		conn, err = net.Dial("unix", c.socket)
		return err
	})
	return conn, err
}
