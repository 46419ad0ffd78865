package world

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
)

// Greeting is what the server on port 2222 sends as soon as a client connects.
const Greeting = "hello first\n"

// startFixtures starts the resolver and the servers. It returns once every socket is
// bound, so that no client can connect too early.
func (w *World) startFixtures() error {
	errs := []error{
		w.serveTCP(Resolver, "53", eachConnection(w.answerStream)),
		w.serveUDP(Resolver, "53", w.answerDatagram),
	}
	for _, address := range Servers() {
		errs = append(errs,
			w.serveTCP(address, "80", w.webServer().Serve),
			w.serveTCP(address, "443", func(l net.Listener) error { return w.webServer().ServeTLS(l, "", "") }),
			w.serveTCP(address, "2222", eachConnection(greet)),
			w.serveTCP(address, "7000", eachConnection(countInput)),
			w.serveUDP(address, "7", func(datagram []byte) []byte { return datagram }),
		)
	}
	return errors.Join(errs...)
}

func (w *World) serveTCP(address, port string, serve func(net.Listener) error) error {
	l, err := w.Listen("tcp", net.JoinHostPort(address, port))
	if err != nil {
		return err
	}
	go func() { reportStopped(l.Addr(), serve(l)) }()
	return nil
}

// serveUDP answers each datagram for which answer does not return nil.
func (w *World) serveUDP(address, port string, answer func([]byte) []byte) error {
	conn, err := w.ListenPacket("udp", net.JoinHostPort(address, port))
	if err != nil {
		return err
	}
	go func() {
		buf := make([]byte, math.MaxUint16)
		for {
			n, peer, err := conn.ReadFrom(buf)
			if err != nil {
				reportStopped(conn.LocalAddr(), err)
				return
			}
			if reply := answer(buf[:n]); reply != nil {
				_, _ = conn.WriteTo(reply, peer) // A failed write looks to the client like a lost datagram.
			}
		}
	}()
	return nil
}

func reportStopped(address net.Addr, err error) {
	slog.Error("world: a fixture stopped", "network", address.Network(), "address", address, "error", err)
}

func eachConnection(handle func(net.Conn)) func(net.Listener) error {
	return func(l net.Listener) error {
		for {
			conn, err := l.Accept()
			if err != nil {
				return err
			}
			go func() {
				handle(conn)
				_ = conn.Close()
			}()
		}
	}
}

func greet(conn net.Conn) {
	if _, err := io.WriteString(conn, Greeting); err != nil {
		return
	}
	// Closing with input unread would send a reset, which can cost the client
	// the greeting.
	if tcp, ok := conn.(*net.TCPConn); ok && tcp.CloseWrite() == nil {
		_, _ = io.Copy(io.Discard, conn)
	}
}

func countInput(conn net.Conn) {
	if n, err := io.Copy(io.Discard, conn); err == nil {
		_, _ = fmt.Fprintln(conn, n)
	}
}
