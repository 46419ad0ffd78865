package undo

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/undo/snapshot"
	"github.com/cordon/cordon/internal/cli/userenv"
)

// plan works out the steps for a request, less those that the user wants to keep.
func (h *History) plan(ctx context.Context, request snapshot.Request, options Options) (*snapshot.Plan, error) {
	whole, err := h.store.Plan(ctx, request)
	if err != nil || len(options.Keep) == 0 {
		return whole, err
	}
	for _, name := range options.Keep {
		path, err := h.findKept(whole, options.Dir, name)
		if err != nil {
			return nil, fmt.Errorf("--keep %s: %w; nothing was changed", name, err)
		}
		request.Keep = append(request.Keep, path)
	}
	return h.store.Plan(ctx, request)
}

// findKept returns the path within the project that a name stands for. The name may start at dir, or at the
// project's top as undo prints it. Just one of the two must be in the plan, so that a slip cannot cost the user a file.
func (h *History) findKept(plan *snapshot.Plan, dir, name string) (string, error) {
	paths := []string{filepath.Join(dir, name)}
	if first, _, _ := strings.Cut(name, "/"); filepath.IsAbs(name) {
		parent, _ := userenv.FollowLinks("/", filepath.Dir(filepath.Clean(name)))
		paths[0], _ = filepath.Rel(h.Root, filepath.Join(parent, filepath.Base(name)))
	} else if first != "." && first != ".." {
		paths = slices.Compact(append(paths, filepath.Clean(name)))
	}
	if !filepath.IsLocal(paths[0]) {
		return "", fmt.Errorf("that is not in %s", h.Root)
	}
	switch paths = slices.DeleteFunc(paths, func(path string) bool { return path != ".git" && !plan.Concerns(path) }); len(paths) {
	case 0:
		return "", fmt.Errorf("the undo would change nothing there (`supctl undo --dry-run` lists what it would change in %s)", h.Root)
	case 1:
		return paths[0], nil
	}
	return "", fmt.Errorf("write ./%s for the one here, or %s", name, filepath.Join(h.Root, name))
}
