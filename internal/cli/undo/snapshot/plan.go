package snapshot

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/cli/undo/replay"
)

// Request asks to take back what changed between two snapshots, in a project whose state is Now.
type Request struct {
	Before, After, Now *Snapshot
	// Ended is set if After was taken some time after the run's end. It is the last moment at which a
	// change is known to be the run's.
	Ended time.Time
	// Authors is nil if the sandbox's changes cannot be told from anybody else's.
	Authors *Authors
	// Keep lists paths, relative to the project, to leave as they are with all that lies beneath them.
	// ".git" covers the project's git directory wherever that is.
	Keep []string
	// Overwrite asks for steps for what is otherwise left: the ignored files that have changed since,
	// and the refs that another worktree may have changed.
	Overwrite bool
}

// Plan is what it takes to carry out a Request.
type Plan struct {
	// Steps is sorted by path.
	Steps []Step
	// Left lists what changed during the run, and will stay as it is.
	Left []Leftover
	// Lost lists what the run deleted or overwrote, and was not saved. A directory's path ends with a slash.
	Lost []string
	// Made lists the ignored directories that the run has made and filled, each with a slash. They are in Left too.
	Made []string
	// Overwritten lists the files and refs at which somebody else's work of the run's time is no longer found.
	Overwritten []string

	request Request
	*comparison
}

// Step replaces what is at one path.
type Step struct {
	Path string
	// From is what is there now, and To what will be. Either may be nil.
	From, To *Entry
	// GitDir is the git directory that Path lies in, if any, and Name is the path within it.
	GitDir, Name string
	// Whole is the git directory around Path, or at it, that the plan removes or brings back whole, if any.
	Whole string
	// Conflict says why the step needs the user's consent, if it does.
	Conflict string
	// Blocked is set if the step cannot be taken even with consent.
	Blocked bool
}

// Leftover is a path that undoing leaves alone, with the reason.
type Leftover struct{ Path, Why string }

const changedSince = "changed since"

// ChangedOutside is said of what somebody other than the run's sandbox has changed.
const ChangedOutside = "changed outside the sandbox during the run"

// String says why content was not saved.
func (o Omission) String() string {
	return [...]string{"saved", "ignored", "too large", "past the limits of an undo point", "unreadable"}[o]
}

// Plan works out the steps for a request. It changes nothing in the project.
func (s *Store) Plan(ctx context.Context, r Request) (*Plan, error) {
	clean, err := s.prepare()
	if err != nil {
		return nil, err
	}
	defer clean()
	p := &planner{Plan: &Plan{request: r, comparison: s.compare(ctx, r.Before, r.After, r.Now)}, steps: map[string]*Step{}, authors: r.Authors.byPath()}
	for into, snapshot := range map[*view]*Snapshot{&p.before: r.Before, &p.after: r.After, &p.now: r.Now} {
		if *into, err = p.view(snapshot); err != nil {
			return nil, err
		}
	}
	for name, e := range p.before {
		p.consider(name)
		if isLost(e, r.After.at(name)) && !p.kept(name) && p.authors[name] != replay.Others {
			if e.IsDir() {
				name += "/"
			}
			p.Lost = append(p.Lost, name)
		}
	}
	slices.Sort(p.Lost)
	for name := range p.after {
		if p.before[name] == nil {
			p.consider(name)
		}
	}
	slices.Sort(p.Made)
	for _, name := range cmp.Or(r.Authors, &Authors{}).Within {
		if e := p.before[string(name)]; same(e, p.after[e.Path]) && !p.kept(e.Path) {
			p.leave(e.Path, e.Omitted.String()+", so not saved")
		}
	}
	if err := p.wholeRepositories(); err != nil {
		return nil, err
	}
	p.checkRepositories()
	p.addParents()
	p.checkDirectories()
	p.checkLastCopies()
	p.lostObjects()
	for _, name := range slices.Sorted(maps.Keys(p.steps)) {
		step := p.steps[name]
		for dir := range parents(name + "/") {
			if slices.Contains(r.Before.GitDirs, dir) != slices.Contains(r.Now.GitDirs, dir) {
				step.Whole = dir
			}
		}
		p.Steps = append(p.Steps, *step)
	}
	slices.SortFunc(p.Left, func(a, b Leftover) int { return cmp.Compare(a.Path, b.Path) })
	return p.Plan, ctx.Err()
}

type planner struct {
	*Plan
	before, after, now view
	steps              map[string]*Step
	authors            map[string]replay.Author
}

// consider adds the step for a path, if the run changed it and it is not back as it was.
func (p *planner) consider(name string) {
	r, before, after, now := p.request, p.before[name], p.after[name], p.now[name]
	if p.equivalent(before, after, r.Before, r.After) || p.equivalent(before, now, r.Before, r.Now) || p.kept(name) || p.inOmitted(name) {
		return
	}
	touched, either := !p.equivalent(after, now, r.After, r.Now), cmp.Or(before, after)
	switch {
	case p.authors[name] == replay.Others || p.authors[name] == replay.Both && either.Ignored && !r.Overwrite:
		p.leaveToOthers(either)
	case either.Object && !before.omitted():
		// The run made or removed a whole repository.
		p.add(name, before)
	case p.mayBeAnothers(name) && !r.Overwrite:
		if _, rest := p.locate(name); !strings.HasPrefix(rest, "logs/") {
			p.leave(rest, "shared with a worktree that was in use too")
		}
	case before.omitted():
		p.leave(name, before.Omitted.String()+", so not saved")
	case before == nil && now.omitted():
		p.leave(name, "new, and "+now.Omitted.String())
		if now.IsDir() && now.Ignored && now.Stamp.Size > 0 {
			p.Made = append(p.Made, name+"/")
		}
	case p.roleOf(either) == lenient && either.Ignored && !r.Overwrite && touched:
		p.leave(name, "ignored, and "+changedSince)
	case p.roleOf(either) == lenient && !either.Ignored && touched:
	case touched:
		p.add(name, before).Conflict = "has " + changedSince
	case p.authors[name] == replay.Both && (p.roleOf(either) == strict || path.Base(name) == "config"):
		p.add(name, before).Conflict = "was also " + ChangedOutside
	case p.isLate(name):
		p.add(name, before).Conflict = "may have " + changedSince
	default:
		p.add(name, before)
	}
}

// isLost reports whether content that was not saved has gone. A directory's has if the directory was removed,
// replaced or emptied. Other changes within one, such as a build's, do not count.
func isLost(before, after *Entry) bool {
	if !before.omitted() || before.Object || before.Stamp.Size == 0 {
		return false
	}
	if after == nil {
		return true
	}
	was, now := before.Stamp, after.Stamp
	// A change of mode or of the number of links moves the ctime.
	was.Ctime = now.Ctime
	return was != now
}

// mayBeAnothers reports whether a path is a part of the repository that another worktree may have
// changed during the run. The branches that the project itself was on are not.
func (p *planner) mayBeAnothers(name string) bool {
	r := p.request
	own := cmp.Or(r.Before.OwnGitDir, ".git")
	if r.Before.Activity == r.After.Activity {
		return false
	}
	gitDir, rest := p.locate(name)
	rest = strings.TrimPrefix(rest, "logs/")
	if gitDir != commonDir(r.Before, own) || rest != "config" && !strings.HasPrefix(rest, "refs/") || strings.HasPrefix(rest, "refs/bisect/") {
		return false
	}
	for _, v := range []view{p.before, p.after} {
		for _, file := range []string{"HEAD", "rebase-merge/head-name", "rebase-apply/head-name"} {
			if strings.TrimPrefix(p.textOf(v[join(own, file)]), "ref: ") == rest {
				return false
			}
		}
	}
	return true
}

// add adds the step that puts an entry, or nothing, at a path.
func (p *planner) add(name string, to *Entry) *Step {
	step := &Step{Path: name, From: p.now[name], To: to}
	for parent := range parents(name) {
		if slices.Contains(p.request.Before.GitDirs, parent) || slices.Contains(p.request.Now.GitDirs, parent) {
			step.GitDir, step.Name = parent, name[len(parent)+1:]
			break
		}
	}
	p.steps[name] = step
	return step
}

func (p *planner) leave(name, why string) { p.Left = append(p.Left, Leftover{name, why}) }

// leaveToOthers leaves a path that somebody else has changed. It names neither git's bookkeeping nor what lies in a directory that it has named.
func (p *planner) leaveToOthers(e *Entry) {
	gitDir, _ := p.locate(e.Path)
	if p.authors[path.Dir(e.Path)] != replay.Others && (gitDir == "" || p.roleOf(e) == strict) {
		p.leave(e.Path, ChangedOutside)
	}
}

func (p *planner) kept(name string) bool {
	return slices.ContainsFunc(p.request.Keep, func(keep string) bool { return covers(keep, name) })
}

// covers reports whether a path of Request.Keep applies to an entry's.
func covers(keep, name string) bool {
	return within(keep, name) || path.IsAbs(name) && (keep == ".git" || keep == ".")
}

// Concerns reports whether the plan has anything to do or to say at a path, named as in Request.Keep.
func (p *Plan) Concerns(keep string) bool {
	return slices.ContainsFunc(p.Steps, func(s Step) bool { return covers(keep, s.Path) }) ||
		slices.ContainsFunc(p.Left, func(l Leftover) bool { return covers(keep, l.Path) }) ||
		slices.ContainsFunc(p.Lost, func(name string) bool { return covers(keep, name) })
}

// inOmitted reports whether a path lies in a directory whose content was unknown before the run, or is now.
func (p *planner) inOmitted(name string) bool {
	for parent := range parents(name) {
		if p.before[parent].omitted() || p.now[parent].IsDir() && p.now[parent].omitted() {
			return true
		}
	}
	return false
}

// isLate reports whether a path may have been changed between the run's end and the After snapshot.
// A removal shows in the ctime of the nearest directory that is left.
func (p *planner) isLate(name string) bool {
	if p.request.Ended.IsZero() {
		return false
	}
	e := p.after[name]
	if e.IsDir() {
		// Its ctime moves with what it holds, which is judged by itself.
		return false
	}
	for parent := range parents(name) {
		e = cmp.Or(e, p.request.After.at(parent))
	}
	return cmp.Or(e, p.request.After.at(".")).Stamp.Ctime > p.request.Ended.UnixNano()
}

// wholeRepositories makes a repository that the run made go with all that git has put there since.
// That is a conflict only if it holds later work, and not if git has merely repacked it.
func (p *planner) wholeRepositories() error {
	r := p.request
	made := slices.DeleteFunc(slices.Clone(r.After.GitDirs), func(gitDir string) bool {
		return p.before[gitDir] != nil || p.steps[gitDir] == nil || !slices.Contains(r.Now.GitDirs, gitDir)
	})
	if len(made) == 0 {
		return nil
	}
	since := p.compare(p.ctx, r.After, r.Now)
	after, afterErr := since.view(r.After)
	now, nowErr := since.view(r.Now)
	for _, gitDir := range made {
		for name, e := range p.now {
			// Each step starts afresh, unless it may be one for later work.
			if within(gitDir, name) && (!e.IsDir() || !e.omitted()) && !p.kept(name) && (p.steps[name] == nil || !p.isLate(name)) {
				p.add(name, nil)
			}
		}
		for name, e := range now {
			rest, inside := beneath(gitDir, name)
			isWork := inside && (since.roleOf(e) == strict || rest == "config" || strings.HasPrefix(rest, "hooks/"))
			if isWork && !p.kept(name) && !since.equivalent(after[name], e, r.After, r.Now) {
				p.add(join(gitDir, "HEAD"), nil).Conflict = "has " + changedSince
			}
		}
	}
	return errors.Join(afterErr, nowErr)
}

// checkRepositories adds the conflicts and steps that follow from one part of a git directory's depending on another.
func (p *planner) checkRepositories() {
	r := p.request
	for _, step := range slices.Collect(maps.Values(p.steps)) {
		if !p.lasting[step.GitDir] {
			continue
		}
		switch log := join(step.GitDir, "logs/"+step.Name); {
		case step.Name == "index" && p.headOf(p.after, step.GitDir) != p.headOf(p.now, step.GitDir) && p.headOf(p.before, step.GitDir) != p.headOf(p.now, step.GitDir):
			step.Conflict = "belongs to a HEAD that has " + changedSince
		case strings.HasPrefix(step.Name, "refs/") && step.To == nil:
			if p.now[log] != nil {
				p.add(log, nil)
			}
			if head := join(step.GitDir, "HEAD"); p.steps[head] == nil && !same(p.before[head], p.now[head]) && p.textOf(p.now[head]) == "ref: "+step.Name {
				step.Conflict = "has been checked out since"
			}
		case step.Name == "reftable/tables.list" && slices.ContainsFunc(slices.Concat(r.Before.Elsewhere, r.Now.Elsewhere), func(ref string) bool { return within(step.GitDir, ref) }):
			step.Conflict = "has the refs of other worktrees too, and can only be restored whole"
		}
		// A stack of tables is one file in several parts.
		if step.Name == "reftable/tables.list" {
			for _, v := range []view{p.before, p.now} {
				for name := range v {
					if path.Dir(name) == path.Dir(step.Path) && p.steps[name] == nil && !same(p.before[name], p.now[name]) {
						p.add(name, p.before[name])
					}
				}
			}
		}
	}
}

// lostObjects brings back the object files that the run removed from a lasting repository, or
// replaced. With other steps it also brings back those that have gone since, and the shared indexes,
// which restored refs and indexes may need. If git has only repacked them, its next gc removes them again.
func (p *planner) lostObjects() {
	r, others := p.request, len(p.steps) > 0
	for i := range r.Before.Entries {
		e := &r.Before.Entries[i]
		if !e.Object && !strings.Contains(e.Path, "/sharedindex.") || e.omitted() {
			continue
		}
		lostIn := func(s *Snapshot) bool { return s.at(e.Path) == nil || s.at(e.Path).Stamp.Inode != e.Stamp.Inode }
		if others && r.Now.at(e.Path) == nil || e.Object && lostIn(r.After) && lostIn(r.Now) {
			if gitDir, _ := p.locate(e.Path); gitDir != "" && !p.kept(e.Path) {
				p.add(e.Path, e)
			}
		}
	}
}

// headOf returns the content of a git directory's HEAD, and of the branch that it names.
func (p *planner) headOf(v view, gitDir string) [2]string {
	head := p.textOf(v[join(gitDir, "HEAD")])
	return [2]string{head, p.textOf(v[join(commonDir(p.request.Now, gitDir), strings.TrimPrefix(head, "ref: "))])}
}

// outcome returns what will be at a path.
func (p *planner) outcome(name string) *Entry {
	if step := p.steps[name]; step != nil {
		return step.To
	}
	return p.now[name]
}

// addParents brings back the directories that restored files need, if they have gone since.
func (p *planner) addParents() {
	for _, step := range slices.Collect(maps.Values(p.steps)) {
		for parent := range parents(step.Path) {
			switch there := p.outcome(parent); {
			case step.To == nil || there.IsDir() || there == nil && p.before[parent] == nil:
			case p.kept(parent):
				delete(p.steps, step.Path)
			default:
				p.add(parent, p.before[parent]).Conflict = "has " + changedSince
			}
		}
	}
}

// checkDirectories deals with the directories that are to go but would not be empty, and with
// unsaved content that is in a step's way.
func (p *planner) checkDirectories() {
	for _, name := range slices.Sorted(maps.Keys(p.now)) {
		if p.outcome(name) == nil {
			continue
		}
		e := p.now[name]
		for parent := range parents(name) {
			step := p.steps[parent]
			switch {
			case step == nil || step.To == nil || step.To.IsDir():
			case e.omitted() || p.kept(name):
				step.Conflict, step.Blocked = "is now a directory that holds "+name+", which must be moved first", true
			default:
				p.add(name, nil).Conflict = "has " + changedSince
			}
		}
	}
	for name := range p.now {
		for parent := range parents(name) {
			if step := p.steps[parent]; step != nil && step.To == nil && p.outcome(name) != nil {
				delete(p.steps, parent)
			}
		}
	}
	for _, step := range p.steps {
		if step.From.omitted() && !step.From.Object {
			step.Conflict, step.Blocked = "is now "+step.From.Omitted.String()+", so it cannot be saved first", step.From.IsDir()
		}
	}
}
