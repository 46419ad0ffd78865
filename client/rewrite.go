package client

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// Rewrite lets a program put its own words in place of the supervisor's, as supctl does
// with each [cordonv1.Advice]. The client passes every response and every [Error] from the
// supervisor to these functions before it uses them. They may change their argument, must
// not keep it, and are called concurrently. Either may be nil.
func Rewrite(response func(proto.Message), failure func(*Error)) Option {
	return func(c *Client) { c.rewriteResponse, c.rewriteError = response, failure }
}

// received passes a response to Rewrite's function unless err is set, and returns err.
func (c *Client) received(response any, err error) error {
	if message, ok := response.(proto.Message); ok && err == nil && c.rewriteResponse != nil {
		c.rewriteResponse(message)
	}
	return err
}

func (c *Client) rewriteUnary(ctx context.Context, method string, req, resp any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return c.received(resp, invoke(ctx, method, req, resp, conn, opts...))
}

func (c *Client) rewriteStream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, opts...)
	if err != nil || c.rewriteResponse == nil {
		return stream, err
	}
	return rewritingStream{stream, c}, nil
}

type rewritingStream struct {
	grpc.ClientStream
	client *Client
}

func (s rewritingStream) RecvMsg(response any) error {
	return s.client.received(response, s.ClientStream.RecvMsg(response))
}
