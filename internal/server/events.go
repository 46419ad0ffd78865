package server

import (
	"context"
	"os"
	"syscall"

	"google.golang.org/protobuf/encoding/protojson"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/caller"
	"github.com/cordon/cordon/internal/config"
	"github.com/cordon/cordon/internal/errdefs"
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

// OpenAudit opens an audit file for appending, creating it for root alone.
func OpenAudit(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0o600)
}

// Audit appends every event, as a line of JSON, to the file that the config
// names, until Stop. It is a watcher like any other: a slow disk gives a gap in
// the file, and holds nothing up. A reload reopens the file, for log rotation.
func (s *Server) Audit(ctx context.Context) error {
	var file *os.File
	var openedFor *config.Config
	defer func() { _ = file.Close() }()
	failing := false
	write := func(e sandbox.Event) (err error) {
		cfg := s.manager.Config()
		if cfg.AuditLog == "" {
			return nil
		}
		if cfg != openedFor || failing {
			_ = file.Close()
			if file, err = OpenAudit(cfg.AuditLog); err != nil {
				return err
			}
			openedFor = cfg
		}
		line, err := protojson.Marshal(eventToProto(e))
		if err == nil {
			_, err = file.Write(append(line, '\n'))
		}
		return err
	}
	return s.manager.Watch(ctx, sandbox.Watch{Viewer: caller.Identity{Admin: true}, Follow: s.draining, Name: "audit"}, func(e sandbox.Event) error {
		err := write(e)
		if err != nil && !failing {
			s.log.Error("cannot write the audit log; events are missing from it from here on", "sandbox", e.SandboxID, "sequence", e.Sequence, "error", err)
		}
		failing = err != nil
		return nil
	})
}
