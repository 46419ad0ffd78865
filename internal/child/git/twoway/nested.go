package twoway

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// A linked worktree that lies in the workspace has a pair of its own, for its checkout alone. The
// workspace's pair carries its branch, like any other, just before.

// unborn is the HEAD of a worktree that one side has just been given.
const unborn = symbolic + gitmsg.ExportsPrefix + "unborn"

// matchWorktrees follows the worktrees and submodules that have been added, moved or removed.
func (p *pair) matchWorktrees() error {
	p.worktrees.Host = p.host.Repository
	matchErr := p.worktrees.Match(p.rescueWorktree)
	moveErr := p.worktrees.FollowSubmodules(func(config, place string) error {
		return p.host.editFile(p.host.Common, config, map[string]string{"core.worktree": "", gitmsg.WorktreeKey: place + "\x00"})
	})
	branch, _ := p.host.refs.Resolve("HEAD")
	elsewhere, err := p.worktrees.Elsewhere(branch)
	if len(elsewhere) > 0 || err == nil {
		p.elsewhere = elsewhere
	}
	return errors.Join(matchErr, moveErr, err)
}

// rescueWorktree logs the commits that the host would lose with a worktree's HEAD, its own refs and their reflogs.
func (p *pair) rescueWorktree(name string, own gitdir.Dir) error {
	s := newSide(p, hostName, &gitdir.Repository{Own: own, Common: p.host.Common, Config: p.host.Config})
	refs, err := s.own.Read(&gitdir.Watch{})
	var entries []gitdir.LogEntry
	for _, ref := range slices.Sorted(maps.Keys(refs)) {
		if _, id := refs.Resolve(ref); ref == "HEAD" || id != "" {
			logged, logErr := s.lastValues(ref, refs[ref], ref+" of the worktree "+name)
			// Git shows no reftable's log for a HEAD that it cannot resolve.
			if entries = append(entries, logged...); id != "" {
				err = errors.Join(err, logErr)
			}
		}
	}
	if err != nil {
		return err
	}
	return p.rescue(entries, nil)
}

// syncNested runs a round for each shared worktree. One that cannot be carried gets a remark.
func (p *pair) syncNested() error {
	var errs []error
	shared := p.worktrees.Shared()
	for name, n := range p.nested {
		if !slices.Contains(shared, name) || n.state.Stale() || !n.host.isEntry(name) || !n.sandbox.isEntry(name) {
			delete(p.nested, name)
			errs = append(errs, n.host.Own.Close(), n.sandbox.Own.Close())
		}
	}
	for _, name := range shared {
		if err := p.syncOneNested(name); gitdir.IsPassing(err) {
			errs = append(errs, err)
		} else if err != nil {
			p.remark("the worktree %s is not kept in step: %v", name, err)
		}
	}
	return errors.Join(errs...)
}

// isEntry reports whether the side's own directory is still the entry of that name.
func (s *side) isEntry(name string) bool {
	listed, listedErr := s.Common.Lstat("worktrees/" + name)
	open, openErr := s.Own.Stat()
	return listedErr == nil && openErr == nil && os.SameFile(listed, open)
}

func (p *pair) syncOneNested(name string) error {
	n := p.nested[name]
	if n == nil {
		host, sandbox, err := p.worktrees.Open(name)
		if err != nil {
			return err
		}
		n = &pair{link: p.link, top: p, entry: name, state: p.worktrees.Record(name), ancestry: p.ancestry, patience: p.patience}
		n.host = newSide(n, hostName, &gitdir.Repository{Own: host, Common: p.host.Common, Config: p.host.Config})
		n.sandbox = newSide(n, sandboxName, &gitdir.Repository{Own: sandbox, Common: p.sandbox.Common, Config: p.sandbox.Config})
		if err = n.state.Load(); errors.Is(err, fs.ErrNotExist) {
			err = n.beginNested()
		}
		if err != nil {
			return errors.Join(err, host.Close(), sandbox.Close())
		}
		n.loadBase()
		p.nested[name] = n
	}
	n.watch, n.standing, n.checkoutAgreed, n.elsewhere, n.patience = gitdir.Watch{}, nil, false, p.elsewhere, p.patience
	err := errors.Join(n.host.read(), n.sandbox.read())
	if err == nil {
		err = n.adoptBranches()
	}
	if err == nil {
		err = errors.Join(n.syncRefs(), n.save())
	}
	p.watch.Include(&n.watch)
	for _, text := range n.standing {
		p.remark("for the worktree %s, %s", name, text)
	}
	if err != nil || !n.checkoutAgreed {
		return err
	}
	return p.worktrees.Publish(name)
}

// adoptBranches gives a worktree's checked-out branches the values that the workspace's pair has just
// carried. After a commit made since, the two sides would seem to be on different commits. The next round carries that commit.
func (p *pair) adoptBranches() error {
	for _, head := range []string{p.host.refs["HEAD"], p.sandbox.refs["HEAD"]} {
		branch, isSymbolic := strings.CutPrefix(head, symbolic)
		for s, top := range map[*side]*side{p.host: p.top.host, p.sandbox: p.top.sandbox} {
			switch value := top.refs[branch]; {
			case !isSymbolic || gitdir.PerWorktree(branch) || value == s.refs[branch]:
			case value == "":
				return gitdir.ErrMoved
			default:
				s.refs[branch] = value
			}
		}
	}
	return nil
}

// beginNested records that both sides began with no commit and an empty index. All that the
// side which made the worktree has is then a change of its own, and is checked and carried like any other.
func (p *pair) beginNested() error {
	for _, s := range p.sides() {
		head, err := s.own.Current("HEAD")
		if s.refs = (gitdir.Refs{}); err == nil && head == "" {
			err = s.setRefs([]*change{{name: "HEAD", to: unborn}})
		}
		if err != nil {
			return fmt.Errorf("the %s's git directory: %w", s.name, err)
		}
	}
	p.state.Set(refKind, "HEAD", unborn)
	if err := p.state.WriteIndex(gitdir.EmptyIndex(p.host.SHA256()).Encode()); err != nil {
		return err
	}
	return p.state.Save()
}

// agreedWorktrees returns the names of the shared worktrees whose whole checkouts the host has.
func (p *pair) agreedWorktrees() []string {
	return slices.DeleteFunc(p.worktrees.Shared(), func(name string) bool { return p.nested[name] == nil || !p.nested[name].checkoutAgreed })
}
