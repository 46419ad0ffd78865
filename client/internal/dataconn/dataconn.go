// Package dataconn moves the messages of a call that has carried much data to a connection of
// their own, which is about twice as fast as gRPC's. If the supervisor refuses one, the call
// goes on as it was. It needs no privilege. docs/commands.md describes the exchange.
package dataconn

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"io"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/cordon/cordon/client/internal/frame"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

const (
	tokenKey = "cordon-data-token"
	// moveAfter is more than a stream's window, so the supervisor knows the token by then.
	moveAfter       = 2 << 20
	lengthBytes     = 4
	maxMessageBytes = 257 << 10
)

// Interceptor returns what offers to move the calls to the supervisor at socket. A call's
// context must be cancelled once the call is over.
func Interceptor(socket string) grpc.StreamClientInterceptor {
	return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		switch method {
		case cordonv1.SupervisorService_Exec_FullMethodName, cordonv1.SupervisorService_Attach_FullMethodName,
			cordonv1.SupervisorService_ReadFile_FullMethodName, cordonv1.SupervisorService_WriteFile_FullMethodName:
		default:
			return open(ctx, desc, cc, method, opts...)
		}
		token := rand.Text()
		inner, err := open(metadata.AppendToOutgoingContext(ctx, tokenKey, token), desc, cc, method, opts...)
		if err != nil {
			return nil, err
		}
		s := stream{ClientStream: inner, ctx: ctx, socket: socket, token: token}
		if desc.ServerStreams {
			return &responses{stream: s}, nil
		}
		return &requests{stream: s}, nil
	}
}

type stream struct {
	grpc.ClientStream
	ctx           context.Context
	socket, token string
	// carried counts the bytes that have gone through gRPC.
	carried int
	conn    net.Conn
}

// count notes a message that has gone through gRPC, and tries to connect after the one that makes it worthwhile.
func (s *stream) count(size int) {
	if s.carried += size; s.carried < moveAfter || s.carried-size >= moveAfter {
		return
	}
	conn, err := new(net.Dialer).DialContext(s.ctx, "unix", s.socket)
	if err != nil {
		return
	}
	context.AfterFunc(s.ctx, func() { _ = conn.Close() })
	var answer [3]byte
	if _, err = fmt.Fprintf(conn, "DATA %s\n", s.token); err == nil {
		_, err = io.ReadFull(conn, answer[:])
	}
	if err != nil || string(answer[:]) != "OK\n" {
		_ = conn.Close()
		return
	}
	_ = conn.(*net.UnixConn).SetWriteBuffer(maxMessageBytes) // A failure only costs speed.
	s.conn = conn
}

// responses is a stream whose responses can move.
type responses struct {
	stream
	moved bool
}

func (s *responses) RecvMsg(message any) error {
	if !s.moved {
		if err := s.ClientStream.RecvMsg(message); err != nil {
			return err
		}
		if size := proto.Size(message.(proto.Message)); size > 0 || s.conn == nil {
			s.count(size)
			return nil
		}
		s.moved = true
	}
	var length [lengthBytes]byte
	_, err := io.ReadFull(s.conn, length[:])
	if size := binary.BigEndian.Uint32(length[:]); err == nil && size <= maxMessageBytes {
		if frame.Decode(message, int(size), func(wire []byte) error { _, err := io.ReadFull(s.conn, wire); return err }) == nil {
			return nil
		}
	}
	// No message follows on the stream, which says why the connection has ended.
	_ = s.conn.Close()
	return s.ClientStream.RecvMsg(message)
}

// requests is a stream whose requests can move.
type requests struct {
	stream
	// buffer is nil until they have.
	buffer []byte
}

func (s *requests) SendMsg(message any) (err error) {
	if s.conn == nil {
		if err = s.ClientStream.SendMsg(message); err == nil {
			s.count(proto.Size(message.(proto.Message)))
		}
		return err
	}
	if s.buffer == nil {
		s.buffer = make([]byte, lengthBytes)
		if err := s.ClientStream.SendMsg(&emptypb.Empty{}); err != nil {
			return err
		}
	}
	if s.buffer, err = (proto.MarshalOptions{}).MarshalAppend(s.buffer[:lengthBytes], message.(proto.Message)); err != nil {
		return err
	}
	binary.BigEndian.PutUint32(s.buffer, uint32(len(s.buffer)-lengthBytes)) //nolint:gosec // It holds one chunk at most.
	if _, err := s.conn.Write(s.buffer); err != nil {
		return io.EOF // As with gRPC, the reason is waiting to be received.
	}
	return nil
}

func (s *requests) CloseSend() error {
	if s.conn != nil {
		_ = s.conn.Close() // The supervisor can still read what has been written.
	}
	return s.ClientStream.CloseSend()
}
