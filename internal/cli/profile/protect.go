package profile

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cordon/cordon/internal/model/obeyed"
)

// protect makes the matches of the patterns read-only. The guard holds those that appear later.
func (a *applier) protect(patterns []string) {
	w := a.spec.GetWorkspace()
	dir, err := filepath.EvalSymlinks(w.GetSource())
	// The supervisor reports a missing workspace more clearly.
	if w.GetSource() == "" || w.GetReadOnly() || err != nil {
		return
	}
	for _, pattern := range patterns {
		pattern = filepath.Clean(pattern)
		if obeyed.Check(pattern) == nil && !slices.Contains(a.spec.Hold, pattern) {
			a.spec.Hold = append(a.spec.Hold, pattern)
		}
		names, _ := fs.Glob(os.DirFS(dir), pattern) // Parse has checked the pattern.
		for _, name := range names {
			target, err := filepath.EvalSymlinks(filepath.Join(dir, name))
			if err != nil {
				continue
			}
			// What a link leads to outside the workspace is not in the sandbox at all.
			if target, err = filepath.Rel(dir, target); err == nil && filepath.IsLocal(target) && target != "." && !slices.Contains(a.spec.Protect, target) {
				a.spec.Protect = append(a.spec.Protect, target)
			}
		}
	}
}
