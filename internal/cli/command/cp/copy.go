package cp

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
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
)

const (
	// maxWorkers is how many batches or large files are copied at once.
	maxWorkers = 4
	// maxPlanBytes bounds the memory that a sandbox's listing can take.
	maxPlanBytes = 512 << 20
	// ownerAll is what a directory's owner needs in order to fill it.
	ownerAll fs.FileMode = 0o700
)

// entry is one thing to copy.
type entry struct {
	// name is relative to the top of the copy, which is ".".
	name string
	// mode has the permission bits and ModeDir, ModeSymlink, ModeIrregular or no type.
	mode fs.FileMode
	size uint64
	link string
	// sparse is set for a file with holes, which its copy gets too.
	sparse bool
	// leftOut is the reason to skip the entry, or "" to copy it.
	leftOut string
}

// source is the side that is read.
type source interface {
	// walk yields what lies beneath the top, each directory before what it holds.
	walk(ctx context.Context) iter.Seq2[entry, error]
	open(ctx context.Context, name string) (io.ReadCloser, error)
	// readAll sets the content of the batch's regular files, and drops those that it cannot read.
	readAll(ctx context.Context, batch []loaded) []loaded
}

// target is the side that is written.
type target interface {
	// mkdir makes a directory that its owner can fill. One that exists is left as it is.
	mkdir(ctx context.Context, e entry) (made bool, err error)
	// restoreMode removes the permissions that mkdir added to a directory.
	restoreMode(ctx context.Context, e entry) error
	symlink(ctx context.Context, e entry) error
	write(ctx context.Context, e entry, content io.Reader) error
	// writeAll writes a batch in order, and returns those entries that it has written.
	writeAll(ctx context.Context, batch []loaded) []loaded
}

// copier is one run of cp.
type copier struct {
	*session.Session
	follow   bool
	progress *progress
	missed   atomic.Uint64
}

func (c *copier) copy(ctx context.Context, from source, to target, top entry) error {
	if !top.mode.IsDir() {
		defer c.progress.start([]entry{top})()
		return c.copyFile(ctx, from, to, top)
	}
	plan, err := c.plan(ctx, from, top)
	if err != nil {
		return err
	}
	defer c.progress.start(plan)()
	var dirs, files []entry
	for _, e := range plan {
		if e.mode.IsDir() {
			dirs = append(dirs, e)
		} else {
			files = append(files, e)
		}
	}
	widened, err := c.makeDirs(ctx, from, to, dirs)
	if err != nil {
		return err
	}
	workers, working := errgroup.WithContext(ctx)
	workers.SetLimit(maxWorkers)
	for batch := range batches(files) {
		if working.Err() == nil {
			workers.Go(func() error { return c.copyFiles(working, from, to, batch) })
		}
	}
	if err := errors.Join(workers.Wait(), ctx.Err()); err != nil {
		return err
	}
	// Innermost first, while they can still be reached.
	for _, e := range slices.Backward(widened) {
		if err := to.restoreMode(ctx, e); err != nil {
			return err
		}
	}
	if missed := c.missed.Load(); missed > 0 {
		return fmt.Errorf("the copy is incomplete, after %s", output.Plural(missed, "error"))
	}
	return nil
}

// makeDirs makes the directories in order. It returns those that it had to give more permissions than they are to have.
func (c *copier) makeDirs(ctx context.Context, from source, to target, dirs []entry) (widened []entry, _ error) {
	for batch := range batches(dirs) {
		for _, e := range c.copyBatch(ctx, from, to, batch) {
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			made, err := to.mkdir(ctx, e)
			if err != nil {
				return nil, err
			}
			if made && e.mode&ownerAll != ownerAll {
				widened = append(widened, e)
			}
		}
	}
	return widened, nil
}

func (c *copier) copyFiles(ctx context.Context, from source, to target, batch []entry) error {
	for _, e := range c.copyBatch(ctx, from, to, batch) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := c.reportIfPerFile(c.copyFile(ctx, from, to, e)); err != nil {
			return err
		}
	}
	return nil
}

// plan lists every entry before anything is written. That gives the progress line its
// total, and makes the copy of a shared directory into itself finite.
func (c *copier) plan(ctx context.Context, from source, top entry) ([]entry, error) {
	const perEntry = 128
	plan, size := []entry{top}, 0
	for e, err := range from.walk(ctx) {
		switch {
		case err != nil:
			if err := c.reportIfPerFile(err); err != nil {
				return nil, err
			}
		case e.leftOut != "":
			c.Sayf("skipping %s: %s", e.name, e.leftOut)
		case e.mode&fs.ModeIrregular != 0:
			c.Sayf("skipping %s: it is a FIFO, a socket or a device", e.name)
		case size > maxPlanBytes:
			return nil, fmt.Errorf("there are over %d files, too many for one copy; copy the directory in parts", len(plan))
		default:
			plan, size = append(plan, e), size+perEntry+len(e.name)+len(e.link)
		}
	}
	return plan, nil
}

// reportIfPerFile prints and counts an error that concerns one file, and returns nil so
// that the copy goes on. It returns any other error.
func (c *copier) reportIfPerFile(err error) error {
	local := []error{fs.ErrPermission, fs.ErrNotExist, syscall.EISDIR, errWouldLoseKey, client.ErrPermissionDenied, client.ErrPathNotFound, client.ErrFileFailed}
	if errors.Is(err, client.ErrUnreachable) || !slices.ContainsFunc(local, func(kind error) bool { return errors.Is(err, kind) }) {
		return err
	}
	c.missed.Add(1)
	c.progress.interrupt(func() { c.Sayf("%v", err) })
	return nil
}

func (c *copier) copyFile(ctx context.Context, from source, to target, e entry) (err error) {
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
