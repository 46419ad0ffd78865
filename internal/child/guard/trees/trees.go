// Package trees maps paths in a sandbox to the host's directories that are mounted there,
// and recognises the files of git repositories in those. It runs in init, as the workload's user.
package trees

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/model/guardmsg"
)

// Tree is a directory of the host's that is mounted in the sandbox.
type Tree struct {
	guardmsg.Tree
	// Number is the tree's index in guardmsg.Config.Trees.
	Number int
}

// Set is the trees of one sandbox. It does not change, so it needs no lock.
type Set struct {
	// mounts has each mount's tree by its target, or nil for a mount that is not a tree.
	mounts    map[string]*Tree
	protected []string
}

// New returns the trees that config names. The sandbox's mounts must have been made.
func New(config *guardmsg.Config) *Set {
	s := &Set{mounts: map[string]*Tree{}, protected: config.Protected}
	for _, target := range config.Others {
		if stat, err := fileops.Stat(unix.AT_FDCWD, target); err == nil && fileops.IsMountRoot(&stat) {
			s.mounts[target] = nil
		}
	}
	for n, t := range config.Trees {
		s.mounts[t.Target] = &Tree{Tree: t, Number: n}
	}
	return s
}

// IsMount reports whether name is the target of a tree or of another of the sandbox's mounts.
func (s *Set) IsMount(name string) bool {
	_, isMount := s.mounts[name]
	return isMount
}

// Of returns the tree that a clean, absolute path lies in, or nil.
func (s *Set) Of(name string) *Tree {
	for ; name != ""; name = name[:strings.LastIndexByte(name, '/')] {
		if t, isMount := s.mounts[name]; isMount {
			return t
		}
	}
	return nil
}

// Guarded is like Of, but returns nil for a path that the guard may not write.
func (s *Set) Guarded(name string) *Tree {
	t := s.Of(name)
	if t == nil || !t.Guarded {
		return nil
	}
	for _, protected := range s.protected {
		if fileops.Within(protected, name) {
			return nil
		}
	}
	return t
}

// Relative returns the path of name within the tree.
func (t *Tree) Relative(name string) string { return strings.TrimPrefix(name[len(t.Target):], "/") }

// Descent returns the paths that lead from the tree's top down to name, without the top.
func (t *Tree) Descent(name string) (paths []string) {
	for ; len(name) > len(t.Target); name = fileops.Parent(name) {
		paths = append(paths, name)
	}
	slices.Reverse(paths)
	return paths
}

// Inside returns the sandbox's path for name, a path that the host would follow from dir. It
// returns "" for an absolute path outside the tree.
func (t *Tree) Inside(dir, name string) string {
	switch {
	case !path.IsAbs(name):
		return path.Join(dir, name)
	case fileops.Within(t.Source, path.Clean(name)):
		return path.Join(t.Target, path.Clean(name)[len(t.Source):])
	}
	return ""
}
