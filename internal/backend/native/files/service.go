// Package files reads, writes, lists and removes the files of a sandbox. It runs in
// the supervisor, as root, and never touches one: helpers do, inside the sandbox and
// as its user. Root receives bounded messages and bytes from them, and no descriptor.
package files

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/model/spec"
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
}

// Service serves the files of one sandbox. Paths are absolute and clean. When a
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
	s := &Service{target: target}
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
}

// Stat describes the file at path, or with noFollow a link there.
func (s *Service) Stat(ctx context.Context, path string, noFollow bool) (info filesmsg.Info, err error) {
	req := filesmsg.Request{Op: filesmsg.Stat, Entry: filesmsg.Entry{Path: []byte(path)}, NoFollow: noFollow}
	err = s.withHelper(ctx, req, func(h *helper) error { return h.await(req, storeInfo(&info)) })
	return info, err
}

// Read passes a regular file's description to opened, and then its content to
// deliver, which must not keep the bytes.
func (s *Service) Read(ctx context.Context, path string, opened func(filesmsg.Info) error, deliver func([]byte) error) error {
	req := filesmsg.Request{Op: filesmsg.Read, Entry: filesmsg.Entry{Path: []byte(path)}}
	return s.withHelper(ctx, req, func(h *helper) error {
		var buffer []byte
		return h.await(req, func(r filesmsg.Reply) error {
			if len(r.Infos) > 0 {
				return opened(r.Infos[0])
			}
			if r.Bytes == 0 {
				return nil
			}
			buffer = slices.Grow(buffer[:0], r.Bytes)[:r.Bytes]
			if _, err := io.ReadFull(h.data, buffer); err != nil {
				return lost(err)
			}
			return deliver(buffer)
		})
	})
}

// List passes what lies beneath path to deliver, in batches.
func (s *Service) List(ctx context.Context, path string, options filesmsg.ListOptions, deliver func([]filesmsg.Info) error) error {
	req := filesmsg.Request{Op: filesmsg.List, Entry: filesmsg.Entry{Path: []byte(path)}, ListOptions: options}
	return s.withHelper(ctx, req, func(h *helper) error {
		return h.await(req, func(r filesmsg.Reply) error {
			if len(r.Infos) == 0 {
				return nil
			}
			return deliver(r.Infos)
		})
	})
}

// Remove removes the file, link or directory at path.
func (s *Service) Remove(ctx context.Context, path string, recursive bool) error {
	req := filesmsg.Request{Op: filesmsg.Remove, Entry: filesmsg.Entry{Path: []byte(path)}, Recursive: recursive}
	remove := func(h *helper) error { return h.await(req, ignore) }
	err := s.withHelperAs(ctx, filesmsg.Owner{}, req, remove)
	if errdefs.ReasonOf(err) != errdefs.PermissionDenied {
		return err
	}
	owner := s.ownerFor(ctx, req)
	if owner == (filesmsg.Owner{}) {
		return err
	}
	if err := s.withHelperAs(ctx, owner, req, remove); !recursive || errdefs.ReasonOf(err) != errdefs.PermissionDenied {
		return err
	}
	// Another user's directory lies in one of root's. That user empties it, and root removes it.
	empty := filesmsg.Request{Op: filesmsg.Empty, Entry: req.Entry}
	if err := s.withHelperAs(ctx, owner, empty, remove); err != nil {
		return err
	}
	return s.withHelperAs(ctx, filesmsg.Owner{}, req, remove)
}

// Write makes an entry. For a regular file it calls next for the content, until
// io.EOF; after any other error the old file stays.
func (s *Service) Write(ctx context.Context, entry filesmsg.Entry, next func() ([]byte, error)) (info filesmsg.Info, err error) {
	req := filesmsg.Request{Op: filesmsg.Write, Entry: entry, Temp: ".cordon-" + rand.Text()}
	err = s.withHelper(ctx, req, func(h *helper) (err error) {
		if entry.Type == filesmsg.Regular {
			err = h.feed(next)
		}
		if err == nil {
			err = h.await(req, storeInfo(&info))
		}
		return err
	})
	return info, err
}

func ignore(filesmsg.Reply) error { return nil }

func storeInfo(info *filesmsg.Info) func(filesmsg.Reply) error {
	return func(r filesmsg.Reply) error {
		if len(r.Infos) > 0 {
			*info = r.Infos[0]
		}
		return nil
	}
}

// withHelper sends req to a helper, and runs finish for the rest of the call. Afterwards,
// even after a panic, the helper is either idle or stopped.
func (s *Service) withHelper(ctx context.Context, req filesmsg.Request, finish func(*helper) error) error {
	return s.withHelperAs(ctx, s.ownerFor(ctx, req), req, finish)
}

// withHelperAs is withHelper for a helper that runs as owner, or if that is zero as the workload's user.
func (s *Service) withHelperAs(ctx context.Context, owner filesmsg.Owner, req filesmsg.Request, finish func(*helper) error) (err error) {
	h, err := s.take(kind{owner, req.Op == filesmsg.Write && !req.FindOwner})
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
		if h.kind == k && h.expiry.Stop() {
			s.idle = slices.Delete(s.idle, i, i+1)
			return h
		}
	}
	return nil
}
