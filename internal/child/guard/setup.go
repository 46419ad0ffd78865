package guard

import (
	"fmt"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/changeset"
	"github.com/cordon/cordon/internal/child/guard/fanevents"
	"github.com/cordon/cordon/internal/child/guard/hidden"
	"github.com/cordon/cordon/internal/child/guard/listing"
	"github.com/cordon/cordon/internal/child/guard/recorder"
	"github.com/cordon/cordon/internal/child/guard/rules"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/child/guard/view"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/process/ipc"
)

// Prepare gives the calling thread a mount namespace of its own, in which the guarded
// trees are read-only. That thread is to start the commands. Call Prepare as root, after
// building the root filesystem, and call Start after switching to user.
func Prepare(config guardmsg.Config, user account.User, files ipc.Files) (*Guard, error) {
	// The runtime clones no thread from a locked one, so no other thread inherits the workload's namespace.
	runtime.LockOSThread()
	g := newGuard(config, user)
	supervisor, err := g.takeFiles(files)
	if err != nil {
		return nil, err
	}
	namespace, err := g.prepareOwnNamespace()
	if err == nil {
		g.journal, err = recorder.Start(&g.config, files, &g.mu)
	}
	if err != nil {
		return nil, fmt.Errorf("prepare the guard's files: %w", err)
	}
	root, err := view.Enter()
	if err == nil {
		g.view = view.New(root, supervisor, namespace)
		err = g.prepareMounts()
	}
	if err != nil {
		return nil, fmt.Errorf("prepare the workload's mounts: %w", err)
	}
	if !g.guardsWrites() {
		return g, nil
	}
	g.trapCall = g.newCall()
	if g.opens != nil {
		g.listings = listing.New(&g.mu, g.proc, g.view, g.seenType)
		g.listings.TID, err = g.tracers.Go(g.listings.Serve)
	}
	return g, err
}

func newGuard(config guardmsg.Config, user account.User) *Guard {
	g := &Guard{
		config: config, trees: trees.New(&config), started: time.Now(), user: user, uid: uint32(user.UID), gid: uint32(user.GID), //nolint:gosec // They are ids.
		overrides: map[string]*override{}, ownLinks: map[guardmsg.FileID]uint32{},
		secretFiles: map[guardmsg.FileID]bool{}, plainFiles: map[held.Origin]bool{}, secretsHaveLinks: config.Linked, umask: -1,
	}
	g.rules, g.hidden = rules.New(&g.config, g.trees), hidden.New(&g.config, g.started)
	for n := range config.Trees {
		g.changeSets = append(g.changeSets, changeset.Set{Tree: n})
	}
	for _, id := range config.HiddenFiles {
		g.secretFiles[id] = true
	}
	return g
}

// takeFiles copies the descriptors that the config names, and returns the connection to the supervisor.
func (g *Guard) takeFiles(files ipc.Files) (*ipc.Conn, error) {
	fd, err := unix.FcntlInt(files.Get(g.config.Supervisor).Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil && g.config.Fanotify != 0 {
		g.opens, err = fanevents.TakeGroup(files.Get(g.config.Fanotify))
	}
	if err != nil {
		return nil, err
	}
	return ipc.FromFD(fd, ipc.Limits{Bytes: guardmsg.MaxBytes, Files: 1})
}

func (g *Guard) guardsWrites() bool {
	return slices.ContainsFunc(g.config.Trees, func(t guardmsg.Tree) bool { return t.Guarded })
}

// Start returns once the known secrets are covered, and the files that earlier sandboxes have left are held.
func (g *Guard) Start() error {
	if g.guardsWrites() {
		if err := g.tracers.Release(); err != nil {
			return err
		}
		go g.serveHelpers()
	}
	if g.opens != nil {
		go fanevents.Serve(g.opens, func(e fanevents.Event) { e.Answer(g.mayOpen(e.FD)) })
	}
	if len(g.config.Hidden)+len(g.config.GitDirs)+len(g.config.Earlier) == 0 && !g.config.HasSecrets {
		return nil
	}
	return g.inOwnNamespace(func() error {
		defer g.takeOver()
		return g.coverKnownSecrets()
	})
}

// inOwnNamespace runs fn under mu, on a thread that is in the guard's mount namespace. A new
// goroutine is enough, since only the locked thread that called Prepare has left that namespace.
func (g *Guard) inOwnNamespace(fn func() error) error {
	done := make(chan error)
	go func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		done <- fn()
	}()
	return <-done
}
