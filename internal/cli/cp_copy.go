package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"slices"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/client"
)

const (
	// copyWorkers hides the round trip of each small file.
	copyWorkers = 4
	// maxPlanBytes bounds the memory that a sandbox's listing can take.
	maxPlanBytes = 512 << 20
	// ownerAll is what a directory's owner needs in order to fill it.
	ownerAll fs.FileMode = 0o700
)

// copyEntry is one thing to copy.
type copyEntry struct {
	// name is relative to the top of the copy, which is ".".
	name string
	// mode has the permission bits and ModeDir, ModeSymlink, ModeIrregular or no type.
	mode fs.FileMode
	size uint64
	link string
	// sparse is set for a file with holes, which its copy gets too.
	sparse bool
	// leftOut says why it is not to be copied, if it is not.
	leftOut string
}

// copySource is the side that is read.
type copySource interface {
	// walk yields what lies beneath the top, each directory before what it holds.
	walk(ctx context.Context) iter.Seq2[copyEntry, error]
	open(ctx context.Context, name string) (io.ReadCloser, error)
}

// copyTarget is the side that is written.
type copyTarget interface {
	// mkdir makes a directory that its owner can fill. One that exists is left as it is.
	mkdir(ctx context.Context, e copyEntry) (made bool, err error)
	// seal takes from a directory the rights that mkdir added.
	seal(ctx context.Context, e copyEntry) error
	symlink(ctx context.Context, e copyEntry) error
	write(ctx context.Context, e copyEntry, content io.Reader) error
}

// copier is one run of cp.
type copier struct {
	*app
	follow   bool
	progress *copyProgress
	missed   atomic.Uint64
}

func (c *copier) copy(ctx context.Context, from copySource, to copyTarget, top copyEntry) error {
	if !top.mode.IsDir() {
		defer c.progress.start([]copyEntry{top})()
		return c.copyFile(ctx, from, to, top)
	}
	plan, err := c.plan(ctx, from, top)
	if err != nil {
		return err
	}
	defer c.progress.start(plan)()
	var unsealed []copyEntry
	for _, e := range plan {
		if !e.mode.IsDir() {
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		made, err := to.mkdir(ctx, e)
		if err != nil {
			return err
		}
		if made && e.mode&ownerAll != ownerAll {
			unsealed = append(unsealed, e)
		}
	}
	workers, working := errgroup.WithContext(ctx)
	workers.SetLimit(copyWorkers)
	for _, e := range plan {
		if !e.mode.IsDir() && working.Err() == nil {
			workers.Go(func() error { return c.tolerate(c.copyFile(working, from, to, e)) })
		}
	}
	if err := errors.Join(workers.Wait(), ctx.Err()); err != nil {
		return err
	}
	// Innermost first, while they can still be reached.
	for _, e := range slices.Backward(unsealed) {
		if err := to.seal(ctx, e); err != nil {
			return err
		}
	}
	if missed := c.missed.Load(); missed > 0 {
		return fmt.Errorf("the copy is incomplete, after %s", plural(missed, "error"))
	}
	return nil
}

// plan lists everything before anything is written. That gives progress its
// total, and an end to the copy of a shared directory into itself.
func (c *copier) plan(ctx context.Context, from copySource, top copyEntry) ([]copyEntry, error) {
	const perEntry = 128
	plan, size := []copyEntry{top}, 0
	for e, err := range from.walk(ctx) {
		switch {
		case err != nil:
			if err := c.tolerate(err); err != nil {
				return nil, err
			}
		case e.leftOut != "":
			c.sayf("skipping %s: %s", e.name, e.leftOut)
		case e.mode&fs.ModeIrregular != 0:
			c.sayf("skipping %s: it is a FIFO, a socket or a device", e.name)
		case size > maxPlanBytes:
			return nil, fmt.Errorf("there are over %d files, too many for one copy; copy the directory in parts", len(plan))
		default:
			plan, size = append(plan, e), size+perEntry+len(e.name)+len(e.link)
		}
	}
	return plan, nil
}

// tolerate reports an error that concerns one file alone, so that the rest is
// still copied. It returns any other.
func (c *copier) tolerate(err error) error {
	local := []error{fs.ErrPermission, fs.ErrNotExist, syscall.EISDIR, client.ErrPermissionDenied, client.ErrPathNotFound, client.ErrFileFailed}
	if errors.Is(err, client.ErrUnreachable) || !slices.ContainsFunc(local, func(kind error) bool { return errors.Is(err, kind) }) {
		return err
	}
	c.missed.Add(1)
	c.progress.interrupt(func() { c.sayf("%v", err) })
	return nil
}

func (c *copier) copyFile(ctx context.Context, from copySource, to copyTarget, e copyEntry) (err error) {
	c.progress.current.Store(&e.name)
	defer func() {
		if err == nil {
			c.progress.files.Add(1)
		}
	}()
	if e.mode&fs.ModeSymlink != 0 {
		return to.symlink(ctx, e)
	}
	content, err := from.open(ctx, e.name)
	if err != nil {
		return err
	}
	defer content.Close()
	return to.write(ctx, e, io.TeeReader(content, c.progress))
}
