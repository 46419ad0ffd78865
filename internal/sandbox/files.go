package sandbox

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/cordon/cordon/internal/errdefs"
	"github.com/cordon/cordon/internal/files"
)

// StatFile describes the file at path, or with noFollow a link there.
func (s *Sandbox) StatFile(ctx context.Context, path string, noFollow bool) (info files.Info, err error) {
	err = s.fileCall(ctx, "path", path, false, func(h *files.Helper, path string) (err error) {
		info, err = h.Stat(path, noFollow)
		return err
	})
	return info, err
}

// ReadFile passes a file's description to opened, and then its content to deliver.
func (s *Sandbox) ReadFile(ctx context.Context, path string, opened func(files.Info) error, deliver func([]byte) error) error {
	return s.fileCall(ctx, "path", path, false, func(h *files.Helper, path string) error { return h.Read(path, opened, deliver) })
}

// ListFiles passes what lies beneath path to deliver, in batches.
func (s *Sandbox) ListFiles(ctx context.Context, path string, options files.ListOptions, deliver func([]files.Info) error) error {
	return s.fileCall(ctx, "path", path, false, func(h *files.Helper, path string) error { return h.List(path, options, deliver) })
}

// RemoveFile removes the file, link or directory at path.
func (s *Sandbox) RemoveFile(ctx context.Context, path string, recursive bool) error {
	return s.fileCall(ctx, "path", path, false, func(h *files.Helper, path string) error { return h.Remove(path, recursive) })
}

// WriteFile makes an entry. A regular file's content comes from next, until io.EOF.
func (s *Sandbox) WriteFile(ctx context.Context, entry files.Entry, next func() ([]byte, error)) (info files.Info, err error) {
	err = s.fileCall(ctx, "start.path", string(entry.Path), true, func(h *files.Helper, path string) (err error) {
		entry.Path = []byte(path)
		info, err = h.Write(entry, next)
		return err
	})
	return info, err
}

// fileCall lends a helper to do, with the path as it is named inside. do may wait
// on its client for ever, so it is the helper that holds the sandbox, and not do.
func (s *Sandbox) fileCall(ctx context.Context, field, path string, writes bool, do func(*files.Helper, string) error) error {
	release, err := s.admitCommand(ctx)
	if err != nil {
		return err
	}
	var h *fileHelper
	if path, err = s.filePath(field, path); err == nil {
		h, err = s.borrowHelper(writes)
	}
	release()
	if err != nil {
		return err
	}
	defer h.releaseQuota()
	defer s.markBusy()()

	why, err := s.lend(ctx, h, func() error { return do(h.Helper, path) })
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
