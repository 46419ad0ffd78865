package web

import (
	"container/list"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
)

// LimitConnections returns a listener for the server that has at most limit connections open. At the
// limit, the one that has waited longest for a request is closed for a new one, so that
// clients without a key cannot lock the others out by holding connections. It sets server.ConnState.
func LimitConnections(server *http.Server, listener net.Listener, limit int) net.Listener {
	l := &limitedListener{Listener: listener, limit: limit}
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if secure, ok := conn.(*tls.Conn); ok {
			conn = secure.NetConn()
		}
		conn.(*limitedConn).setWaiting(state == http.StateNew || state == http.StateIdle)
	}
	return l
}

type limitedListener struct {
	net.Listener
	limit int

	mu   sync.Mutex
	open int
	// waiting has the connections with no request in progress, longest waiting first.
	waiting list.List
}

func (l *limitedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		accepted := &limitedConn{Conn: conn, listener: l}
		var surplus *limitedConn
		l.mu.Lock()
		if l.open++; l.open > l.limit {
			surplus = accepted
			if oldest := l.waiting.Front(); oldest != nil {
				surplus = oldest.Value.(*limitedConn)
			}
		}
		l.mu.Unlock()
		if surplus != nil {
			_ = surplus.Close()
		}
		if surplus != accepted {
			return accepted, nil
		}
	}
}

type limitedConn struct {
	net.Conn
	listener *limitedListener
	// place and closed are guarded by the listener's mu.
	place  *list.Element
	closed bool
}

func (c *limitedConn) setWaiting(waiting bool) {
	c.listener.mu.Lock()
	defer c.listener.mu.Unlock()
	if c.place != nil {
		c.listener.waiting.Remove(c.place)
		c.place = nil
	}
	if waiting && !c.closed {
		c.place = c.listener.waiting.PushBack(c)
	}
}

func (c *limitedConn) Close() error {
	c.listener.mu.Lock()
	if !c.closed {
		c.closed = true
		c.listener.open--
	}
	c.listener.mu.Unlock()
	c.setWaiting(false)
	return c.Conn.Close()
}

// CloseWrite lets the server end an answer before it drops a request's unread body.
func (c *limitedConn) CloseWrite() error { return c.Conn.(*net.TCPConn).CloseWrite() }
