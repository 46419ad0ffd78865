package twoway

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	fromSandbox = "moved in a sandbox"
	fromHost    = "moved on the host"
	// maxLogEntries bounds the entries that one round adds to a reflog, and maxTableEntries
	// does for a reftable. The newest are kept.
	maxLogEntries   = 1000
	maxTableEntries = 32
	// maxMarkBytes bounds the line in a mark.
	maxMarkBytes = 1024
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
	return s.tableLog(name)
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
			head.log = []gitdir.LogEntry{gitdir.NewLogEntry(after, "checkout: moving from "+checkoutName(wasOn, before)+" to "+checkoutName(branch, after))}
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

func checkoutName(branch, id string) string {
	if branch == "HEAD" {
		return id
	}
	return gitdir.ShortName(branch)
}

// newEntries returns what the host lacks of one of the sandbox's reflogs, and the mark to record once it
// has that. A mark is a length and the line that ends there. A log that cannot be read counts as empty.
func (p *pair) newEntries(name string) (entries []gitdir.LogEntry, mark string) {
	if name == "HEAD" {
		p.watch.Add(p.sandbox.Own, "logs/HEAD")
	}
	text, _ := p.sandbox.Own.Optional("logs/"+name, gitdir.MaxRefBytes)
	if text = text[:strings.LastIndexByte(text, '\n')+1]; text == "" {
		return nil, ""
	}
	lastLine := text[strings.LastIndexByte(text[:len(text)-1], '\n')+1:]
	mark = fmt.Sprint(len(text), " ", lastLine[max(len(lastLine)-maxMarkBytes, 0):])

	digits, line, _ := strings.Cut(p.state.Of(logKind)[name], " ")
	if length, _ := strconv.Atoi(digits); length <= len(text) && strings.HasSuffix(text[:length], line) {
		text = text[length:]
	} else if _, rest, found := strings.Cut(text, line); found {
		// Git has expired earlier entries.
		text = rest
	}
	// Cordon has written the entries for the host's own moves.
	entries = slices.DeleteFunc(gitdir.ParseLog(text), func(e gitdir.LogEntry) bool { return e.Who == gitdir.Cordon })
	limit := maxLogEntries
	if p.host.Reftable() {
		limit = maxTableEntries
	}
	entries = entries[max(len(entries)-limit, 0):]
	// With an older time, the next git gc would drop the entry, and the commit that the ref had before.
	for i := range entries {
		entries[i].When = gitdir.NewLogEntry("", "").When
	}
	return entries, mark
}

// rescueRefs logs the commits that the host would lose with some refs, and with their reflogs.
func (p *pair) rescueRefs(s *side, deletions []*change) error {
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
	found, err := p.lookUp(names)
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
	for _, id := range sortedIDs(kept) {
		input.WriteString("^" + id + "\n")
	}
	for _, object := range found {
		if object.kind == "commit" {
			input.WriteString(object.id + "\n")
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
		isLostTag := object.id != "" && object.kind != "commit" && !held[object.id]
		if isLostTag {
			// git reflog lists only commits, so the tag is named in its commit's entry.
			add(object.id, e.Message)
			e.Message += ", which was " + object.id
		}
		if commit.id != "" && (lost[commit.id] || isLostTag) {
			add(commit.id, e.Message)
		}
	}
	if removed.to == "" {
		return nil
	}
	p.report("what the sandbox deleted stays in a reflog; list it with `git reflog %s`", gitmsg.RemovedRef)
	return p.host.setRefs([]*change{removed})
}
