package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/child/files"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

// fileCallPatience is how long a file call waits behind calls that are all blocked
// on their clients. Those clients may in turn be waiting for this call.
const fileCallPatience = time.Minute

// fileCallKind tells apart the calls that a client may nest: a listing around a
// read, around a write.
type fileCallKind int

const (
	// briefCall never waits for its client.
	briefCall fileCallKind = iota
	listCall
	readCall
	writeCall
)

// fileRequest is what every file call has.
type fileRequest struct {
	kind        fileCallKind
	field, path string
	// prepare, unless nil, runs before the call joins the queue.
	prepare func() error
}

// fileCall is a call in progress.
type fileCall struct {
	*files.Helper
	// path is as it is named inside.
	path string
	slot *quota.Slot
}

// toClient wraps send so that the queue knows when the call is blocked in it.
func toClient[T any](c fileCall, send func(T) error) func(T) error {
	return func(message T) error {
		defer c.slot.Blocked()()
		return send(message)
	}
}

// StatFile describes the file at path, or with noFollow a link there.
func (s *Sandbox) StatFile(ctx context.Context, path string, noFollow bool) (info files.Info, err error) {
	err = s.runFileCall(ctx, fileRequest{kind: briefCall, field: "path", path: path}, func(c fileCall) (err error) {
		info, err = c.Stat(c.path, noFollow)
		return err
	})
	return info, err
}

// ReadFile passes a file's description to opened, and then its content to deliver.
func (s *Sandbox) ReadFile(ctx context.Context, path string, opened func(files.Info) error, deliver func([]byte) error) error {
	return s.runFileCall(ctx, fileRequest{kind: readCall, field: "path", path: path}, func(c fileCall) error {
		return c.Read(c.path, toClient(c, opened), toClient(c, deliver))
	})
}

// ListFiles passes what lies beneath path to deliver, in batches.
func (s *Sandbox) ListFiles(ctx context.Context, path string, options files.ListOptions, deliver func([]files.Info) error) error {
	return s.runFileCall(ctx, fileRequest{kind: listCall, field: "path", path: path}, func(c fileCall) error {
		return c.List(c.path, options, toClient(c, deliver))
	})
}

// RemoveFile removes the file, link or directory at path.
func (s *Sandbox) RemoveFile(ctx context.Context, path string, recursive bool) error {
	return s.runFileCall(ctx, fileRequest{kind: briefCall, field: "path", path: path}, func(c fileCall) error { return c.Remove(c.path, recursive) })
}

// WriteFile makes an entry. A regular file's content comes from next, until io.EOF.
func (s *Sandbox) WriteFile(ctx context.Context, entry files.Entry, next func() ([]byte, error)) (info files.Info, err error) {
	request := fileRequest{kind: writeCall, field: "start.path", path: string(entry.Path)}
	var first []byte
	var ended bool
	if entry.Type == files.Regular {
		// A write joins the queue only once it has content. Otherwise it could
		// hold a slot while the read that feeds it waits for one.
		request.prepare = func() (err error) {
			if first, err = next(); errors.Is(err, io.EOF) {
				ended, err = true, nil
			}
			return err
		}
	}
	err = s.runFileCall(ctx, request, func(c fileCall) (err error) {
		entry.Path = []byte(c.path)
		info, err = c.Write(entry, func() (data []byte, err error) {
			switch {
			case ended:
				return nil, io.EOF
			case first != nil:
				data, first = first, nil
				return data, nil
			}
			defer c.slot.Blocked()()
			return next()
		})
		return err
	})
	return info, err
}

// runFileCall waits for the request's turn, and lends a helper to do. do may wait
// on its client for ever, so it is the helper that holds the sandbox, and not do.
func (s *Sandbox) runFileCall(ctx context.Context, request fileRequest, do func(fileCall) error) error {
	// What would fail after the wait fails at once.
	release, err := s.admitCommand(ctx)
	if err != nil {
		return err
	}
	path, err := s.filePath(request.field, request.path)
	if err != nil {
		release()
		return err
	}
	defer s.markBusy()()
	release()
	slot, err := s.awaitFileSlot(ctx, request)
	if err != nil {
		return err
	}
	defer slot.Release()

	if release, err = s.admitCommand(ctx); err != nil {
		return err
	}
	h, err := s.borrowHelper(request.kind == writeCall)
	release()
	if err != nil {
		return err
	}
	defer h.releaseQuota()

	why, err := s.lend(ctx, h, func() error { return do(fileCall{h.Helper, path, slot}) })
	switch {
	case !errors.Is(err, files.ErrLost):
		return err
	case why != nil:
		return why
	case s.life.Err() != nil:
		return s.hasEnded()
	case h.starved != "":
		return errdefs.New(errdefs.QuotaExceeded, "", "cannot write %q: %s", path, h.starved)
	}
	return fmt.Errorf("%q: %w", path, err)
}

// awaitFileSlot waits until the owner has room for one more file call, or until
// the call is cancelled or the sandbox ends.
func (s *Sandbox) awaitFileSlot(ctx context.Context, request fileRequest) (*quota.Slot, error) {
	if request.prepare != nil {
		if err := request.prepare(); err != nil {
			return nil, err
		}
	}
	ctx, done := s.bound(ctx)
	defer done()
	limit := s.manager.Config().PerCaller.FileCalls
	slot, err := s.manager.fileCalls.Wait(ctx, quota.Request{UID: s.owner.UID, Kind: int(request.kind), Limit: limit, Patience: fileCallPatience})
	switch {
	case errors.Is(err, quota.ErrStalled):
		return nil, errdefs.New(errdefs.QuotaExceeded, "",
			"uid %d is at its limit of %d file calls, and their clients have moved no data for %v; finish or cancel some, or ask the operator to raise per_caller.file_calls",
			s.owner.UID, limit, fileCallPatience)
	case err != nil && s.life.Err() != nil:
		return nil, s.hasEnded()
	}
	return slot, err
}

// lend runs do, and then parks or stops the helper, even after a panic. cut is
// why the helper was stopped before do had returned, if it was.
func (s *Sandbox) lend(ctx context.Context, h *fileHelper, do func() error) (cut, err error) {
	done := make(chan struct{})
	var watching sync.WaitGroup
	var why error
	watching.Go(func() {
		if why = s.awaitCut(ctx, done); why != nil {
			h.stop()
		}
	})
	defer func() {
		close(done)
		watching.Wait()
		if cut = why; cut != nil || !h.Ready() || !s.parkHelper(h) {
			h.stop()
		}
	}()
	return nil, do()
}

func (s *Sandbox) filePath(field, path string) (string, error) {
	if path == "" {
		return "", errdefs.New(errdefs.InvalidArgument, field, "a path is required")
	}
	if path = s.spec.Inside(path); len(path) > files.MaxPath || strings.Contains(path, "\x00") {
		return "", errdefs.New(errdefs.InvalidArgument, field, "%.80q is over %d bytes long or has a NUL byte", path, files.MaxPath)
	}
	return path, nil
}

// awaitCut returns why a file call cannot go on, or nil once it is done.
func (s *Sandbox) awaitCut(ctx context.Context, done <-chan struct{}) error {
	for {
		// Taken first, so that no pause falls between the two.
		changed := s.events.Changed()
		if s.Info().State == Paused {
			return s.notRunning("was paused during the call; resume it and try again")
		}
		select {
		case <-changed:
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-s.life.Done():
			return s.hasEnded()
		}
	}
}
