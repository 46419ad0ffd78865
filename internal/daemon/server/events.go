package server

import (
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox"
)

// WatchEvents implements the API.
func (s *Server) WatchEvents(req *cordonv1.WatchEventsRequest, stream cordonv1.SupervisorService_WatchEventsServer) (err error) {
	ctx := stream.Context()
	watch := sandbox.Watch{Viewer: callerOf(ctx), After: req.GetAfter()}
	if req.GetFollow() {
		watch.Follow = s.draining
	}
	if req.GetSandbox() != "" {
		if watch.Sandbox, err = s.find(ctx, req.GetSandbox()); err != nil {
			return err
		}
	}
	// Tells the client that the watch has begun, even if there is no event yet.
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	err = s.manager.Watch(ctx, watch, func(e sandbox.Event) error {
		return stream.Send(&cordonv1.WatchEventsResponse{Event: eventToProto(e)})
	})
	if err == nil && req.GetFollow() && watch.Sandbox == nil {
		return errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down")
	}
	return err
}
