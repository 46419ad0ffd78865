package gitdir

import (
	"path"
	"strings"
)

// NameSet holds the names of refs, and of the directories above them.
type NameSet struct{ refs, dirs map[string]bool }

// NewNameSet returns an empty set.
func NewNameSet() *NameSet { return &NameSet{map[string]bool{}, map[string]bool{}} }

// Add adds a ref's name.
func (n *NameSet) Add(name string) {
	n.refs[name] = true
	for dir := path.Dir(name); dir != "." && !n.dirs[dir]; dir = path.Dir(dir) {
		n.dirs[dir] = true
	}
}

// Clashes reports whether a name is one of the set's directories, or lies beneath one of its refs.
func (n *NameSet) Clashes(name string) bool {
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		if n.refs[dir] {
			return true
		}
	}
	return n.dirs[name]
}

// ShortName returns a ref's name as a user would give it.
func ShortName(name string) string {
	for _, prefix := range []string{"refs/heads/", "refs/tags/", "refs/remotes/"} {
		if short, ok := strings.CutPrefix(name, prefix); ok {
			return short
		}
	}
	return name
}
