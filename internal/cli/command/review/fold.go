package review

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/model/spec"
)

// fold stands for the changes in a directory that git ignores.
type fold struct {
	dir            string
	count, deleted int
	// flags are those of all its changes.
	flags []string
}

func (f *fold) String() string {
	text := output.Plural(uint64(f.count), "change") //nolint:gosec // It is a count.
	if f.deleted > 0 {
		text += fmt.Sprintf(", %d of them deletions", f.deleted)
	}
	return quoteIfOdd(f.dir) + "/  (" + text + ")"
}

// foldIgnored takes out of a diff the changes in directories that the host's git ignores. It goes by the host's
// .gitignore files, so a workload cannot hide a change by editing one. named are the paths that the user asked for.
func foldIgnored(ctx context.Context, diff *cordonv1.DiffChangesResponse, named []string) (shown []*cordonv1.Change, folds []*fold) {
	if diff.GetDirectory() == "" || diff.GetChangeSet().GetHeld() {
		return diff.GetChanges(), nil
	}
	git, err := findGit(ctx, diff.GetDirectory(), diff.GetChangeSet().GetWorkspace())
	if err != nil {
		return diff.GetChanges(), nil
	}
	ignored := ignoredDirs(ctx, git, diff.GetChanges())
	maps.DeleteFunc(ignored, func(dir string, _ *fold) bool {
		return slices.ContainsFunc(named, func(name string) bool { return spec.Within("/"+dir, path.Join("/", name)) })
	})
	if len(ignored) == 0 {
		return diff.GetChanges(), nil
	}
	// Git ignores no file that it tracks, and nothing in a submodule.
	list, err := git.output(ctx, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
	if err != nil {
		return diff.GetChanges(), nil
	}
	tracked := map[string]bool{}
	for name := range strings.SplitSeq(list, "\x00") {
		tracked[name] = true
	}
	for _, c := range diff.GetChanges() {
		var into *fold
		isTracked := false
		for dir := changePath(c); dir != "."; dir = path.Dir(dir) {
			if isTracked = isTracked || tracked[dir]; ignored[dir] != nil {
				into = ignored[dir]
			}
		}
		if into == nil || isTracked || needsAttention(c) {
			shown = append(shown, c)
			continue
		}
		if into.count++; into.count == 1 {
			folds = append(folds, into)
		}
		if c.GetKind() == cordonv1.ChangeKind_CHANGE_KIND_DELETED {
			into.deleted++
		}
		into.flags = slices.Compact(slices.Sorted(slices.Values(append(into.flags, c.GetFlags()...))))
	}
	return shown, folds
}

// needsAttention reports whether a change is to be listed even if git ignores it: it is in conflict, cannot be
// applied, or is obeyed without anyone's running the project, as the settings in an ignored .vscode are.
func needsAttention(c *cordonv1.Change) bool {
	parts := strings.Split(changePath(c), "/")
	isPackages := slices.Contains(parts, "node_modules") || slices.Contains(parts, "site-packages")
	return c.GetConflict() != "" || c.GetSkipReason() != "" || slices.ContainsFunc(c.GetFlags(), func(flag string) bool {
		return flag == "link-out" || !isPackages && flag != "build" && flag != "executable"
	})
}

// ignoredDirs returns an empty fold for each outermost directory above a change that git ignores.
func ignoredDirs(ctx context.Context, git hostGit, changes []*cordonv1.Change) map[string]*fold {
	const batch = 200
	children := map[string][]string{}
	seen := map[string]bool{".": true}
	for _, c := range changes {
		for dir := path.Dir(changePath(c)); !seen[dir]; dir = path.Dir(dir) {
			seen[dir], children[path.Dir(dir)] = true, append(children[path.Dir(dir)], dir)
		}
	}
	ignored := map[string]*fold{}
	for level := children["."]; len(level) > 0; {
		// Git refuses a path that leads through a link, and a submodule has patterns of its own.
		level = slices.DeleteFunc(level, func(dir string) bool {
			info, err := os.Lstat(path.Join(git.dir, dir))
			_, gitErr := os.Lstat(path.Join(git.dir, path.Dir(dir), ".git"))
			return err == nil && !info.IsDir() || gitErr == nil && path.Dir(dir) != "."
		})
		var next []string
		for dirs := range slices.Chunk(level, batch) {
			args := []string{"check-ignore", "--no-index"}
			for _, dir := range dirs {
				args = append(args, "./"+dir+"/")
			}
			// It fails if it ignores none. It quotes an odd name, which is then not folded.
			out, _ := git.output(ctx, args...)
			lines := strings.Split(out, "\n")
			for _, dir := range dirs {
				if slices.Contains(lines, "./"+dir+"/") {
					ignored[dir] = &fold{dir: dir}
				} else {
					next = append(next, children[dir]...)
				}
			}
		}
		level = next
	}
	return ignored
}
