// Package obeyed knows which files the host's tools run or obey. It is pure.
//
// The names are in list.txt. The guard follows a path through a [List] one name at
// a time, and a diff asks it for flags.
package obeyed

import (
	_ "embed"
	"errors"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

//go:embed list.txt
var builtIn string

// The limits on the patterns that a user or an operator adds.
const (
	MaxPatterns     = 256
	maxPatternBytes = 4096
)

// CustomFlag is the flag of the patterns that are added to the built-in ones.
const CustomFlag = "custom"

const everything = "**"

// inPackagesToo starts a pattern that can also begin among packages' own files.
const inPackagesToo = "**/**/"

// The verbs of list.txt.
const (
	verbHold   = "hold"
	verbFlag   = "flag"
	verbExcept = "except"
)

// step is one part of a pattern.
type step struct {
	flag, verb string
	glob       string
	// next is nil at the pattern's end.
	next *step
}

func (s *step) matches(name string) bool {
	if !isGlob(s.glob) {
		return s.glob == name
	}
	// Most globs begin or end with plain text, which rules out most names at once.
	if first := s.glob[0]; first != '*' && !isGlob(s.glob[:1]) && (name == "" || name[0] != first) {
		return false
	}
	if suffix := s.glob[1:]; s.glob[0] == '*' && !isGlob(suffix) {
		return strings.HasSuffix(name, suffix)
	}
	matched, _ := path.Match(s.glob, name) // Check has refused bad ones.
	return matched
}

func isGlob(text string) bool { return strings.ContainsAny(text, `*?[\`) }

// starts indexes patterns by their first parts.
type starts struct {
	byName map[string][]*step
	globs  []*step
}

func (s *starts) add(first *step) {
	if isGlob(first.glob) {
		s.globs = append(s.globs, first)
	} else {
		s.byName[first.glob] = append(s.byName[first.glob], first)
	}
}

// matching returns the steps that name matches, among the patterns' first parts and begun.
func (s *starts) matching(begun []*step, name string) []*step {
	return appendMatching(appendMatching(slices.Clone(s.byName[name]), begun, name), s.globs, name)
}

func appendMatching(found, candidates []*step, name string) []*step {
	for _, candidate := range candidates {
		if candidate.matches(name) {
			found = append(found, candidate)
		}
	}
	return found
}

// List is the built-in patterns, and any that have been added.
type List struct {
	guarded, flagged starts
	// inPackages are those of guarded that can begin among packages' own files.
	inPackages starts
	flags      []string
	added      map[string]bool
}

// New returns the list with further patterns to hold, each of which has passed [Check].
func New(patterns ...string) *List {
	l := &List{guarded: starts{byName: map[string][]*step{}}, flagged: starts{byName: map[string][]*step{}}, added: map[string]bool{}}
	l.inPackages.byName = map[string][]*step{}
	for line := range strings.Lines(builtIn) {
		if words := strings.Fields(line); len(words) > 2 && words[0] != "#" {
			for _, pattern := range words[2:] {
				l.add(words[0], words[1], pattern)
			}
		}
	}
	for _, pattern := range patterns {
		l.Hold(pattern)
	}
	return l
}

// Hold adds a pattern, and reports whether it is new. Earlier States know nothing of it.
func (l *List) Hold(pattern string) bool {
	if l.added[pattern] {
		return false
	}
	l.added[pattern] = true
	if strings.HasSuffix(pattern, "/") {
		pattern += everything
	}
	pattern, anywhere := strings.CutPrefix(pattern, inPackagesToo)
	if first := l.add(CustomFlag, verbHold, strings.TrimPrefix(pattern, everything+"/")); anywhere {
		l.inPackages.add(first)
	}
	return true
}

func (l *List) add(flag, verb, pattern string) (first *step) {
	for _, glob := range slices.Backward(strings.Split(pattern, "/")) {
		first = &step{flag: flag, verb: verb, glob: Fold(glob), next: first}
	}
	if verb != verbFlag {
		l.guarded.add(first)
	}
	if verb != verbExcept {
		l.flagged.add(first)
	}
	if !slices.Contains(l.flags, flag) {
		l.flags = append(l.flags, flag)
	}
	return first
}

// Check says what is wrong with a pattern that a user has written. One that begins
// with a slash is a plain path on the host, and is not for a List.
func Check(pattern string) error {
	switch {
	case pattern == "" || len(pattern) > maxPatternBytes || strings.Contains(pattern, "\x00"):
		return errors.New("it must be from 1 to 4096 bytes, with no NUL")
	case path.IsAbs(pattern):
		return nil
	}
	pattern = strings.TrimPrefix(pattern, inPackagesToo)
	parts := strings.Split(strings.TrimSuffix(strings.TrimPrefix(pattern, everything+"/"), "/"), "/")
	for i, part := range parts {
		if _, err := path.Match(Fold(part), ""); err != nil {
			return errors.New("it has an unclosed [ or a stray \\")
		}
		if part == "" || part == "." || part == ".." {
			return errors.New(`a pattern matches at any depth, and has no empty, "." or ".." part; for one place, give its absolute path`)
		}
		if strings.Contains(part, everything) && (part != everything || i == 0 || i < len(parts)-1) {
			return errors.New("** can only be the whole of its last part, as in tools/**")
		}
	}
	return nil
}

// Literal returns a pattern that matches just the names of a relative path.
func Literal(name string) string {
	return strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`).Replace(name)
}

// Flags says which kinds of tool might run or obey what is at a path, or beneath it.
func (l *List) Flags(name string) []string {
	var begun []*step
	found := map[string]bool{}
	for part := range strings.SplitSeq(name, "/") {
		if part == "" || part == "." {
			continue
		}
		matched := l.flagged.matching(begun, Fold(part))
		begun = nil
		for _, s := range matched {
			if s.next == nil || s.next.glob == everything {
				found[s.flag] = true
			} else {
				begun = append(begun, s.next)
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(l.flags), func(flag string) bool { return !found[flag] })
}

// Fold returns a form that is equal for all names that some filesystem treats as the same.
// Filesystems that ignore case also expand ligatures and skip invisible characters, and those of
// Windows drop dots and spaces at the end.
func Fold(name string) string {
	if strings.ContainsFunc(name, func(r rune) bool { return r >= utf8.RuneSelf }) {
		name = strings.Map(func(r rune) rune {
			if unicode.In(r, unicode.Cf, unicode.Variation_Selector, unicode.Other_Default_Ignorable_Code_Point) {
				return -1
			}
			return r
		}, name)
		name = strings.NewReplacer("ſ", "s", "ß", "ss", "ẞ", "ss", "ﬀ", "ff", "ﬁ", "fi", "ﬂ", "fl", "ﬃ", "ffi", "ﬄ", "ffl", "ﬅ", "st", "ﬆ", "st").Replace(name)
	}
	return strings.ToLower(strings.TrimRight(name, ". "))
}
