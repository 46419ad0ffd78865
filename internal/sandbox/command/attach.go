package command

import (
	"cmp"
	"context"
	"io"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/lifeline"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

// Attachment is one caller's place in a command's output. The command does not
// run far ahead of it, and its record stays until Close.
type Attachment struct {
	*Command
	readers [2]*stdio.Reader
	// unbind stops what would end the attachment, or the command with it.
	unbind            func() bool
	resumable, closed bool
}

// AttachOptions say how to join a detached command.
type AttachOptions struct {
	Offsets [2]uint64
	// Resumable has the next supervisor wait for the caller, and Resumed says
	// that this is such a caller, come back.
	Resumable, Resumed bool
}

// Attach joins a detached command. The caller must close the attachment.
func (c *Command) Attach(opts AttachOptions) (*Attachment, error) {
	if !c.Detached {
		return nil, errdefs.New(errdefs.InvalidArgument, "start.command_id", "command %s is not detached: its output goes to the call that started it", c.id())
	}
	reach := uint64(ReplayBytes)
	if opts.Resumed {
		reach = stdio.Everything
	}
	defer c.table.Bucket.Sync()
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	a, err := c.attach(opts.Offsets, reach)
	if err != nil {
		return nil, err
	}
	if opts.Resumed {
		// An earlier supervisor sent these.
		c.noteSent(0, opts.Offsets[0])
		c.noteSent(1, opts.Offsets[1])
	}
	if a.resumable = opts.Resumable; a.resumable {
		c.countFollowers(1)
	}
	if opts.Resumed {
		c.callerReturned()
	}
	return a, nil
}

// attach opens readers at offsets, no more than reach from the end. The caller holds Table.mu.
func (c *Command) attach(offsets [2]uint64, reach uint64) (_ *Attachment, err error) {
	a := &Attachment{Command: c}
	for i, field := range []string{"start.stdout_offset", "start.stderr_offset"} {
		if a.readers[i], err = c.streams.Output[i].Open(offsets[i], reach); err != nil {
			a.closeReaders()
			return nil, errdefs.New(errdefs.InvalidArgument, field, "%w", err)
		}
	}
	c.attachments++
	return a, nil
}

// Follow has the next supervisor wait for the caller of a detached command, as
// AttachOptions.Resumable does. resumed says that this is such a caller, come back.
func (a *Attachment) Follow(resumed bool) {
	a.table.mu.Lock()
	defer a.table.mu.Unlock()
	a.resumable = true
	if a.countFollowers(1); resumed {
		a.callerReturned()
	}
}

func (c *Command) noteSent(stream int, offset uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.Sent[stream] = max(c.Sent[stream], offset)
}

func (c *Command) countFollowers(change int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.Followers += change
	c.saveOrLog()
}

// Copy passes the output on, at deliver's pace, and returns the result after
// the last byte. If ctx ends first and that kills the command, it waits for that.
func (a *Attachment) Copy(ctx context.Context, deliver [2]func(stdio.Chunk) error) (Result, error) {
	var errs [2]error
	var copying sync.WaitGroup
	pass := func(i int) {
		defer a.readers[i].Close()
		errs[i] = a.readers[i].Each(ctx, func(c stdio.Chunk) error {
			err := deliver[i](c)
			if err == nil {
				a.noteSent(i, c.Offset+uint64(len(c.Data)))
			}
			return err
		})
	}
	copying.Go(func() { pass(1) })
	pass(0)
	copying.Wait()
	if err := cmp.Or(errs[0], errs[1]); err != nil && !a.Detached {
		a.kill(errAbandoned)
		<-a.done
		return *a.Result, err
	} else if err != nil {
		return Result{}, err
	}
	select {
	case <-a.done:
		return *a.Result, nil
	case <-ctx.Done():
		return Result{}, ctx.Err()
	}
}

// Collect is Copy and Close for a caller that wants the result however the
// command ends. After a writer fails, its stream is discarded.
func (a *Attachment) Collect(stdout, stderr io.Writer) Result {
	defer a.Close()
	to := func(w io.Writer) func(stdio.Chunk) error {
		return func(c stdio.Chunk) error {
			if _, err := w.Write(c.Data); err != nil {
				w = io.Discard
			}
			return nil
		}
	}
	// With no context to end, it can fail only after killing the command.
	result, _ := a.Copy(context.Background(), [2]func(stdio.Chunk) error{to(stdout), to(stderr)})
	return result
}

// Close gives up the output. An attached command that still runs is killed.
func (a *Attachment) Close() {
	if !a.Detached {
		a.kill(errAbandoned)
	}
	a.table.mu.Lock()
	defer a.table.mu.Unlock()
	a.release()
}

// CloseAfter calls Close after a time, or at the sandbox's end, once the caller has
// no lifeline. It does not wait if the owner has too much output in memory.
func (a *Attachment) CloseAfter(wait time.Duration) {
	if a.table.Meter(0) {
		a.Close()
		return
	}
	a.table.mu.Lock()
	defer a.table.mu.Unlock()
	a.expire(wait)
}

// expire closes the attachment after wait, or later if its caller has a lifeline.
// The caller holds Table.mu.
func (a *Attachment) expire(wait time.Duration) {
	if a.unbind != nil {
		a.unbind()
	}
	subject := lifeline.ForRequest + a.RequestID
	if a.Detached {
		subject = lifeline.ForCommand + a.id()
	}
	a.unbind = a.table.Lifelines.AfterClientLeaves(subject, wait, func() {
		a.table.mu.Lock()
		defer a.table.mu.Unlock()
		// At the sandbox's end, the result is to name that as the cause.
		if !a.closed && !a.Detached && a.table.Life.Err() == nil {
			a.kill(errAbandoned)
		}
		a.release()
	})
}

// release closes the attachment, once. The caller holds Table.mu.
func (a *Attachment) release() {
	if a.closed {
		return
	}
	a.closed = true
	if a.unbind != nil {
		a.unbind()
	}
	if a.resumable {
		a.countFollowers(-1)
	}
	if a == a.placeholder {
		if a.Detached {
			a.countFollowers(-a.absent)
		}
		a.placeholder = nil
	}
	a.closeReaders()
	a.attachments--
	a.table.freeUnreachable(a.Command)
}

func (a *Attachment) closeReaders() {
	for _, reader := range a.readers {
		if reader != nil {
			reader.Close()
		}
	}
}

// awaitCallers keeps all of an adopted command's output for the callers that it
// had. The caller holds Table.mu.
func (c *Command) awaitCallers(grace time.Duration) {
	if c.absent = c.Followers; !c.Detached && !c.Dropped {
		c.absent = 1
	}
	if c.absent > 0 {
		c.placeholder, _ = c.attach([2]uint64{}, stdio.Everything) // No stream is shorter than that.
		c.placeholder.expire(grace)
	}
}

// callerReturned counts one of an earlier supervisor's callers as back. The caller holds Table.mu.
func (c *Command) callerReturned() {
	if c.placeholder == nil {
		return
	}
	if c.Detached {
		c.countFollowers(-1)
	}
	if c.absent--; c.absent == 0 {
		c.placeholder.release()
	}
}
