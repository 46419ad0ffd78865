package obeyed

import (
	"path"
	"slices"
)

// State is what a List says of one path, and of what may lie beneath it. The zero
// value is that of an ordinary path.
type State struct {
	// begun are the next parts of the patterns that the path has begun to match.
	begun []*step
	// held says that a file at the path is obeyed. all says that everything beneath it is too.
	held, all bool
	// packaged is set beneath a directory of packages, such as node_modules. Only git's patterns
	// begin there, but an added pattern that names the directory still applies.
	packaged bool
}

// Everything is the state of a path that is held with all that lies beneath it.
func Everything() State { return State{held: true, all: true} }

// Holds reports whether a file at the path is obeyed.
func (s State) Holds() bool { return s.held }

// Leads reports whether the path is on the way to obeyed files, as .claude is.
// A symbolic link there would put other files in their places.
func (s State) Leads() bool {
	return s.all || slices.ContainsFunc(s.begun, func(next *step) bool { return next.verb == verbHold })
}

// Packaged reports whether the path lies among packages' own files.
func (s State) Packaged() bool { return s.packaged }

// SameBeneath reports whether the same names are held beneath two directories.
func (s State) SameBeneath(other State) bool {
	return s.all == other.all && s.packaged == other.packaged && slices.Equal(s.begun, other.begun)
}

// With returns the state of a path that stands for another too, as a link's target does.
func (s State) With(other State) State {
	s.held, s.all, s.packaged = s.held || other.held, s.all || other.all, s.packaged && !other.Leads()
	for _, next := range other.begun {
		if next.verb == verbHold && !slices.Contains(s.begun, next) {
			s.begun = append(slices.Clip(s.begun), next)
		}
	}
	return s
}

// Step returns the state of name in a directory whose state is dir.
func (l *List) Step(dir State, name string) State {
	var matches []*step
	switch {
	case dir.all:
		return Everything()
	case !dir.packaged:
		matches = l.guarded.matching(dir.begun, Fold(name))
	case len(dir.begun)+len(l.inPackages.byName)+len(l.inPackages.globs) > 0:
		matches = l.inPackages.matching(dir.begun, Fold(name))
	}
	s := State{packaged: dir.packaged}
	excepted := false
	for _, matched := range matches {
		holds := matched.verb == verbHold
		switch {
		case matched.next == nil:
			s.held, excepted = s.held || holds, excepted || !holds
			// What a user has added is held whatever the built-in exceptions say.
			if matched.flag == CustomFlag {
				s.all = true
			}
		case matched.next.glob == everything:
			s.all, s.packaged = s.all || holds, s.packaged || !holds
		default:
			s.begun = append(s.begun, matched.next)
		}
	}
	switch {
	case s.all:
		return Everything()
	case s.packaged:
		s.begun = slices.DeleteFunc(s.begun, func(next *step) bool { return next.flag != CustomFlag })
	}
	s.held = s.held && !excepted
	return s
}

// Start returns the state of a directory that is given to a sandbox. Its own name and
// its parent's count, as in ~/.claude/hooks. A project that merely lies in a
// directory named vendor or .vscode is like any other.
func (l *List) Start(hostPath string, isProject bool) State {
	parent := l.Step(State{}, path.Base(path.Dir(hostPath)))
	if parent.all || parent.packaged {
		parent = State{}
	}
	s := l.Step(parent, path.Base(hostPath))
	if isProject {
		return State{}.With(s)
	}
	return s
}
