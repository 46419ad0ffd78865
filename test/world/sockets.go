package world

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
)

// Listen is net.Listen in the fixtures' network namespace. The address must be a
// literal, such as Spare+":443" or ServerA+":0". Accepted connections count towards
// Connections.
func (w *World) Listen(network, address string) (net.Listener, error) {
	var l net.Listener
	err := w.internet.do(func() (err error) {
		l, err = new(net.ListenConfig).Listen(context.Background(), network, address)
		return err
	})
	if err != nil {
		return nil, err
	}
	return countingListener{l, &w.connections}, nil
}

// ListenPacket is net.ListenPacket in the fixtures' network namespace.
func (w *World) ListenPacket(network, address string) (conn net.PacketConn, err error) {
	err = w.internet.do(func() (err error) {
		conn, err = new(net.ListenConfig).ListenPacket(context.Background(), network, address)
		return err
	})
	return conn, err
}

// Dial connects from the fixtures' network namespace to a literal address and port.
func (w *World) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	// Given a name, net may dial from other goroutines, which are on the host.
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, fmt.Errorf("dial %s from the internet: want a literal address and port: %w", address, err)
	}
	err = w.internet.do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Start is cmd.Start in the fixtures' network namespace. The command shares the host's
// files and process ids.
func (w *World) Start(cmd *exec.Cmd) error {
	return w.internet.do(cmd.Start)
}

// Run is cmd.Run in the fixtures' network namespace.
func (w *World) Run(cmd *exec.Cmd) error {
	if err := w.Start(cmd); err != nil {
		return err
	}
	return cmd.Wait()
}

// countingListener logs each connection that it accepts. It leaves connections
// unwrapped, so that a fixture can assert *net.TCPConn to half-close or reset one.
type countingListener struct {
	net.Listener
	accepted *syncList[string]
}

func (l countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.accepted.add(conn.LocalAddr().String())
	}
	return conn, err
}
