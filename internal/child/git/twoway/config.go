package twoway

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/settings"
	"github.com/cordon/cordon/internal/child/git/twoway/shallow"
)

const (
	// maxEditedKeys bounds the keys that one round changes on the host. The others wait for the next.
	maxEditedKeys  = 256
	maxConfigBytes = 4 << 20
	sparseKey      = "core.sparsecheckout"
)

// changedKeys returns the side's settings that are not as they were last seen. A key that is gone has the value "".
func (s *side) changedKeys() (map[string]string, error) {
	all, err := s.Settings()
	if s.isHost() {
		all = carried.Inward(all, true)
	}
	now, seen := settings.Join(carried.Effective(all)), s.pair.state.Of(s.kind(configKind))
	for key := range seen {
		now[key] += ""
	}
	maps.DeleteFunc(now, func(key, value string) bool { return value == seen[key] })
	return now, err
}

func (s *side) sawKey(key, value string) {
	if value == "" {
		s.pair.state.Drop(s.kind(configKind), key)
	} else {
		s.pair.state.Set(s.kind(configKind), key, value)
	}
}

// planConfig returns the settings that are to go in and to come out. Where both sides have changed one, the host's stands.
func (p *pair) planConfig() (in, out map[string]string, err error) {
	in, hostErr := p.host.changedKeys()
	out, sandboxErr := p.sandbox.changedKeys()
	if err := errors.Join(hostErr, sandboxErr); err != nil {
		return nil, nil, err
	}
	// The sandbox's sparse checkout keeps git away from the hidden files.
	isFixed := func(key, _ string) bool { return carried.IsSparse(key) && len(p.state.Of(hiddenKind)) > 0 }
	maps.DeleteFunc(in, isFixed)
	settings.NoteIdentity(p.state, maps.Keys(in))
	out = p.remotes().Outward(out, settings.LacksIdentity(p.state))
	maps.DeleteFunc(out, func(key, value string) bool {
		_, both := in[key]
		// Without the extension, the setting would apply to the repository's other worktrees too.
		isShared := carried.IsSparse(key) && p.host.linked && !p.host.Config.Bool("extensions.worktreeconfig")
		return both || isShared || isFixed(key, value)
	})
	return in, out, nil
}

// remotes compares the two sides' remotes.
func (p *pair) remotes() settings.Remotes {
	return settings.CompareRemotes(p.host.Config, p.sandbox.Config, p.state.Of(p.sandbox.kind(configKind)))
}

// syncConfig carries the settings that may pass.
func (p *pair) syncConfig() error {
	if p.host.configAgreed && p.sandbox.configAgreed {
		return nil
	}
	in, out, err := p.planConfig()
	if err != nil {
		return err
	}
	whole := len(out) <= maxEditedKeys
	if value, changes := out[sparseKey]; changes && p.wouldHideEdits(settings.Split(value)) {
		delete(out, sparseKey)
		whole = false
	}
	for _, key := range slices.Sorted(maps.Keys(out))[min(len(out), maxEditedKeys):] {
		delete(out, key)
	}
	for key, value := range in {
		if name, isURL := strings.CutSuffix(key, ".url"); isURL && strings.HasPrefix(key, "submodule.") && value != "" && !p.state.Has(p.host.kind(configKind), key) {
			// The submodule's .git file leads nowhere in the sandbox, and git status would fail on it.
			in["diff.ignoresubmodules"] = "dirty\x00"
			p.report("the submodule %q was set up after the launch, so git does not work in it in this sandbox", strings.TrimPrefix(name, "submodule."))
		}
	}
	outErr, inErr := p.editConfig(p.host, out), p.unlessEnded(p.editConfig(p.sandbox, in))
	if outErr == nil {
		settings.RecordCarried(p.state, maps.Keys(out))
	}
	p.state.Drop(p.host.kind(configKind), "diff.ignoresubmodules")
	if err := errors.Join(outErr, inErr); err != nil {
		return err
	}
	p.host.configAgreed, p.sandbox.configAgreed = whole, whole
	return nil
}

// trueValues returns the values that git certainly reads as true. It reads 00, for one, as false.
func trueValues() []string { return []string{"true", "yes", "on", "1"} }

// wouldHideEdits reports whether the host's index has skipped files, and values for sparseKey would end the sparse
// checkout. Git would then no longer look whether those files are there.
func (p *pair) wouldHideEdits(values []string) bool {
	if len(values) > 0 && slices.Contains(trueValues(), strings.ToLower(values[len(values)-1])) || !p.isHostSparse() {
		return false
	}
	index, err := p.host.Index()
	return err != nil || slices.ContainsFunc(index.Entries, gitdir.IndexEntry.Skipped)
}

// editConfig gives keys new values in a side's config.
func (p *pair) editConfig(s *side, values map[string]string) error {
	if len(values) == 0 {
		return nil
	}
	s.noteWrite("config")
	shared, own := maps.Clone(values), map[string]string{}
	if s.Config.Bool("extensions.worktreeconfig") {
		local, err := gitdir.ReadConfig(s.Own, "config.worktree")
		if err != nil {
			return err
		}
		for key, value := range values {
			if _, isLocal := local[key]; isLocal || carried.IsSparse(key) {
				own[key], shared[key] = value, ""
				if s.linked {
					delete(shared, key)
				}
			}
		}
	}
	if err := errors.Join(s.editFile(s.Common, "config", shared), s.editFile(s.Own, "config.worktree", own)); err != nil {
		return err
	}
	for key, value := range values {
		p.host.sawKey(key, value)
		p.sandbox.sawKey(key, value)
	}
	loaded, err := gitdir.Load(s.Own, s.Common)
	if err == nil {
		s.Repository = loaded
	}
	return err
}

// editFile gives keys new values in one of the side's config files.
func (s *side) editFile(dir gitdir.Dir, name string, values map[string]string) error {
	if len(values) == 0 {
		return nil
	}
	before, err := dir.Optional(name, maxConfigBytes)
	if err != nil {
		return err
	}
	after, err := settings.Edit(s.pair.link, before, values)
	if err != nil {
		return fmt.Errorf("the %s's %s: %w", s.name, name, err)
	} else if after == before {
		return nil
	}
	return s.replaceUnchanged(dir, name, before, after)
}

// replaceUnchanged replaces a file under git's lock, if its text is still before. It keeps
// the file's mode, since a config that holds credentials may be closed to others.
func (s *side) replaceUnchanged(dir gitdir.Dir, name, before, after string) error {
	return s.locked(dir, name, func() error {
		if now, err := dir.Optional(name, gitdir.MaxRefBytes); err != nil || now != before {
			return errors.Join(err, gitdir.ErrMoved)
		}
		if after == "" && name == shallow.File {
			return dir.Remove(name)
		}
		return dir.Swap(name, s.pair.link.Temporary(), s.isHost(), func(file *os.File) error {
			if info, err := dir.Lstat(name); err == nil {
				if err := file.Chmod(info.Mode().Perm()); err != nil {
					return err
				}
			}
			_, err := file.WriteString(after)
			return err
		})
	})
}

func patternFiles() []string { return []string{"info/exclude", "info/sparse-checkout"} }

func (s *side) dirOfPatterns(name string) gitdir.Dir {
	if name == "info/exclude" {
		return s.Common
	}
	return s.Own
}

// patterns returns the text of one of patternFiles.
func (s *side) patterns(watch *gitdir.Watch, name string) (string, error) {
	watch.Add(s.dirOfPatterns(name), name)
	return s.dirOfPatterns(name).Optional(name, maxConfigBytes)
}

// changedPatterns returns those of patternFiles that the sandbox has changed since they were last carried.
func (p *pair) changedPatterns() []string {
	return slices.DeleteFunc(patternFiles(), func(name string) bool {
		text, err := p.sandbox.patterns(&gitdir.Watch{}, name)
		return err != nil || digest(text) == p.state.Of(p.sandbox.kind(patternsKind))[name]
	})
}

// syncPatterns carries the patternFiles, unless Cordon has added patterns for hidden files to the sandbox's.
// Where both sides have changed one, the host's stands.
func (p *pair) syncPatterns() error {
	var errs []error
	for _, name := range patternFiles() {
		theirs, hostErr := p.host.patterns(&p.watch, name)
		mine, sandboxErr := p.sandbox.patterns(&p.watch, name)
		// People keep these files as links into their dotfiles.
		if hostErr != nil || sandboxErr != nil || len(p.state.Of(hiddenKind)) > 0 {
			continue
		}
		var err error
		switch {
		case mine == theirs:
		case digest(theirs) != p.state.Of(p.host.kind(patternsKind))[name]:
			err, mine = p.unlessEnded(p.sandbox.replaceUnchanged(p.sandbox.Own, name, mine, theirs)), theirs
		default:
			err = p.host.replaceUnchanged(p.host.dirOfPatterns(name), name, theirs, mine)
		}
		if errs = append(errs, err); err == nil {
			p.state.Set(p.host.kind(patternsKind), name, digest(mine))
			p.state.Set(p.sandbox.kind(patternsKind), name, digest(mine))
		}
	}
	return errors.Join(errs...)
}
