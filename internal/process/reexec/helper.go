package reexec

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/ipc"
)

// ErrKilled marks a helper that ended before its last reply.
var ErrKilled = errors.New("killed before it had finished")

// Cgroup is the cgroup that a helper starts in. A cgroup.Placement converts to it.
type Cgroup struct {
	Dir   *os.File
	Tasks []*os.File
}

// A Placer provides the cgroup for one helper. Call runs release once the helper
// has been reaped, to close the descriptors and remove whatever was made.
type Placer func() (group Cgroup, release func(), err error)

// Helper describes a child that serves one request and exits.
type Helper struct {
	Role    string
	Options Options
	// Place, unless nil, overrides the cgroup in Options.
	Place Placer
}

// Send sends a message to a helper. If the helper has died it returns nil, since Call's next read
// reports the death.
type Send func(message any, files ...*os.File) error

// Call starts a helper, sends it request with files, and passes each reply to handle
// until handle is done or fails. The helper has been killed and reaped when Call
// returns. If ctx ends first, Call returns its cause.
func Call[Reply any](ctx context.Context, h Helper, request any, files ipc.Files, handle func(*Reply, Send) (done bool, err error)) error {
	helper := h.Begin()
	defer helper.Stop()
	return Exchange(ctx, helper, request, files, handle)
}

// Begun is a helper that is starting, or waits for a request. Its owner must call Stop.
type Begun struct {
	role string
	// started is closed once the other fields are set.
	started chan struct{}
	child   *Process
	err     error
	release func()
}

// Begin starts a helper in the background. A start takes milliseconds, in which the caller can prepare
// the request. The descriptors in h.Options must stay open until Exchange or Stop has returned.
func (h Helper) Begin() *Begun {
	b := &Begun{role: h.Role, started: make(chan struct{}), release: func() {}}
	go func() {
		defer close(b.started)
		if h.Place != nil {
			group, release, err := h.Place()
			if b.err = err; err != nil {
				return
			}
			h.Options.CgroupDir, h.Options.CgroupTasks, b.release = group.Dir, group.Tasks, sync.OnceFunc(release)
		}
		b.child, b.err = Start(h.Role, h.Options)
	}()
	return b
}

// Stop kills and reaps the helper, and releases its cgroup. It accepts nil, and may be called again.
func (b *Begun) Stop() {
	if b == nil {
		return
	}
	if <-b.started; b.child != nil {
		_ = b.child.Stop() // Its replies say how it went.
	}
	b.release()
}

// Exchange is Call for a helper that has been begun. It leaves the helper running, unless ctx ends meanwhile.
func Exchange[Reply any](ctx context.Context, b *Begun, request any, files ipc.Files, handle func(*Reply, Send) (done bool, err error)) error {
	<-b.started
	child, err := b.child, b.err
	if err != nil {
		return err
	}
	// The helper's own children may hold its end of the connection open.
	defer context.AfterFunc(ctx, func() { child.Kill(); _ = child.Conn.Close() })()

	send := func(message any, files ...*os.File) error {
		if err := child.Conn.Send(message, files...); !errors.Is(err, unix.EPIPE) && !errors.Is(err, unix.ECONNRESET) {
			return err
		}
		return nil
	}
	err = send(request, files...)
	for done := false; err == nil && !done; {
		var reply Reply
		switch _, err = child.Conn.Recv(&reply); {
		case err == nil:
			done, err = handle(&reply, send)
		case errors.Is(err, io.EOF):
			err = fmt.Errorf("%s was %w", b.role, ErrKilled)
		default:
			err = fmt.Errorf("%s: %w", b.role, err)
		}
	}
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
