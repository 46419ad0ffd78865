package client

import (
	"context"

	"github.com/cordon/cordon/client/internal/forward"
)

// Conn is a TCP connection to a server on a sandbox's loopback. It implements [net.Conn], and its
// CloseWrite tells the server that nothing more will be sent. As with a socket, Close returns at once,
// and what has been written is still delivered: for up to five seconds, while the Client is open.
// A reset inside is [ErrPortUnreachable], never a clean end.
type Conn = forward.Conn

// Dial connects to a port on the sandbox's loopback. ctx bounds only the
// connecting. If nothing listens there, the error is [ErrPortUnreachable].
func (s *Sandbox) Dial(ctx context.Context, port uint16) (*Conn, error) {
	return forward.Dial(ctx, forward.Supervisor{RPC: s.client.rpc, Socket: s.client.socket, Translate: s.client.translate}, s.ref, port)
}
