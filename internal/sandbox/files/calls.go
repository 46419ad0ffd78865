// Package files puts the API's checks and quotas in front of a back end's file calls.
// It runs in the supervisor, as root, and touches no file itself.
package files

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"path"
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

// Calls are the API's file calls on one sandbox.
type Calls struct {
	Sandbox Sandbox
	// Quotas are shared by all sandboxes.
	Quotas *quota.Callers
	Owner  uint32
}

// Do checks a request's paths, waits until the owner has room for one more call, and then does as
// the back end's method of the same name.
func (cs Calls) Do(ctx context.Context, req filesmsg.Request, stream backend.FileStream) error {
	// What would fail after the wait fails at once.
	ctx, done, err := cs.Sandbox.Begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if err := cs.checkPaths(&req); err != nil {
		return err
	}
	serve := func(ctx context.Context, files backend.Files) error { return files.Do(ctx, req, stream) }
	k, limits := briefCall, cs.Quotas.Limits()
	switch req.Op {
	case filesmsg.Watch:
		// A watch has no end of its own, so it must not hold a place in the queue.
		release, err := cs.Quotas.FileWatches.Take(cs.Owner, limits.FileWatches, "file_watches")
		if err != nil {
			return err
		}
		defer release()
		return cs.Sandbox.Serve(ctx, serve)
	case filesmsg.List:
		k = listCall
	case filesmsg.Read:
		k = readCall
	case filesmsg.Write:
		// A write joins the queue only once it has content. Otherwise it could
		// hold a slot while the read that feeds it waits for one.
		if k = writeCall; req.Type == filesmsg.Regular {
			if stream.Content, err = awaitContent(stream.Content); err != nil {
				return err
			}
		}
	}
	slot, err := cs.Quotas.FileCalls.Wait(ctx, quota.Request{UID: cs.Owner, Kind: int(k), Limit: limits.FileCalls, Patience: patience})
	if errors.Is(err, quota.ErrStalled) {
		return errdefs.New(errdefs.QuotaExceeded, "",
			"uid %d is at its limit of %d file calls, and their clients have moved no data for %v; finish or cancel some, or ask the operator to raise per_caller.file_calls",
			cs.Owner, limits.FileCalls, patience)
	} else if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	defer slot.Release()
	next := stream.Content
	stream = backend.FileStream{Reply: toClient(slot, stream.Reply), Data: toClient(slot, stream.Data), Content: func() ([]byte, error) {
		defer slot.Blocked()()
		return next()
	}}
	return cs.Sandbox.Serve(ctx, serve)
}

// toClient wraps send, unless it is nil, so that the queue knows when the call is blocked in it.
func toClient[T any](slot *quota.Slot, send func(T) error) func(T) error {
	if send == nil {
		return nil
	}
	return func(message T) error {
		defer slot.Blocked()()
		return send(message)
	}
}

// awaitContent waits for the first piece of a file, and returns a function that yields the whole file.
func awaitContent(next func() ([]byte, error)) (func() ([]byte, error), error) {
	first, err := next()
	if errors.Is(err, io.EOF) {
		return func() ([]byte, error) { return nil, io.EOF }, nil
	}
	return func() (data []byte, err error) {
		if data, first = first, nil; data != nil {
			return data, nil
		}
		return next()
	}, err
}

// checkPaths changes a request's paths to those that are meant inside.
func (cs Calls) checkPaths(req *filesmsg.Request) (err error) {
	if req.Entries != nil {
		for i := 0; i < len(req.Entries) && err == nil; i++ {
			req.Entries[i].Path, err = cs.checkPath("path", string(req.Entries[i].Path), req.User)
		}
		// An error about the whole call names the first.
		req.Path = req.Entries[0].Path
		return err
	}
	field := "path"
	if req.Op == filesmsg.Write {
		field = "start.path"
	}
	if req.Path, err = cs.checkPath(field, string(req.Path), req.User); err == nil && req.Op == filesmsg.Rename {
		req.NewPath, err = cs.checkPath("new_path", string(req.NewPath), req.User)
	}
	return err
}

// checkPath returns a caller's path as it is named inside. One that starts at a user's home stays relative.
func (cs Calls) checkPath(field, name, user string) ([]byte, error) {
	if name == "" {
		return nil, errdefs.New(errdefs.InvalidArgument, field, "a path is required")
	}
	inside := []byte(path.Clean(name))
	if user == "" || path.IsAbs(name) {
		inside = []byte(cs.Sandbox.Inside(name))
	}
	if len(inside) > filesmsg.MaxPath || bytes.IndexByte(inside, 0) >= 0 {
		return nil, errdefs.New(errdefs.InvalidArgument, field, "%.80q is over %d bytes long or has a NUL byte", inside, filesmsg.MaxPath)
	}
	return inside, nil
}
