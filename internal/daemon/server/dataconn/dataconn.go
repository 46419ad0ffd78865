// Package dataconn moves the messages of a call with much data to a connection of their own, where
// they are neither cut into HTTP/2's frames of 16 KiB nor copied through its queues. It runs as root.
//
// A call offers a token in its metadata. At any time its client may connect again and name that
// token. The side that has the data then sends one empty message on the stream, and all its further
// messages on the connection, each after its length. The status stays on the stream.
// docs/commands.md describes the exchange.
package dataconn

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/daemon/meter"
	"github.com/cordon/cordon/internal/daemon/server/codec"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

const (
	// Word begins the line with which a client connects.
	Word = "DATA"

	tokenKey      = "cordon-data-token"
	maxTokenBytes = 64
	lengthBytes   = 4
	// MaxMessageBytes holds a full chunk of output or of a file.
	MaxMessageBytes = 257 << 10
	// heldBytes stands for a connection's buffers, the kernel's included.
	heldBytes = 3 * MaxMessageBytes
	// maxPerCaller keeps a caller's transfers from using up its per_caller.connections.
	maxPerCaller = 32
)

// key names a call. Only its own caller can connect to it.
type key struct {
	uid   uint32
	token string
}

// Calls has the calls that a client may connect to. The zero value is empty.
type Calls struct {
	waiting   sync.Map // of *stream, by key
	connected quota.Counter
}

// Offer returns a stream that its client can move, if it has asked to.
func (c *Calls) Offer(inner grpc.ServerStream, method string, uid uint32, held *meter.Call) grpc.ServerStream {
	switch method {
	case cordonv1.SupervisorService_Exec_FullMethodName, cordonv1.SupervisorService_Attach_FullMethodName,
		cordonv1.SupervisorService_ReadFile_FullMethodName, cordonv1.SupervisorService_WriteFile_FullMethodName:
	default:
		return inner
	}
	tokens := metadata.ValueFromIncomingContext(inner.Context(), tokenKey)
	if len(tokens) != 1 || len(tokens[0]) > maxTokenBytes {
		return inner
	}
	s := &stream{ServerStream: inner, held: held, inbound: method == cordonv1.SupervisorService_WriteFile_FullMethodName}
	s.ctx, s.cancel = context.WithCancel(inner.Context())
	k := key{uid, tokens[0]}
	c.waiting.Store(k, s)
	context.AfterFunc(s.ctx, func() { c.waiting.CompareAndDelete(k, s) })
	return s
}

// Connect gives conn to the caller's call that has offered token, and answers the client. Unless it
// fails, it closes conn when the call ends.
func (c *Calls) Connect(uid uint32, token string, conn io.ReadWriteCloser) error {
	found, _ := c.waiting.LoadAndDelete(key{uid, token})
	s, ok := found.(*stream)
	if !ok {
		return errors.New("no call of yours has offered that token")
	}
	if c.connected.Add(uid, 1) > maxPerCaller || !s.held.TryAdd(heldBytes) {
		c.connected.Add(uid, -1)
		return errors.New("you have too many data connections, or too little left of per_caller.buffers")
	}
	context.AfterFunc(s.ctx, func() {
		c.connected.Add(uid, -1)
		_ = conn.Close() // The client can still read what has been written.
	})
	// No message may come before the answer, and one may come straight after it.
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conn = conn
	_, _ = io.WriteString(conn, "OK\n") // If the client has gone, the next message fails too.
	return nil
}

// stream is a call whose requests can move if inbound is set, and otherwise whose responses can.
type stream struct {
	grpc.ServerStream
	ctx     context.Context
	cancel  context.CancelFunc
	held    *meter.Call
	inbound bool

	mu   sync.Mutex
	conn io.ReadWriter
	// buffer is nil until the messages have moved.
	buffer []byte
}

func (s *stream) Context() context.Context { return s.ctx }

func (s *stream) connection() io.ReadWriter {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn
}

// broken ends the call, as the loss of the stream's own connection would.
func (s *stream) broken() error {
	s.cancel()
	return context.Canceled
}

func (s *stream) SendMsg(message any) (err error) {
	conn := s.connection()
	if conn == nil || s.inbound {
		return s.ServerStream.SendMsg(message)
	}
	if s.buffer == nil {
		s.buffer = make([]byte, lengthBytes)
		if err := s.ServerStream.SendMsg(&emptypb.Empty{}); err != nil {
			return err
		}
	}
	if s.buffer, err = (proto.MarshalOptions{}).MarshalAppend(s.buffer[:lengthBytes], message.(proto.Message)); err != nil {
		return err
	}
	binary.BigEndian.PutUint32(s.buffer, uint32(len(s.buffer)-lengthBytes)) //nolint:gosec // It holds one chunk at most.
	if _, err := conn.Write(s.buffer); err != nil {
		return s.broken()
	}
	return nil
}

func (s *stream) RecvMsg(message any) error {
	if !s.inbound || s.buffer == nil {
		err := s.ServerStream.RecvMsg(message)
		if !s.inbound || err != nil || proto.Size(message.(proto.Message)) > 0 || s.connection() == nil {
			return err
		}
		s.buffer = make([]byte, MaxMessageBytes)
	}
	conn := s.connection()
	if _, err := io.ReadFull(conn, s.buffer[:lengthBytes]); errors.Is(err, io.EOF) {
		return io.EOF
	} else if err != nil {
		return s.broken()
	}
	size := binary.BigEndian.Uint32(s.buffer)
	if size > MaxMessageBytes {
		return errdefs.New(errdefs.InvalidArgument, "data", "a message on a data connection has at most %d bytes, and this one has %d", MaxMessageBytes, size)
	}
	if _, err := io.ReadFull(conn, s.buffer[:size]); err != nil {
		return s.broken()
	}
	return codec.Decode(s.buffer[:size], message.(proto.Message))
}
