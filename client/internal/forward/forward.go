// Package forward makes a net.Conn of a Forward stream. It needs no privilege.
package forward

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/cordon/cordon/client/internal/deadline"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

const (
	// closeLinger bounds how long Close waits for written bytes to be delivered.
	closeLinger = 5 * time.Second
	// chunkSize is the most data that one request carries.
	chunkSize = 128 << 10
)

// Supervisor is the other end of a Conn.
type Supervisor struct {
	RPC    cordonv1.SupervisorServiceClient
	Socket string
	// Translate turns a call's error into the client's.
	Translate func(context.Context, error) error
}

// Conn is a TCP connection to a server on a sandbox's loopback.
type Conn struct {
	supervisor Supervisor
	port       uint16
	ctx        context.Context
	cancel     context.CancelFunc
	stream     grpc.BidiStreamingClient[cordonv1.ForwardRequest, cordonv1.ForwardResponse]

	// A stream's calls take no deadline, so two goroutines make them, and Read
	// and Write wait on channels. Both end with the stream.
	incoming chan []byte
	readErr  error // set before incoming is closed
	outgoing chan []byte
	ended    chan struct{}
	endErr   error // set before ended is closed

	readMu sync.Mutex
	unread []byte

	writeMu     sync.Mutex
	writeClosed bool

	readDeadline, writeDeadline deadline.Deadline
	closeOnce                   sync.Once
	closed                      chan struct{}
}

// Dial connects to a port on the sandbox's loopback. ctx bounds only the
// connecting.
func Dial(ctx context.Context, supervisor Supervisor, sandbox string, port uint16) (*Conn, error) {
	c := &Conn{
		supervisor: supervisor, port: port,
		incoming: make(chan []byte), outgoing: make(chan []byte),
		ended: make(chan struct{}), closed: make(chan struct{}),
	}
	c.ctx, c.cancel = context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, c.cancel)
	err := c.connect(sandbox)
	if !stop() {
		return nil, ctx.Err()
	}
	if err != nil {
		c.cancel()
		return nil, supervisor.Translate(ctx, err)
	}
	go c.receive()
	go c.send()
	return c, nil
}

func (c *Conn) connect(sandbox string) (err error) {
	if c.stream, err = c.supervisor.RPC.Forward(c.ctx); err != nil {
		return err
	}
	start := &cordonv1.ForwardStart{Sandbox: sandbox, Port: uint32(c.port)}
	err = c.stream.Send(&cordonv1.ForwardRequest{Request: &cordonv1.ForwardRequest_Start{Start: start}})
	if err == nil || errors.Is(err, io.EOF) {
		_, err = c.stream.Recv()
	}
	return err
}

func (c *Conn) receive() {
	defer close(c.ended)
	defer c.cancel()
	endInput := func(err error) {
		if c.readErr == nil {
			c.readErr = err
			close(c.incoming)
		}
	}
	for {
		resp, err := c.stream.Recv()
		if err != nil {
			c.endErr = c.supervisor.Translate(c.ctx, err)
			endInput(c.endErr)
			return
		}
		if data := resp.GetData(); len(data) > 0 && c.readErr == nil {
			select {
			case c.incoming <- data:
			case <-c.closed:
				// As in TCP, data for a closed connection resets it.
				c.cancel()
			}
		}
		if resp.GetEnd() {
			endInput(io.EOF)
		}
	}
}

// send sends what arrives on outgoing, where nil ends the data. If the stream fails,
// receive reports it.
func (c *Conn) send() {
	for {
		select {
		case data := <-c.outgoing:
			if data == nil {
				_ = c.stream.CloseSend()
				return
			}
			if c.stream.Send(&cordonv1.ForwardRequest{Request: &cordonv1.ForwardRequest_Data{Data: data}}) != nil {
				return
			}
		case <-c.ended:
			return
		}
	}
}

// Read reads what the server has sent, and returns [io.EOF] once it has finished.
func (c *Conn) Read(p []byte) (int, error) {
	c.readMu.Lock()
	defer c.readMu.Unlock()
	if err := c.usable(&c.readDeadline); err != nil {
		return 0, err
	}
	if len(c.unread) == 0 && len(p) > 0 {
		select {
		case c.unread = <-c.incoming:
			if c.unread == nil {
				return 0, c.readErr
			}
		case <-c.closed:
			return 0, net.ErrClosed
		case <-c.readDeadline.Passed():
			return 0, os.ErrDeadlineExceeded
		}
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

// Write sends p to the server.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.writeClosed {
		return 0, io.ErrClosedPipe
	}
	for chunk := range slices.Chunk(p, chunkSize) {
		if err := c.usable(&c.writeDeadline); err != nil {
			return n, err
		}
		// The copy lets Write return at its deadline while the send goes on.
		select {
		case c.outgoing <- slices.Clone(chunk):
			n += len(chunk)
		case <-c.stream.Context().Done():
			return n, c.writeError()
		case <-c.closed:
			return n, net.ErrClosed
		case <-c.writeDeadline.Passed():
			return n, os.ErrDeadlineExceeded
		}
	}
	return n, nil
}

func (c *Conn) writeError() error {
	select {
	case <-c.ended:
		if !errors.Is(c.endErr, io.EOF) {
			return c.endErr
		}
	default:
	}
	return io.ErrClosedPipe
}

func (c *Conn) usable(d *deadline.Deadline) error {
	select {
	case <-c.closed:
		return net.ErrClosed
	case <-d.Passed():
		return os.ErrDeadlineExceeded
	default:
		return nil
	}
}

// CloseWrite tells the server that nothing more will be sent. Reading goes on.
func (c *Conn) CloseWrite() error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if !c.writeClosed {
		c.writeClosed = true
		select {
		case c.outgoing <- nil:
		case <-c.ctx.Done():
		}
	}
	return nil
}

// Close ends the connection. As with a socket it returns at once, and what has
// been written is still delivered: for up to five seconds, while the Client is open.
func (c *Conn) Close() error {
	c.closeOnce.Do(func() {
		close(c.closed)
		linger := time.AfterFunc(closeLinger, c.cancel)
		go func() {
			defer linger.Stop()
			_ = c.CloseWrite()
			<-c.ended
		}()
	})
	return nil
}

// LocalAddr returns the supervisor's socket, which carries the connection.
func (c *Conn) LocalAddr() net.Addr { return &net.UnixAddr{Net: "unix", Name: c.supervisor.Socket} }

// RemoteAddr returns the port that was dialled, on the sandbox's loopback.
func (c *Conn) RemoteAddr() net.Addr {
	return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(c.port)}
}

// SetDeadline sets the deadlines for reading and writing.
func (c *Conn) SetDeadline(t time.Time) error {
	c.readDeadline.Set(t)
	c.writeDeadline.Set(t)
	return nil
}

// SetReadDeadline sets the deadline for current and future calls of Read.
func (c *Conn) SetReadDeadline(t time.Time) error {
	c.readDeadline.Set(t)
	return nil
}

// SetWriteDeadline sets the deadline for current and future calls of Write.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	c.writeDeadline.Set(t)
	return nil
}
