package twoway

import (
	"errors"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/record"
	"github.com/cordon/cordon/internal/child/git/twoway/settings"
	"github.com/cordon/cordon/internal/child/git/twoway/shallow"
	"github.com/cordon/cordon/internal/child/git/twoway/worktrees"
	"github.com/cordon/cordon/internal/model/gitconfig"
)

// Start describes a git directory that has just been made for a sandbox.
type Start struct {
	// Number is the directory's name in Dirs. Bases has its packed refs under the same name.
	Number      string
	Dirs, Bases gitdir.Dir
	// Loose are its other refs.
	Loose gitdir.Refs
	// Shown are the settings that it was given from the host's config.
	Shown []gitconfig.Setting
	// Anonymous says that none of the host's configs gives the user a name or an address.
	Anonymous bool
	// Hidden are the paths in the worktree whose files the sandbox does not see. Held are the items of heldKind.
	Hidden, Held []string
	// Movable are the items of worktrees.MovableKind.
	Movable map[string]string
}

// Begin records a new git directory as the state on which both sides agree. No workload may have run yet.
func Begin(start Start) error {
	dir, err := start.Dirs.Sub(start.Number)
	if err != nil {
		return err
	}
	defer dir.Close()
	repository, err := gitdir.Load(dir, dir)
	if err != nil {
		return err
	}
	st, sandbox, host := record.New(start.Bases, start.Number), &side{Repository: repository, name: sandboxName}, &side{name: hostName}
	for name, value := range start.Loose {
		st.Set(refKind, name, value)
	}
	for _, name := range start.Hidden {
		st.Set(hiddenKind, name, "")
	}
	for _, pattern := range start.Held {
		st.Set(heldKind, pattern, "")
	}
	for dir, number := range start.Movable {
		st.Set(worktrees.MovableKind, dir, number)
	}
	if start.Anonymous {
		settings.RecordNoIdentity(st)
	}
	hooks, hooksErr := dir.List("hooks")
	for _, name := range hooks {
		st.Set(hookKind, name, hookDigest(dir, name))
	}
	all, settingsErr := repository.Settings()
	for s, values := range map[*side]map[string]string{sandbox: settings.Join(carried.Effective(all)), host: settings.Join(start.Shown)} {
		for key, value := range values {
			st.Set(s.kind(configKind), key, value)
		}
	}
	var watch gitdir.Watch
	for _, name := range patternFiles() {
		text, _ := sandbox.patterns(&watch, name) // It has just been written.
		st.Set(sandbox.kind(patternsKind), name, digest(text))
		st.Set(host.kind(patternsKind), name, digest(text))
	}
	ends, shallowErr := shallow.Ends(dir, &watch)
	for _, id := range ends {
		st.Set(shallow.Kind, id, "")
	}
	operation, operationErr := sandbox.operation(&watch)
	st.Set(wholeKind, operationItem, operation.digest())
	// An index that cannot be read leaves no base, and each round then says why the index is not carried.
	if index, err := repository.Index(); err == nil {
		if err := st.WriteIndex(index.Encode()); err != nil {
			return err
		}
	}
	return errors.Join(hooksErr, settingsErr, shallowErr, operationErr, st.Save())
}

// hookDigest returns the digest of one of the sandbox's hooks, or of its target if it is a link.
func hookDigest(dir gitdir.Dir, name string) string {
	const maxHookBytes = 16 << 20
	target, _ := dir.Readlink("hooks/" + name)
	text, _ := dir.Text("hooks/"+name, maxHookBytes) // A link or a directory has none.
	return digest(target + text)
}

// isHostsHook reports whether one of the sandbox's hooks is still as it was given.
func (p *pair) isHostsHook(name string) bool {
	return p.state.Of(hookKind)[name] == hookDigest(p.sandbox.Own, name)
}
