package twoway

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/logs"
	"github.com/cordon/cordon/internal/child/git/twoway/objects"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	fromSandbox = "moved in a sandbox"
	fromHost    = "moved on the host"
	// maxLogEntries bounds the entries that one round adds to a reflog, and maxTableEntries
	// does for a reftable. The newest are kept.
	maxLogEntries   = 1000
	maxTableEntries = 32
)

// log returns a ref's whole reflog, oldest first.
func (s *side) log(name string) ([]gitdir.LogEntry, error) {
	dir := s.readerOf(name).Dir
	if !s.Reftable() {
		if dir.Stamp("logs/" + name).Type().IsDir() {
			return nil, nil
		}
		text, err := dir.Optional("logs/"+name, gitdir.MaxRefBytes)
		if gitmsg.IsAbsent(err) {
			err = nil
		}
		return gitdir.ParseLog(text), err
	}
	if err := s.pair.link.ShowTables(dir); err != nil {
		return nil, fmt.Errorf("%w: %w", gitdir.ErrMoved, err) // Git removes tables as it compacts them.
	}
	return logs.FromTables(s.pair.link, name)
}

// completeLog returns the entries to write for a change that leads from the commit before to after. Whatever
// the config says, a ref that loses a value has a reflog, so that a workload cannot destroy history.
func (s *side) completeLog(c *change, before, after string) []gitdir.LogEntry {
	usual := c.name == "HEAD" || strings.HasPrefix(c.name, branches) || strings.HasPrefix(c.name, remotes) || strings.HasPrefix(c.name, "refs/notes/")
	last := before
	if len(c.log) > 0 {
		last = c.log[len(c.log)-1].ID
	}
	if !gitmsg.IsID(after) || last == after || !usual && (c.from == "" || !s.isHost() || gitdir.PerWorktree(c.name)) {
		return c.log
	}
	if s.isHost() {
		return append(c.log, gitdir.NewLogEntry(after, fromSandbox))
	}
	return append(c.log, gitdir.NewLogEntry(after, fromHost))
}

// planLogs adds the sandbox's new reflog entries to the changes for the host. For the host's own
// moves, the sandbox gets entries that Cordon makes up.
func (p *pair) planLogs(pl *plan) {
	for name, c := range pl.out.refs {
		if c.to != "" && strings.HasPrefix(name, "refs/") {
			c.log, c.logMark = p.newEntries(name)
			p.planRename(pl, c)
		}
	}
	if pl.split != "" {
		return
	}
	for _, u := range []*update{&pl.out, &pl.in} {
		wasOn, before := u.to.refs.Resolve("HEAD")
		branch, after := u.head()
		head := u.refs["HEAD"]
		if head == nil {
			head = &change{name: "HEAD", from: u.to.refs["HEAD"], to: u.to.refs["HEAD"]}
		}
		if u.to.isHost() {
			head.log, head.logMark = p.newEntries("HEAD")
		} else if branch != wasOn && gitmsg.IsID(after) {
			// git checkout - goes by this message.
			head.log = []gitdir.LogEntry{gitdir.NewLogEntry(after, "checkout: moving from "+logs.CheckoutName(wasOn, before)+" to "+logs.CheckoutName(branch, after))}
		}
		if moved := u.refs[branch]; u.to.Reftable() && !u.to.linked && head.from == head.to && moved != nil && len(head.log) <= len(moved.log) {
			// Git logs the branch's entries for HEAD too.
			if head.logMark != "" {
				p.state.Set(logKind, "HEAD", head.logMark)
			}
		} else if before != after || len(head.log) > 0 {
			u.refs["HEAD"] = head
		}
	}
}

// planRename gives a new branch the host's reflog of the one that it was renamed from, if its own reflog names one that is to be deleted.
func (p *pair) planRename(pl *plan, c *change) {
	for _, e := range c.log {
		names, isRename := strings.CutPrefix(e.Message, "Branch: renamed ")
		name, _, _ := strings.Cut(names, " ")
		old := pl.out.refs[name]
		if !isRename || c.from != "" || old == nil || old.to != "" || !strings.HasPrefix(name, branches) || !strings.HasPrefix(c.name, branches) {
			continue
		}
		// Git has moved the sandbox's reflog too, and the host has its entries up to the old name's mark.
		earlier, _ := p.host.log(name) // The deletion reports an error.
		fresh, _ := p.entriesSince(c.name, p.state.Of(logKind)[name])
		c.renames, c.log = old, p.newest(slices.Concat(earlier, fresh))
		return
	}
}

// newest returns as many of the last entries as one round adds to a reflog of the host's.
func (p *pair) newest(entries []gitdir.LogEntry) []gitdir.LogEntry {
	limit := maxLogEntries
	if p.host.Reftable() {
		limit = maxTableEntries
	}
	return entries[max(len(entries)-limit, 0):]
}

// newEntries returns what the host lacks of one of the sandbox's reflogs, and the mark to record once it
// has that. A log that cannot be read counts as empty.
func (p *pair) newEntries(name string) (entries []gitdir.LogEntry, mark string) {
	return p.entriesSince(name, p.state.Of(logKind)[name])
}

// entriesSince is newEntries from a given mark.
func (p *pair) entriesSince(name, since string) (entries []gitdir.LogEntry, mark string) {
	if name == "HEAD" {
		p.watch.Add(p.sandbox.Own, "logs/HEAD")
	}
	text, _ := p.sandbox.Own.Optional("logs/"+name, gitdir.MaxRefBytes)
	entries, mark = logs.Since(text, since)
	// Cordon has written the entries for the host's own moves.
	entries = p.newest(slices.DeleteFunc(entries, func(e gitdir.LogEntry) bool { return e.Who == gitdir.Cordon }))
	// With an older time, the next git gc would drop the entry, and the commit that the ref had before.
	for i := range entries {
		entries[i].When = gitdir.NewLogEntry("", "").When
	}
	return entries, mark
}

// rescueRefs logs the commits that the host would lose with some refs, and with their reflogs. written are the changes made just before.
func (p *pair) rescueRefs(s *side, deletions, written []*change) error {
	var entries []gitdir.LogEntry
	going := map[string]bool{}
	for _, c := range deletions {
		if going[c.name] = true; !s.isHost() || gitdir.PerWorktree(c.name) || !gitmsg.IsID(c.from) {
			continue
		}
		logged, err := s.lastValues(c.name, c.from, c.name)
		if err != nil {
			return err
		}
		// The earlier values of a renamed branch are in the reflog of its new name.
		if i := slices.IndexFunc(written, func(w *change) bool { return w.renames == c && w.done }); i >= 0 && !s.Reftable() {
			logged = slices.DeleteFunc(logged, func(e gitdir.LogEntry) bool {
				return e.ID != c.from && slices.ContainsFunc(written[i].log, func(moved gitdir.LogEntry) bool { return moved.ID == e.ID })
			})
		}
		entries = append(entries, logged...)
	}
	return p.rescue(entries, going)
}

// lastValues returns entries for the values in the reflog of a ref that is to be deleted, and for its present value.
func (s *side) lastValues(name, value, description string) (entries []gitdir.LogEntry, err error) {
	log, err := s.log(name)
	seen := map[string]bool{"": true, value: true}
	for _, e := range log {
		// Once git has expired the earlier entries, the oldest value is only in Before.
		for _, id := range []string{e.Before, e.ID} {
			if !seen[id] {
				seen[id], entries = true, append(entries, gitdir.NewLogEntry(id, "once on "+description))
			}
		}
	}
	if gitmsg.IsID(value) {
		entries = append(entries, gitdir.NewLogEntry(value, "deleted "+description))
	}
	return entries, err
}

// rescueUnlogged logs the commits that refs in the host's reftables are about to lose, and that their own reflogs
// do not list. Git shows only the new values of such a log, so rescueRefs would miss them later.
func (p *pair) rescueUnlogged(s *side, changes []*change) error {
	if !s.isHost() || !s.Reftable() {
		return nil
	}
	var entries []gitdir.LogEntry
	going, kept := map[string]bool{}, []string{}
	for _, c := range changes {
		if !gitmsg.IsID(c.from) || gitdir.PerWorktree(c.name) || strings.HasPrefix(c.name, remotes) {
			continue
		}
		if len(changes) <= maxSingly {
			if log, _ := s.log(c.name); slices.ContainsFunc(log, func(e gitdir.LogEntry) bool { return e.ID == c.from }) {
				continue
			}
		}
		going[c.name], kept, entries = true, append(kept, c.to), append(entries, gitdir.NewLogEntry(c.from, "once on "+c.name))
	}
	return p.rescue(entries, going, kept...)
}

// showLogs gives a new sandbox the latest entries of the host's reflogs for HEAD and its branch, so that
// git checkout - and HEAD@{1} work. They have Cordon for their author, and so never come back.
func (p *pair) showLogs() error {
	const logsItem, maxShown = "logs", 200
	if p.state.Has(wholeKind, logsItem) || p.link.Ended {
		return nil
	}
	p.state.Set(wholeKind, logsItem, "")
	branch, _ := p.sandbox.refs.Resolve("HEAD")
	var errs []error
	for _, name := range []string{"HEAD", branch} {
		if p.sandbox.Own.Has("logs/" + name) {
			continue
		}
		log, _ := p.host.log(name) // Git works without it.
		if log = log[max(len(log)-maxShown, 0):]; len(log) == 0 {
			continue
		}
		for i, e := range log {
			log[i].Who, log[i].Message = gitdir.Cordon, carried.LogMessage(e.Message)
		}
		errs = append(errs, p.sandbox.replace(p.sandbox.Own, "logs/"+name, gitdir.FormatLog(log[0].Before, log)))
	}
	return errors.Join(errs...)
}

// rescue adds those of entries to the reflog of RemovedRef that the host's branches and tags, apart from going, do not reach.
// kept are further values that the host is about to have.
func (p *pair) rescue(entries []gitdir.LogEntry, going map[string]bool, kept ...string) error {
	if len(entries) == 0 {
		return nil
	}
	var names []string
	for _, e := range entries {
		names = append(names, e.ID, e.ID+"^{commit}")
	}
	found, err := objects.LookUp(p.link, names)
	if err != nil {
		return err
	}
	var input strings.Builder
	held := map[string]bool{}
	for name, id := range p.host.refs {
		if (strings.HasPrefix(name, branches) || strings.HasPrefix(name, tags)) && gitmsg.IsID(id) && !going[name] && !held[id] {
			held[id] = true
			input.WriteString("^" + id + "\n")
		}
	}
	for _, id := range objects.SortedIDs(kept) {
		input.WriteString("^" + id + "\n")
	}
	for _, object := range found {
		if object.Kind == "commit" {
			input.WriteString(object.ID + "\n")
		}
	}
	list, err := p.link.Git(input.String(), nil, "rev-list", "--ignore-missing", "--stdin")
	if err != nil {
		return err
	}
	lost := map[string]bool{}
	for id := range strings.FieldsSeq(list) {
		lost[id] = true
	}
	removed := &change{name: gitmsg.RemovedRef, from: p.host.refs[gitmsg.RemovedRef]}
	add := func(id, message string) {
		if id != removed.to {
			removed.to, removed.log = id, append(removed.log, gitdir.NewLogEntry(id, message))
		}
	}
	for i, e := range entries {
		object, commit := found[2*i], found[2*i+1]
		isLostTag := object.ID != "" && object.Kind != "commit" && !held[object.ID]
		if isLostTag {
			// git reflog lists only commits, so the tag is named in its commit's entry.
			add(object.ID, e.Message)
			e.Message += ", which was " + object.ID
		}
		if commit.ID != "" && (lost[commit.ID] || isLostTag) {
			add(commit.ID, e.Message)
		}
	}
	if removed.to == "" {
		return nil
	}
	p.report("what the sandbox deleted stays in a reflog; list it with `git reflog %s`", gitmsg.RemovedRef)
	return p.host.setRefs([]*change{removed})
}
