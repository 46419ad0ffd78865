package server

import (
	"context"
	"errors"
	"io"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
)

const forwardBuffer = 64 << 10

// Forward implements the API.
func (s *Server) Forward(stream cordonv1.SupervisorService_ForwardServer) error {
	ctx, abort := context.WithCancelCause(stream.Context())
	defer abort(nil)
	first, err := stream.Recv()
	if first.GetStart() == nil {
		return errNoStart(err)
	}
	port, err := portFromProto(first.GetStart().GetPort(), "start.port")
	if err != nil {
		return err
	}
	box, err := s.find(ctx, first.GetStart().GetSandbox())
	if err != nil {
		return err
	}
	conn, open, done, err := box.Dial(ctx, port)
	if err != nil {
		return err
	}
	defer done()
	if err := stream.Send(&cordonv1.ForwardResponse{}); err != nil {
		return err
	}

	// This goroutine ends when the handler returns, which fails its Recv.
	inbound := make(chan struct{})
	go func() {
		defer close(inbound)
		if err := forwardIn(stream, conn); err != nil {
			abort(err)
		}
	}()
	if err = forwardOut(stream, conn); err == nil {
		select {
		case <-inbound:
		case <-open.Done():
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func forwardIn(stream cordonv1.SupervisorService_ForwardServer, conn backend.Conn) error {
	for {
		req, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF):
			_ = conn.CloseWrite()
			return nil
		case err != nil:
			return err
		case req.GetStart() != nil:
			return invalid("start", "only the first message may be a start")
		}
		if _, err := conn.Write(req.GetData()); err != nil {
			// A server may answer and close without reading everything.
			return nil //nolint:nilerr // Its answer is still to be delivered, and the read side sees any reset.
		}
	}
}

func forwardOut(stream cordonv1.SupervisorService_ForwardServer, conn backend.Conn) error {
	buffer := make([]byte, forwardBuffer)
	for {
		n, err := conn.Read(buffer)
		if errors.Is(err, io.EOF) {
			return stream.Send(&cordonv1.ForwardResponse{End: true})
		}
		if err != nil {
			return errdefs.New(errdefs.PortUnreachable, "", "the connection in the sandbox broke: %w", err)
		}
		if err := stream.Send(&cordonv1.ForwardResponse{Data: buffer[:n]}); err != nil {
			return err
		}
	}
}
