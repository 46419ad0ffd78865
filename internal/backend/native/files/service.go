// Package files reads, writes, lists and removes the files of a sandbox. It runs in
// the supervisor, as root, and never touches one: helpers do, inside the sandbox and
// as its user. Root receives bounded messages and bytes from them, and no descriptor.
package files

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// Starting a helper costs many times what a small file does, so up to maxIdle
	// of them wait idleTime for the next call.
	maxIdle  = 8
	idleTime = time.Second
	// roomyPids is the pid limit from which the workload will not miss the
	// threads of idle writers.
	roomyPids = 512
)

// Target says how helpers enter a sandbox.
type Target struct {
	// Setup is completed with descriptors for each helper.
	Setup  filesmsg.Setup
	Cgroup *cgroup.Sandbox
	// Limits are the workload's, which apply to a helper that writes.
	Limits spec.Limits
	// FirstID, unless 0, is the first of the ids of the sandbox's other users.
	FirstID int
	// FixedMounts says that no mount of the sandbox's is guarded, watched or replaced to protect the
	// host's files, so that a copy of them is as safe as they are.
	FixedMounts bool
	// StartInGuest, unless nil, starts a helper inside a gVisor sandbox, and returns its connection and its socket
	// for data. Ids are then the sandbox's own, and Cgroup and Limits are not used.
	StartInGuest func() (*ipc.Conn, *os.File, error)
	// Enclosure comes with StartInGuest. It serves the same files on the host's kernel, and is closed with the service.
	Enclosure backend.Files

	// privileged has the helper keep the capabilities of the sandbox's root.
	privileged bool
}

// Service serves the files of one sandbox. When a
// call's context ends its helper is stopped at once, even if the call is blocked
// in a callback, and the call returns the context's cause.
type Service struct {
	target Target
	// open ends at Close.
	open  context.Context
	close context.CancelFunc
	// running counts the helpers. mu orders its Add with Close, and guards idle.
	running sync.WaitGroup
	mu      sync.Mutex
	idle    []*helper
}

// NewService returns a service that has no helper yet. The caller must call Close.
func NewService(target Target) *Service {
	s := &Service{target: target.withIDMaps()}
	s.open, s.close = context.WithCancel(context.Background())
	return s
}

// Close stops every helper, and returns once they and their cgroups have gone. Call it
// before the sandbox is killed, so that an unfinished write leaves no temporary file.
func (s *Service) Close() {
	s.mu.Lock()
	s.close()
	s.mu.Unlock()
	s.running.Wait()
	if s.target.Enclosure != nil {
		s.target.Enclosure.Close()
	}
}

// Do implements backend.Files.
func (s *Service) Do(ctx context.Context, req filesmsg.Request, stream backend.FileStream) error {
	if !s.target.hasUsers() && (req.User != "" || req.Owner != "") {
		return errdefs.New(errdefs.InvalidArgument, "user", "only a sandbox whose commands are root has other users")
	}
	who, err := s.actorFor(ctx, &req)
	if err != nil {
		return err
	}
	switch {
	case req.Op.Writes():
		req.Temp = filesmsg.TempPrefix + rand.Text()
	case req.Op == filesmsg.Remove && who == nil:
		return s.remove(ctx, req)
	}
	// A batch skips the entries that need another user.
	if who == nil && req.Entries == nil {
		who = s.ownerFor(ctx, req)
	}
	return s.withHelper(ctx, who, req, func(h *helper) error {
		if s.target.Enclosure != nil {
			stream.Reply = s.withACLs(ctx, h, stream.Reply)
		}
		return h.finish(req, stream)
	})
}

// remove removes a file as the workload's user, or else as the other user who stands in the way.
func (s *Service) remove(ctx context.Context, req filesmsg.Request) error {
	remove := func(h *helper) error { return h.await(req, ignore) }
	err := s.withHelper(ctx, nil, req, remove)
	if errdefs.ReasonOf(err) != errdefs.PermissionDenied {
		return err
	}
	owner := s.ownerFor(ctx, req)
	if owner == nil {
		return err
	}
	if err := s.withHelper(ctx, owner, req, remove); !req.Recursive || errdefs.ReasonOf(err) != errdefs.PermissionDenied {
		return err
	}
	// Another user's directory lies in one of root's. That user empties it, and root removes it.
	empty := filesmsg.Request{Op: filesmsg.Empty, Entry: req.Entry}
	if err := s.withHelper(ctx, owner, empty, remove); err != nil {
		return err
	}
	return s.withHelper(ctx, nil, req, remove)
}

func ignore(filesmsg.Reply) error { return nil }

// withHelper sends req to a helper that runs as who, or if that is nil as the workload's user, and runs
// finish for the rest of the call. Afterwards, even after a panic, the helper is either idle or stopped.
func (s *Service) withHelper(ctx context.Context, who *actor, req filesmsg.Request, finish func(*helper) error) (err error) {
	h, err := s.take(kind{who, req.Op.Writes() && !req.FindOwner && s.target.StartInGuest == nil, req.Op == filesmsg.Watch && !req.FindOwner})
	if err != nil {
		return fmt.Errorf("start a file helper: %w", err)
	}
	unwatch := context.AfterFunc(ctx, h.stop)
	defer func() {
		cancelled := !unwatch()
		if cancelled || !h.isReady() || !s.putIdle(h) {
			h.stop()
		}
		switch {
		case !errors.Is(err, errLost):
		case cancelled:
			err = context.Cause(ctx)
		case h.limitReached != "":
			err = errdefs.New(errdefs.QuotaExceeded, "", "cannot write %q: %s", req.Path, h.limitReached)
		default:
			err = fmt.Errorf("%q: %w", req.Path, err)
		}
	}()
	if h.writes {
		h.writing.Store(&req)
	}
	h.send(req)
	if err = finish(h); err == nil {
		h.writing.Store(nil)
	}
	return err
}

// take returns an idle helper of the right kind, or else a new one.
func (s *Service) take(k kind) (*helper, error) {
	for h := s.takeIdle(k); h != nil; h = s.takeIdle(k) {
		if h.isReady() {
			return h, nil
		}
		h.stop()
	}
	s.mu.Lock()
	err := s.open.Err()
	if err == nil {
		s.running.Add(1)
	}
	s.mu.Unlock()
	if err != nil {
		return nil, err
	}
	h, err := startHelper(s.target, k)
	if err != nil {
		s.running.Done()
		return nil, err
	}
	wanted, unwant := context.WithCancel(s.open)
	h.stop = sync.OnceFunc(func() {
		defer s.running.Done()
		unwant()
		h.destroy()
	})
	context.AfterFunc(wanted, h.stop)
	return h, nil
}

// putIdle keeps a helper for a later call, and reports whether there was room for it.
func (s *Service) putIdle(h *helper) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.idle) >= maxIdle || h.writes && s.target.Limits.Pids < roomyPids {
		return false
	}
	s.idle = append(s.idle, h)
	h.expiry = time.AfterFunc(idleTime, func() {
		s.mu.Lock()
		s.idle = slices.DeleteFunc(s.idle, func(other *helper) bool { return other == h })
		s.mu.Unlock()
		h.stop()
	})
	return true
}

// takeIdle takes the helper that became idle last, so that surplus ones expire.
func (s *Service) takeIdle(k kind) *helper {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, h := range slices.Backward(s.idle) {
		if h.equals(k) && h.expiry.Stop() {
			s.idle = slices.Delete(s.idle, i, i+1)
			return h
		}
	}
	return nil
}
