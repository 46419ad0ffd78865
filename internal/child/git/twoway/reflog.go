package twoway

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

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
		return nil, fmt.Errorf("%w: %w", errMoved, err) // Git removes tables as it compacts them.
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

// planLogs adds the sandbox's new reflog entries to the changes for the host. The host's own
// are never shown to the sandbox, since git writes URLs there with their credentials.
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
	return shortName(branch)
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
		log, err := s.log(c.name)
		if err != nil {
			return err
		}
		for _, old := range log {
			if old.ID != c.from {
				entries = append(entries, gitdir.NewLogEntry(old.ID, "once on "+c.name))
			}
		}
		entries = append(entries, gitdir.NewLogEntry(c.from, "deleted "+c.name))
	}
	return p.rescue(entries, going)
}

// rescue adds those of entries to the reflog of RemovedRef that the host's branches and tags, apart from going, do not reach.
func (p *pair) rescue(entries []gitdir.LogEntry, going map[string]bool) error {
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
