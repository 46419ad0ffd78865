package client

import (
	"context"
	"fmt"
	"io"
	"net"
)

// lifeline is an idle connection that stays open across a restart of the supervisor, and
// shows the next supervisor that this client is alive. That supervisor then waits for a
// client that cannot reconnect yet, being suspended or blocked on its output. A nil
// lifeline counts as ended.
type lifeline struct {
	// answered is closed once the supervisor has accepted the lifeline, or it has failed.
	answered chan struct{}
	ctx      context.Context
	cancel   context.CancelFunc
}

// openLifeline returns a lifeline that lasts until ctx ends, the client is closed or
// the supervisor hangs up. One that fails leaves only the supervisor's grace period.
func (c *Client) openLifeline(ctx context.Context, sandbox, subject string) *lifeline {
	l := &lifeline{answered: make(chan struct{})}
	l.ctx, l.cancel = context.WithCancel(ctx)
	go func() {
		defer l.cancel()
		defer context.AfterFunc(c.open, l.cancel)()
		var dialer net.Dialer
		conn, err := dialer.DialContext(l.ctx, "unix", c.socket)
		if err == nil {
			context.AfterFunc(l.ctx, func() { _ = conn.Close() })
			_, err = fmt.Fprintf(conn, "LIFELINE %s %s\n", sandbox, subject)
		}
		if err == nil {
			_, err = conn.Read(make([]byte, 16))
		}
		if close(l.answered); err == nil {
			_, _ = io.Copy(io.Discard, conn)
		}
	}()
	return l
}

func (l *lifeline) ended() bool { return l == nil || l.ctx.Err() != nil }

func (l *lifeline) close() {
	if l != nil {
		l.cancel()
	}
}
