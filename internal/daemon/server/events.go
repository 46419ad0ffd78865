package server

import (
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/watch"
)

// WatchEvents implements the API.
func (s *Server) WatchEvents(req *cordonv1.WatchEventsRequest, stream cordonv1.SupervisorService_WatchEventsServer) (err error) {
	ctx := stream.Context()
	request := watch.Request{Viewer: callerOf(ctx), After: req.GetAfter()}
	if req.GetFollow() {
		request.Follow = s.draining
	}
	if req.GetSandbox() != "" {
		if request.Sandbox, err = s.find(ctx, req.GetSandbox()); err != nil {
			return err
		}
	}
	// Tells the client that the watch has begun, even if there is no event yet.
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	err = watch.Run(ctx, s.manager, request, func(e watch.Event) error {
		return stream.Send(&cordonv1.WatchEventsResponse{Event: eventToProto(e)})
	})
	if err == nil && req.GetFollow() && request.Sandbox == nil {
		return errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down")
	}
	return err
}
