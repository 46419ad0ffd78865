// Package guard keeps a workload from writing the files that the host obeys, and
// from reading the secrets that lie among the host's files. It runs in a sandbox's
// init, as the workload's user.
//
// The workload has the host's directories read-only. A seccomp filter sends the guard
// each call that could change a file, and the guard makes that call itself, in a second
// mount namespace where they are writable. It reads each path once, so nothing can
// change between its check and its act; and a call that it passes on can only fail.
//
// A write to an obeyed file goes to a change set instead, and the supervisor mounts
// that copy over the name, in the workload's namespace alone.
//
// Reads are not trapped. Fanotify asks the guard about the first file that is opened
// in each directory, and about all in a directory that holds a secret.
package guard

import (
	"os"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
)

// Guard serves one sandbox.
type Guard struct {
	// Forbids says which of the trapped calls are to fail with EPERM. It must be set before Start.
	Forbids func(tid, number int, args [6]uint64) bool

	config guardmsg.Config
	// mounts has each mount's tree by its target, or nil for one that is no tree.
	mounts   map[string]*tree
	started  time.Time
	uid, gid uint32
	// proc is the sandbox's /proc, and view the root as the workload sees it.
	proc, view int
	// mountTable polls as ready when the workload's mounts have changed.
	mountTable int
	// opens is the fanotify group, or nil.
	opens *os.File
	// listener is the seccomp filter's, and calls the socket for file helpers.
	listener int
	calls    *os.File
	// dropped is closed once init has given up root, and tracers counts the threads that have yet to follow.
	dropped chan struct{}
	tracers sync.WaitGroup
	// isBusy says, without mu, that there are entries or hidden paths to look after.
	isBusy atomic.Bool

	// mu makes the guard do one thing at a time, and guards the rest.
	mu         sync.Mutex
	supervisor link
	rules      rules
	entries    map[string]*entry
	listings   listings
	// ownLinks has the number of names of each file whose links the workload has made.
	ownLinks map[guardmsg.FileID]uint32
	// secretFiles have been at a hidden path. plainFiles are known to hold no secret of the host's.
	secretFiles map[guardmsg.FileID]bool
	plainFiles  map[held.Origin]bool
	// ownDrafts are the workload's files that are named like drafts of hidden ones.
	ownDrafts  map[guardmsg.FileID]bool
	isLinked   bool
	isWatching bool
	umask      int
	copies     int
	statuses   map[int]int
}

// tree is a directory of the host's.
type tree struct {
	guardmsg.Tree
	number int
	// store is where its change set is attached, once it has one.
	store      string
	isSurveyed bool
}

// treeOf returns the tree that a clean, absolute path lies in, or nil.
func (g *Guard) treeOf(name string) *tree {
	for ; name != ""; name = name[:strings.LastIndexByte(name, '/')] {
		if t, isMount := g.mounts[name]; isMount {
			return t
		}
	}
	return nil
}

// guardedTree is treeOf for the paths that the guard may write.
func (g *Guard) guardedTree(name string) *tree {
	t := g.treeOf(name)
	if t == nil || !t.Guarded {
		return nil
	}
	for _, protected := range g.config.Protected {
		if within(protected, name) {
			return nil
		}
	}
	return t
}

// relative returns the path of name within the tree.
func (t *tree) relative(name string) string { return strings.TrimPrefix(name[len(t.Target):], "/") }

// inside translates a path that the host would follow from dir.
func (t *tree) inside(dir, name string) string {
	switch {
	case !path.IsAbs(name):
		return path.Join(dir, name)
	case within(t.Source, path.Clean(name)):
		return path.Join(t.Target, path.Clean(name)[len(t.Source):])
	}
	return ""
}

func within(dir, name string) bool {
	return strings.HasPrefix(name, dir) && (len(name) == len(dir) || name[len(dir)] == '/')
}

// split is path.Split for a clean, absolute path.
func split(name string) (dir, base string) {
	i := strings.LastIndexByte(name, '/')
	return name[:max(i, 1)], name[i+1:]
}

func parent(name string) string {
	dir, _ := split(name)
	return dir
}
