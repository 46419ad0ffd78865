// Package files puts the API's checks and quotas in front of a back end's file calls.
// It runs in the supervisor, as root, and touches no file itself.
package files

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

// patience is how long a call waits behind calls that are all blocked on their
// clients. Those clients may in turn be waiting for this call.
const patience = time.Minute

// kind tells apart the calls that a client may nest: a listing around a read, around a write.
type kind int

const (
	// briefCall never waits for its client.
	briefCall kind = iota
	listCall
	readCall
	writeCall
)

// Sandbox is what Calls needs of a sandbox's life cycle.
type Sandbox interface {
	// Begin fails unless the sandbox can take a call. Otherwise the sandbox does not count
	// as idle until done. The context that it returns is cancelled if the sandbox ends,
	// with the error to report as its cause.
	Begin(context.Context) (_ context.Context, done func(), _ error)
	// Inside returns the clean, absolute path that a caller's path means in the sandbox.
	Inside(path string) string
	// Serve runs fn if the sandbox can still take a call, and cancels fn's context if the
	// sandbox is paused meanwhile.
	Serve(ctx context.Context, fn func(context.Context, backend.Files) error) error
}

// Calls are the API's file calls on one sandbox. Each checks its path, waits until the
// owner has room for one more, and then does as the back end's method of the same name.
type Calls struct {
	Sandbox Sandbox
	// Queue is shared by all sandboxes. It lets Owner run Limit calls at a time.
	Queue *quota.Queue
	Owner uint32
	Limit int
}

// call is an admitted call.
type call struct {
	backend.Files
	// path is as it is named inside.
	path string
	slot *quota.Slot
}

// toClient wraps send so that the queue knows when the call is blocked in it.
func toClient[T any](c call, send func(T) error) func(T) error {
	return func(message T) error {
		defer c.slot.Blocked()()
		return send(message)
	}
}

// Stat describes the file at path, or with noFollow a link there.
func (cs Calls) Stat(ctx context.Context, path string, noFollow bool) (info filesmsg.Info, err error) {
	err = cs.run(ctx, briefCall, path, nil, func(ctx context.Context, c call) (err error) {
		info, err = c.Stat(ctx, c.path, noFollow)
		return err
	})
	return info, err
}

// Read passes a file's description to opened, and then its content to deliver.
func (cs Calls) Read(ctx context.Context, path string, opened func(filesmsg.Info) error, deliver func([]byte) error) error {
	return cs.run(ctx, readCall, path, nil, func(ctx context.Context, c call) error {
		return c.Read(ctx, c.path, toClient(c, opened), toClient(c, deliver))
	})
}

// List passes what lies beneath path to deliver, in batches.
func (cs Calls) List(ctx context.Context, path string, options filesmsg.ListOptions, deliver func([]filesmsg.Info) error) error {
	return cs.run(ctx, listCall, path, nil, func(ctx context.Context, c call) error {
		return c.List(ctx, c.path, options, toClient(c, deliver))
	})
}

// Remove removes the file, link or directory at path.
func (cs Calls) Remove(ctx context.Context, path string, recursive bool) error {
	return cs.run(ctx, briefCall, path, nil, func(ctx context.Context, c call) error { return c.Remove(ctx, c.path, recursive) })
}

// Write makes an entry. A regular file's content comes from next, until io.EOF.
func (cs Calls) Write(ctx context.Context, entry filesmsg.Entry, next func() ([]byte, error)) (info filesmsg.Info, err error) {
	var first []byte
	var ended bool
	// A write joins the queue only once it has content. Otherwise it could
	// hold a slot while the read that feeds it waits for one.
	awaitContent := func() (err error) {
		if entry.Type != filesmsg.Regular {
			return nil
		}
		if first, err = next(); errors.Is(err, io.EOF) {
			ended, err = true, nil
		}
		return err
	}
	err = cs.run(ctx, writeCall, string(entry.Path), awaitContent, func(ctx context.Context, c call) (err error) {
		entry.Path = []byte(c.path)
		info, err = c.Write(ctx, entry, func() (data []byte, err error) {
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

// run admits a call and runs do. beforeQueue, unless nil, runs before the call joins the queue.
func (cs Calls) run(ctx context.Context, k kind, path string, beforeQueue func() error, do func(context.Context, call) error) error {
	// What would fail after the wait fails at once.
	ctx, done, err := cs.Sandbox.Begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if path, err = cs.checkPath(k, path); err == nil && beforeQueue != nil {
		err = beforeQueue()
	}
	if err != nil {
		return err
	}
	slot, err := cs.Queue.Wait(ctx, quota.Request{UID: cs.Owner, Kind: int(k), Limit: cs.Limit, Patience: patience})
	if errors.Is(err, quota.ErrStalled) {
		return errdefs.New(errdefs.QuotaExceeded, "",
			"uid %d is at its limit of %d file calls, and their clients have moved no data for %v; finish or cancel some, or ask the operator to raise per_caller.file_calls",
			cs.Owner, cs.Limit, patience)
	} else if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	defer slot.Release()
	return cs.Sandbox.Serve(ctx, func(ctx context.Context, s backend.Files) error { return do(ctx, call{s, path, slot}) })
}

// checkPath returns a caller's path as it is named inside.
func (cs Calls) checkPath(k kind, path string) (string, error) {
	field := "path"
	if k == writeCall {
		field = "start.path"
	}
	if path == "" {
		return "", errdefs.New(errdefs.InvalidArgument, field, "a path is required")
	}
	if path = cs.Sandbox.Inside(path); len(path) > filesmsg.MaxPath || strings.Contains(path, "\x00") {
		return "", errdefs.New(errdefs.InvalidArgument, field, "%.80q is over %d bytes long or has a NUL byte", path, filesmsg.MaxPath)
	}
	return path, nil
}
