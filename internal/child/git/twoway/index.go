package twoway

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/objects"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// The host never gets the sandbox's index file, which could name paths outside the worktree, or make git
// overlook an edit. Each side keeps its own index, and gets only the entries that the other has changed.

// indexUpdate is a side's next index.
type indexUpdate struct {
	changes gitdir.IndexChanges
	// stamp is that of the index which changes apply to.
	stamp    gitdir.Stamp
	content  []byte
	modified time.Time
	wants    []objects.Object
}

// indexPlan has what agreeOnIndex needs.
type indexPlan struct {
	base, host gitdir.Index
	// out are the changes for the host, and hostChanges those that the host has made.
	out, hostChanges gitdir.IndexChanges
	// refreshed are the host's entries of which only the files' times are out of date.
	refreshed gitdir.IndexChanges
	// hostTime is the time that the host's next index is to have.
	hostTime time.Time
	// recovered says that base is not as it is stored.
	recovered bool
	stamps    map[*side]gitdir.Stamp
}

// planIndex adds the changes of each side's index to the update of the other.
func (p *pair) planIndex(pl *plan) error {
	ip := &indexPlan{stamps: map[*side]gitdir.Stamp{p.host: p.watch.Add(p.host.Own, "index"), p.sandbox: p.watch.Add(p.sandbox.Own, "index")}}
	hostUnchanged := p.host.indexStamp.Holds(ip.stamps[p.host])
	if hostUnchanged && p.sandbox.indexStamp.Holds(ip.stamps[p.sandbox]) {
		return nil
	}
	p.host.indexStamp, p.sandbox.indexStamp = gitdir.Stamp{}, gitdir.Stamp{}
	indexes := map[*side]gitdir.Index{}
	for _, s := range p.sides() {
		var err error
		if indexes[s], err = s.Index(); !ip.stamps[s].Same(s.Own.Stamp("index")) {
			return gitdir.ErrMoved
		} else if err != nil {
			return fmt.Errorf("the %s's git directory cannot be read (%w)", s.name, err)
		}
	}
	mine := indexes[p.sandbox]
	if ip.host, ip.base = indexes[p.host], indexes[p.host]; !hostUnchanged {
		if err := p.readBaseIndex(ip, indexes); err != nil {
			return err
		}
		ip.hostChanges = ip.host.Since(ip.base)
	}
	conflicts, err := p.planOutward(ip, mine)
	if err != nil {
		return err
	}
	in := gitdir.IndexChanges{}
	for name, stages := range ip.hostChanges {
		if stages = p.inwardStages(name, stages, ip, mine); !stages.Equal(mine.At(name)) {
			in[name] = stages
		}
	}
	var outErr, inErr error
	pl.out.index, outErr = newIndexUpdate(ip.host, ip.out, ip.refreshed, ip.stamps[p.host], ip.hostTime)
	// With the host's time, the sandbox's git trusts no entry that the host's does not.
	pl.in.index, inErr = newIndexUpdate(mine, in, mine.Refreshed(ip.host), ip.stamps[p.sandbox], ip.host.Modified)
	if err := errors.Join(outErr, inErr); err != nil {
		return err
	}
	if pl.out.index != nil {
		pl.out.index.wants = p.objectsOf(ip.out)
	}
	if len(conflicts) > 0 && p.top != nil {
		return fmt.Errorf("you have both staged %q", slices.Min(conflicts))
	} else if len(conflicts) > 0 {
		if err := p.link.KeepIndex(); err != nil {
			return fmt.Errorf("you have both staged %q, and its version could not be kept (%w)", conflicts[0], err)
		}
		p.report("you and the sandbox both staged %q; yours stands, and what it had staged is kept as %s", slices.Min(conflicts), p.link.Prefix()+gitmsg.IndexRef)
	}
	pl.index = ip
	return nil
}

// readBaseIndex reads the agreed index, and adds what an earlier round had written before it was cut short.
func (p *pair) readBaseIndex(ip *indexPlan, indexes map[*side]gitdir.Index) (err error) {
	if ip.base, err = p.state.ReadIndex(p.host.SHA256()); err != nil {
		return err
	}
	written := gitdir.IndexChanges{}
	for s, index := range indexes {
		for name, pending := range p.state.Of(s.kind(pendingIndexKind)) {
			if stages := index.At(name); stages.String() == pending {
				written[name] = stages
			}
		}
	}
	ip.base, ip.recovered = ip.base.With(written), len(written) > 0
	return nil
}

// planOutward sets ip.out, and returns the paths for which each side has staged something else.
func (p *pair) planOutward(ip *indexPlan, mine gitdir.Index) (conflicts []string, err error) {
	const maxSetBack = time.Minute
	ip.out, ip.hostTime = gitdir.IndexChanges{}, ip.host.Modified
	earliest := earlier(ip.hostTime, time.Now()).Add(-maxSetBack)
	for name, stages := range mine.Since(ip.base) {
		theirs := ip.host.At(name)
		if len(theirs) == 0 && len(stages) > 0 && len(ip.base.At(name)) == 0 && p.isHidden(name) {
			return nil, fmt.Errorf("it has added the hidden file %.200q, which your git would then commit or overwrite", name)
		}
		stages = slices.Clone(stages)
		for i, e := range stages {
			if !e.Valid() {
				return nil, fmt.Errorf("its index has an entry that git would refuse, %.200q", name)
			}
			stages[i] = e.Bare()
			// In a sparse checkout, git clears this bit of a file that is there. Elsewhere it would hide an edit.
			if e.Skipped() && (len(theirs) > 0 && theirs[0].Skipped() || p.isHostSparse() && !p.isHidden(name)) {
				stages[i].Skip()
			}
			if e.Directory() && !stages[i].Skipped() {
				return nil, errors.New("only its index is sparse")
			}
			// Git compares the content of a file that is no older than the index, whatever else the entry says. So the index's time
			// is set back, unless git would then read many files. git merge --abort refuses an unverified entry until a git status.
			if e.Modified().Before(earliest) || e.Submodule() {
				stages[i] = stages[i].Unverified()
			} else {
				ip.hostTime = earlier(ip.hostTime, e.Modified())
			}
		}
		switch _, both := ip.hostChanges[name]; {
		case stages.Equal(theirs), stages.Equal(ip.base.At(name)):
		case both:
			conflicts = append(conflicts, name)
		default:
			ip.out[name] = stages
		}
	}
	// Some commands, such as git reset --merge, take a file with another time than its entry's for edited.
	ip.refreshed = ip.host.Refreshed(mine)
	for name, stages := range ip.refreshed {
		if modified := stages[0].Modified(); modified.Before(earliest) {
			delete(ip.refreshed, name)
		} else {
			ip.hostTime = earlier(ip.hostTime, modified)
		}
	}
	return conflicts, nil
}

// inwardStages returns the host's entries for a path as the sandbox is to have them.
func (p *pair) inwardStages(name string, stages gitdir.Stages, ip *indexPlan, mine gitdir.Index) gitdir.Stages {
	current, agreed := mine.At(name), ip.base.At(name)
	skip := p.isHidden(name) || len(current) > 0 && current[0].Skipped() && len(agreed) > 0 && !agreed[0].Skipped()
	stages = slices.Clone(stages)
	for i, e := range stages {
		if skip && e.Merged() && !e.Submodule() {
			stages[i].Skip()
		}
	}
	return stages
}

func (p *pair) isHostSparse() bool {
	return slices.Contains(trueValues(), strings.ToLower(p.host.Config[sparseKey])) && !p.host.Config.Bool("sparse.expectfilesoutsideofpatterns")
}

func (p *pair) isHidden(name string) bool {
	for name = path.Clean(name); name != "." && name != "/"; name = path.Dir(name) {
		if p.state.Has(hiddenKind, name) {
			return true
		}
	}
	return false
}

// objectsOf returns the objects that the host needs for changes.
func (p *pair) objectsOf(changes gitdir.IndexChanges) (wants []objects.Object) {
	for _, stages := range changes {
		for _, e := range stages {
			switch {
			case e.Directory():
				wants = append(wants, objects.Object{ID: e.ID(), Kind: "tree"})
			case !e.Submodule() && (!e.Skipped() || !p.host.Partial()):
				wants = append(wants, objects.Object{ID: e.ID(), Kind: "blob"})
			}
		}
	}
	return wants
}

// earlier returns the earlier of two times. One that is not set counts as now.
func earlier(a, b time.Time) time.Time {
	return slices.MinFunc([]time.Time{cmp.Or(a, time.Now()), cmp.Or(b, time.Now())}, time.Time.Compare)
}

// newIndexUpdate returns nil if there is nothing in changes and refreshed, and adds the first to the second.
// By modified, git knows the entries that it cannot trust yet.
func newIndexUpdate(index gitdir.Index, changes, refreshed gitdir.IndexChanges, stamp gitdir.Stamp, modified time.Time) (*indexUpdate, error) {
	if maps.Copy(refreshed, changes); len(refreshed) == 0 {
		return nil, nil
	}
	next := index.With(refreshed)
	for name := range changes {
		if next.Clashes(name) {
			return nil, fmt.Errorf("%.200q would be both a file and a directory", name)
		}
	}
	// The time is a little earlier still, for programs that compare only times to notice a change.
	modified = earlier(modified, index.Modified).Add(-time.Microsecond)
	return &indexUpdate{changes: changes, stamp: stamp, content: next.Encode(), modified: modified}, nil
}

// writeIndex writes an update's index, if it has one. The caller holds the lock. Like git, it does not
// wait for the disk, unless the sandbox's copy is about to go.
func (p *pair) writeIndex(u *update) error {
	if u.index == nil {
		return nil
	}
	return u.to.Own.Swap("index", p.link.Temporary(), p.link.Ended && u.to.isHost(), func(file *os.File) error {
		if _, err := file.Write(u.index.content); err != nil {
			return err
		}
		return gitdir.SetModified(file, u.index.modified)
	})
}

// agreeOnIndex stores the agreed index, given whether each side has had its update.
func (p *pair) agreeOnIndex(pl *plan, hostUpdated, sandboxUpdated bool) error {
	ip := pl.index
	if ip == nil {
		return nil
	}
	agreed := gitdir.IndexChanges{}
	if hostUpdated {
		maps.Copy(agreed, ip.out)
	}
	if sandboxUpdated {
		maps.Copy(agreed, ip.hostChanges)
	}
	if len(agreed) > 0 || ip.recovered {
		var content []byte
		if hostUpdated && sandboxUpdated && pl.out.index != nil {
			content = pl.out.index.content
		} else {
			content = ip.base.With(agreed).Encode()
		}
		if err := p.state.WriteIndex(content); err != nil {
			return err
		}
	}
	for _, s := range p.sides() {
		for name := range p.state.Of(s.kind(pendingIndexKind)) {
			p.state.Drop(s.kind(pendingIndexKind), name)
		}
		// The stamp of an index that has just been replaced no longer holds, so the next round reads it.
		if hostUpdated && sandboxUpdated {
			s.indexStamp = ip.stamps[s]
		}
	}
	return nil
}
