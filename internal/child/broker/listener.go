package broker

import (
	"errors"
	"net"
	"sync"
)

// A connListener is a listener for connections that were accepted elsewhere.
type connListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newConnListener() *connListener {
	return &connListener{conns: make(chan net.Conn), closed: make(chan struct{})}
}

// serve passes conn to Accept, and returns once conn is closed.
func (h *connListener) serve(conn net.Conn) {
	done := make(chan struct{})
	h.hand(OnClose(conn, func() { close(done) }), done)
}

// hand passes conn to Accept, and returns once done is closed, as it must be with conn.
func (h *connListener) hand(conn net.Conn, done <-chan struct{}) {
	select {
	case h.conns <- conn:
		<-done
	case <-h.closed:
		_ = conn.Close() // nothing was written
	}
}

func (h *connListener) Accept() (net.Conn, error) {
	select {
	case conn := <-h.conns:
		return conn, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

func (h *connListener) Close() error {
	h.once.Do(func() { close(h.closed) })
	return nil
}

func (*connListener) Addr() net.Addr { return &net.UnixAddr{Net: "unix", Name: "broker"} }

// OnClose wraps conn so that fn runs once, after conn is closed.
func OnClose(conn net.Conn, fn func()) net.Conn { return &watchedConn{conn, sync.OnceFunc(fn)} }

type watchedConn struct {
	net.Conn
	closed func()
}

func (c *watchedConn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}

// CloseWrite lets net/http end a reply cleanly while the request is still arriving.
func (c *watchedConn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}
