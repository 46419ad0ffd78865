package profile

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Watch remembers the names in a workspace that the host would execute and that
// no mount can hold: those that are missing, since a mount would need a
// placeholder in the user's tree, and symbolic links.
type Watch struct {
	dir      string
	patterns []string
	before   map[string]string
}

// protect makes the matches of the patterns read-only, and watches for the rest.
func (a *applier) protect(patterns []string) {
	w := a.spec.GetWorkspace()
	dir, err := filepath.EvalSymlinks(w.GetSource())
	// The supervisor has the better words for a workspace that is not there.
	if patterns == nil || w.GetSource() == "" || w.GetReadOnly() || err != nil {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(survey(dir, patterns))) {
		target, err := filepath.EvalSymlinks(filepath.Join(dir, name))
		if err != nil {
			continue
		}
		// What a link leads to outside the workspace is not in the sandbox at all.
		if target, err = filepath.Rel(dir, target); err == nil && filepath.IsLocal(target) && target != "." && !slices.Contains(a.spec.Protect, target) {
			a.spec.Protect = append(a.spec.Protect, target)
		}
	}
	// Under copy-on-write, nothing reaches the host unreviewed.
	if !w.GetCopyOnWrite() {
		patterns = slices.Concat(a.Watch.patterns, patterns)
		// The git mode covers one that exists. A new one brings hooks and a config.
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err != nil && !slices.Contains(patterns, ".git") {
			patterns = append(patterns, ".git")
		}
		a.Watch = Watch{dir, patterns, survey(dir, patterns)}
	}
}

// survey maps the names that match to where each leads, which is "" for nowhere.
func survey(dir string, patterns []string) map[string]string {
	found := map[string]string{}
	for _, pattern := range patterns {
		pattern = filepath.Clean(pattern)
		// Parse has checked the pattern.
		names, _ := fs.Glob(os.DirFS(dir), pattern)
		for _, name := range names {
			found[name], _ = filepath.EvalSymlinks(filepath.Join(dir, name))
		}
		// Glob passes over a dangling link, which a later file would bring to life.
		if _, err := os.Lstat(filepath.Join(dir, pattern)); err == nil && names == nil {
			found[pattern] = ""
		}
	}
	return found
}

// Missing returns the names that a workload is free to create.
func (w Watch) Missing() []string {
	return slices.DeleteFunc(slices.Clone(w.patterns), func(pattern string) bool {
		return w.before[filepath.Clean(pattern)] != "" && !strings.ContainsAny(pattern, "*?[")
	})
}

// Changed returns the host paths that have appeared, or lead elsewhere than before.
func (w Watch) Changed() []string {
	var changed []string
	for name, target := range survey(w.dir, w.patterns) {
		if before, existed := w.before[name]; !existed || before != target {
			changed = append(changed, filepath.Join(w.dir, name))
		}
	}
	slices.Sort(changed)
	return changed
}
