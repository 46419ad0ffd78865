package twoway

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/child/git/twoway/moves"
	"github.com/cordon/cordon/internal/child/git/twoway/record"
	"github.com/cordon/cordon/internal/child/git/twoway/shallow"
	"github.com/cordon/cordon/internal/child/git/twoway/worktrees"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/journal"
)

var errReformatted = errors.New("the host's repository has changed its format")

// pair is one repository on both sides.
type pair struct {
	link          *handback.Link
	host, sandbox *side
	state         *record.Record
	// launch are the refs at launch, and base those on which both sides last agreed.
	launch, base gitdir.Refs
	// patience is how long to wait for each lock.
	patience time.Duration
	// ancestry caches isAncestor.
	ancestry map[[2]string]bool
	// worktrees are the repository's other worktrees, and nested the pairs of those that are shared.
	worktrees *worktrees.Set
	nested    map[string]*pair
	// top is the workspace's pair, and entry the worktree's name, if this pair is one of those.
	top   *pair
	entry string

	// The remaining fields describe the last round.

	// watch has all that the round read.
	watch gitdir.Watch
	// elsewhere maps the branches that the host's other worktrees have checked out to those worktrees.
	elsewhere map[string]string
	// standing are the notices that hold as long as neither side changes.
	standing                    []string
	stashAgreed, checkoutAgreed bool
}

// openPair reads a repository's state, and removes the locks that a killed helper has left.
func openPair(link *handback.Link) (*pair, error) {
	p := &pair{link: link, state: record.New(link.Bases, link.Dir), ancestry: map[[2]string]bool{}}
	host := link.Repository()
	if err := host.UnlockAll(link.Temporary()); err != nil {
		return nil, err
	}
	if link.Host.Own == 0 {
		return nil, errors.New("its worktree has been removed")
	}
	dir, err := link.Dirs.Sub(link.Dir)
	if err != nil {
		return nil, err
	}
	p.host, p.sandbox = newSide(p, hostName, host), newSide(p, sandboxName, &gitdir.Repository{Own: dir, Common: dir})
	text, err := link.Bases.Text(link.Dir, 2*gitdir.MaxRefBytes)
	if err = errors.Join(err, p.checkSandbox(), p.state.Load()); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	_ = p.sandbox.UnlockAll(link.Temporary()) // A lock that stays is reported when it is needed.
	p.launch = gitdir.Unpack(text)
	p.loadBase()
	p.nested, p.worktrees = map[string]*pair{}, &worktrees.Set{
		Link: link, Host: host, Sandbox: dir, Linked: p.host.linked, State: p.state, Watch: &p.watch,
		Hidden: slices.Collect(maps.Keys(p.state.Of(hiddenKind))),
	}
	return p, nil
}

// loadBase sets base from launch and the state.
func (p *pair) loadBase() {
	p.base = gitdir.Refs{}
	maps.Copy(p.base, p.launch)
	for name, value := range p.state.Of(refKind) {
		if p.base[name] = value; value == "" {
			delete(p.base, name)
		}
	}
}

// checkSandbox fails if the workload has emptied or converted its git directory. Its
// refs would then seem to have been deleted, and so would be deleted on the host.
func (p *pair) checkSandbox() error {
	dir := p.sandbox.Own
	for _, name := range []string{"HEAD", "config", "refs", "packed-refs", "objects/info/alternates"} {
		if !dir.Stamp(name).Exists() {
			return fmt.Errorf("the sandbox's git directory has lost its %s", name)
		}
	}
	if dir.Stamp("reftable").Exists() {
		return errors.New("the sandbox has moved its refs to reftable")
	}
	return nil
}

// settle runs a round, and runs it again if another git has got in its way.
func (p *pair) settle() (err error) {
	const maxRounds = 4
	for range maxRounds {
		if err = p.round(); !errors.Is(err, gitdir.ErrMoved) {
			break
		}
	}
	return err
}

func (p *pair) round() error {
	defer p.link.Record(journal.Synced, "")
	p.watch, p.standing, p.stashAgreed, p.checkoutAgreed = gitdir.Watch{}, nil, false, false
	if err := errors.Join(p.link.Select(), p.host.read(), p.sandbox.read()); err != nil {
		return err
	}
	if err := p.checkSandbox(); err != nil {
		return err
	}
	if p.host.Reftable() != p.link.Repository().Reftable() {
		return errReformatted
	}
	history := shallow.History{
		Link: p.link, Host: p.host.Common, Sandbox: p.sandbox.Common, State: p.state, Watch: &p.watch,
		ReplaceOnHost: p.host.replaceUnchanged, ReplaceInSandbox: p.sandbox.replaceUnchanged, Report: p.report,
	}
	// The index depends on whether the host's checkout is sparse, and the refs on where its history ends.
	// The end of a sparse checkout depends on the index in turn, so the config comes twice.
	return errors.Join(p.syncConfig(), p.syncPatterns(), history.Sync(), p.matchWorktrees(), p.showLogs(),
		p.syncRefs(), p.syncNested(), p.syncStash(), p.syncConfig(), p.save())
}

// save writes the state.
func (p *pair) save() error { return p.unlessEnded(p.state.Save()) }

// unlessEnded takes the error of a write to the sandbox's disk. That may be full, and
// the host must get an ended sandbox's work all the same.
func (p *pair) unlessEnded(err error) error {
	if p.link.Ended {
		return nil
	}
	return err
}

// sides returns the host and the sandbox.
func (p *pair) sides() []*side { return []*side{p.host, p.sandbox} }

// remark adds a notice that holds until the next round.
func (p *pair) remark(format string, args ...any) {
	p.standing = append(p.standing, fmt.Sprintf(format, args...))
}

// report adds a notice that is kept until the sandbox ends.
func (p *pair) report(format string, args ...any) {
	if p = cmp.Or(p.top, p); len(p.state.Of(noticeKind)) < gitmsg.MaxSyncNotices {
		p.state.Set(noticeKind, gitmsg.OneLine(fmt.Sprintf(format, args...)), "")
	}
}

// notices returns the remarks and the reports.
func (p *pair) notices() (notices []string) {
	for _, text := range slices.Concat(slices.Sorted(slices.Values(p.standing)), slices.Sorted(maps.Keys(p.state.Of(noticeKind)))) {
		notices = append(notices, p.link.Noticef("%s", text))
	}
	if names := slices.Sorted(maps.Keys(p.state.Of(obeyedKind))); len(names) > 0 {
		notices = append(notices, p.link.Noticef("the sandbox staged or committed files that your tools would obey, and git may write them at your next checkout, stash or reset: %s", moves.List(names)))
	}
	return notices
}

// isAncestor reports whether the history of one id has another. An error counts as no.
func (p *pair) isAncestor(older, newer string) bool {
	const maxCached = 4096
	if !gitmsg.IsID(older) || !gitmsg.IsID(newer) {
		return false
	}
	key := [2]string{older, newer}
	if _, known := p.ancestry[key]; !known {
		if len(p.ancestry) == maxCached {
			clear(p.ancestry)
		}
		// The newer one is always the host's, so the host has all of its history.
		_, err := p.link.Git("", nil, "merge-base", "--is-ancestor", older, newer)
		p.ancestry[key] = err == nil
	}
	return p.ancestry[key]
}

// The sides' names, which are part of the state.
const (
	hostName    = "host"
	sandboxName = "sandbox"
)

// side is the host's or the sandbox's git directory.
type side struct {
	*gitdir.Repository
	pair *pair
	name string
	// linked says that Own and Common are two directories. Otherwise own is unused.
	linked      bool
	common, own gitdir.RefReader
	// refs are as the round has read them, with what it has written since.
	refs gitdir.Refs
	// configStamps are those of the files that Config was read from.
	configStamps [2]gitdir.Stamp
	// configAgreed says that the other side has all that it gets of Config.
	configAgreed bool
	// indexStamp is that of an index whose every change the other side has, or else zero.
	indexStamp gitdir.Stamp
	// stashes were read when the side's reftables had stashStamp.
	stashes    []gitdir.LogEntry
	stashStamp gitdir.Stamp
}

func newSide(p *pair, name string, r *gitdir.Repository) *side {
	own, ownErr := r.Own.Stat()
	common, commonErr := r.Common.Stat()
	return &side{
		Repository: r, pair: p, name: name, linked: ownErr != nil || commonErr != nil || !os.SameFile(own, common),
		common: gitdir.RefReader{Dir: r.Common, Reftable: r.Reftable()}, own: gitdir.RefReader{Dir: r.Own, Reftable: r.Reftable()},
	}
}

func (s *side) isHost() bool { return s.name == hostName }

// kind returns the side's own kind of k.
func (s *side) kind(k record.Kind) record.Kind { return record.Kind(s.name) + "-" + k }

// read reads the side's config and refs.
func (s *side) read() (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("the %s's git directory: %w", s.name, err)
		}
	}()
	watch := &s.pair.watch
	stamps := [2]gitdir.Stamp{watch.Add(s.Common, "config"), watch.Add(s.Own, "config.worktree")}
	if !s.configStamps[0].Holds(stamps[0]) || !s.configStamps[1].Holds(stamps[1]) {
		loaded, err := gitdir.Load(s.Own, s.Common)
		if err != nil {
			return err
		}
		if !s.isHost() && (loaded.Reftable() || loaded.SHA256() != s.pair.host.SHA256()) {
			return errors.New("its format has been changed")
		}
		s.Repository, s.configStamps, s.configAgreed = loaded, stamps, false
	}
	if s.refs, err = s.common.Read(watch); err == nil && s.linked {
		var own gitdir.Refs
		own, err = s.own.Read(watch)
		maps.DeleteFunc(s.refs, func(name, _ string) bool { return gitdir.PerWorktree(name) })
		maps.Copy(s.refs, own)
	}
	if head := s.refs["HEAD"]; err == nil && (head == "" || head == gitdir.Broken) {
		err = errors.New("its HEAD names no branch and no commit")
	}
	return err
}

// readerOf returns the reader of the directory that stores a ref.
func (s *side) readerOf(name string) *gitdir.RefReader {
	if s.linked && gitdir.PerWorktree(name) {
		return &s.own
	}
	return &s.common
}

// noteWrite records in the journal that the side is given the other's change to a ref, "index" or "config".
func (s *side) noteWrite(name string) {
	s.pair.link.Record(map[bool]journal.Kind{true: journal.Synced, false: journal.Outside}[s.isHost()], s.pair.entry, name)
}

// replace replaces one of the side's files. It waits for the host's disk.
func (s *side) replace(dir gitdir.Dir, name, text string) error {
	return s.swap(dir, name, text, s.isHost())
}

func (s *side) swap(dir gitdir.Dir, name, text string, durable bool) error {
	return dir.Swap(name, s.pair.link.Temporary(), durable, func(file *os.File) error {
		_, err := file.WriteString(text)
		return err
	})
}

// locked runs do while it holds git's lock on a file.
func (s *side) locked(dir gitdir.Dir, name string, do func() error) error {
	owner := s.pair.link.Temporary()
	if err := dir.Lock(name, owner, s.pair.patience); err != nil {
		return fmt.Errorf("the %s's git directory: %w", s.name, err)
	}
	return errors.Join(do(), dir.Unlock(name, owner))
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }
