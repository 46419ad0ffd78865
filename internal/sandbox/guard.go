package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/fanotify"
	"github.com/cordon/cordon/internal/backend/native/nsmount"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/child/cow"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/keeper"
)

// guardEntry is a keptGuard on a sandbox's bucket, with the connection and any fanotify group.
const guardEntry = "guard"

// guardParts are the supervisor's side of a sandbox's guard, which runs in its init.
type guardParts struct {
	keptGuard
	// conn is nil if the sandbox has no guard.
	conn *ipc.Conn
	// opens is the fanotify group. Once its last descriptor closes the kernel allows every
	// open, so this one and the keeper's outlast the workload.
	opens   *os.File
	serving sync.WaitGroup
}

type keptGuard struct {
	Version int           `json:"version"`
	Trees   []guardedTree `json:"trees"`
	// Hold has the operator's and the spec's patterns, and Hidden each name of a hidden file.
	Hold    []string `json:"hold,omitempty"`
	Hidden  []string `json:"hidden,omitempty"`
	Watches bool     `json:"watches,omitempty"`
}

type guardedTree struct {
	guardmsg.Tree
	// Named is the source as the spec has it.
	Named     string
	Directory cow.Directory
}

func guardLimits() ipc.Limits { return ipc.Limits{Bytes: guardmsg.MaxBytes, Files: 3} }

func (g *guardParts) guardsWrites() bool {
	return slices.ContainsFunc(g.Trees, func(t guardedTree) bool { return t.Guarded })
}

func (b *builder) keepGuard() error {
	g := &b.guard
	if g.conn == nil {
		return nil
	}
	files := []*os.File{g.conn.File()}
	if g.Version = guardmsg.Version; g.opens != nil {
		files = append(files, g.opens)
	}
	return b.bucket.Put(guardEntry, g.keptGuard, files...)
}

// reclaimGuard takes over what an earlier supervisor held of the guard.
func (b *builder) reclaimGuard() {
	g := &b.guard
	files, err := b.bucket.Get(guardEntry, &g.keptGuard)
	if err == nil {
		if len(files) > 1 {
			g.opens = files[1]
		}
		g.conn, err = ipc.FromFile(files[0], guardLimits())
	}
	if err != nil && !errors.Is(err, keeper.ErrNotFound) {
		b.manager.log.Error("cannot adopt a sandbox's guard", "sandbox", b.id, "error", err)
	}
	for _, set := range b.manager.changes.heldBy(b.id) {
		set.live.Store(b.Sandbox)
	}
	if err == nil || len(b.manager.changes.heldBy(b.id)) > 0 {
		b.undo.push("settle the held files", b.stopGuard)
	}
}

func (b *builder) adoptGuard() error {
	g := &b.guard
	switch {
	case len(g.Trees)+len(g.Hidden) == 0 || isClosed(b.life.Done()):
		return nil
	case g.conn == nil || g.Version != guardmsg.Version:
		return fmt.Errorf("its guard speaks version %d, or cannot be reached", g.Version)
	}
	g.serving.Go(func() { b.serveGuard(uint64(initmsg.Now())) }) //nolint:gosec // The clock is positive.
	return nil
}

// serveGuard answers the guard until the sandbox ends. A launch has the epoch 0.
func (b *builder) serveGuard(epoch uint64) {
	conn, init := b.guard.conn, b.init
	var err error
	if epoch != 0 {
		err = conn.Send(guardmsg.Reply{Epoch: epoch})
	}
	for err == nil {
		var request guardmsg.Request
		var files []*os.File
		if files, err = conn.Recv(&request); err == nil && request.Epoch == epoch {
			err = b.answerGuard(request, files)
		}
		ipc.CloseAll(files)
	}
	if !errors.Is(err, io.EOF) && !errors.Is(err, os.ErrClosed) {
		init.Kill(fmt.Errorf("its guard cannot be heard: %w", err))
	}
}

// answerGuard fails only if the connection is of no more use.
func (b *builder) answerGuard(r guardmsg.Request, files []*os.File) (err error) {
	counts := map[guardmsg.Op]int{guardmsg.Store: 2, guardmsg.Show: 3, guardmsg.Erase: 2, guardmsg.Unshow: 2, guardmsg.Redact: 1, guardmsg.WatchReads: 2}
	if want, known := counts[r.Op]; !known || len(files) != want || r.Op == guardmsg.Store && (r.Tree < 0 || r.Tree >= len(b.guard.Trees) || !b.guard.Trees[r.Tree].Guarded) {
		return fmt.Errorf("%w: a malformed request", ipc.ErrProtocol)
	}
	reply := guardmsg.Reply{Epoch: r.Epoch}
	switch r.Op {
	case guardmsg.Redact:
		reply.Text, err = b.redact(r.Text)
	case guardmsg.Store:
		err = b.attachHeld(r.Tree, nsmount.Target{Namespace: files[0], File: files[1]})
	case guardmsg.WatchReads:
		var group *os.File
		if group, err = fanotify.WatchReads(files[1]); err == nil {
			defer group.Close()
			return b.guard.conn.Send(reply, group)
		}
	default:
		err = b.changeView(r, files)
	}
	if err != nil {
		b.manager.log.Debug("cannot do what a guard asks", "sandbox", b.id, "op", r.Op, "error", err)
		errno, _ := errors.AsType[unix.Errno](err)
		reply.Errno = cmp.Or(errno, unix.EIO)
	}
	return b.guard.conn.Send(reply)
}

// changeView changes what the workload sees at one name.
func (b *builder) changeView(r guardmsg.Request, files []*os.File) error {
	workload, err := os.Open(b.init.Proc("ns/mnt"))
	if err != nil {
		return err
	}
	defer workload.Close()
	target := nsmount.Target{Namespace: workload, File: files[1], Replace: r.Replace}
	switch r.Op {
	case guardmsg.Show:
		return nsmount.Show(files[0], files[2], target)
	case guardmsg.Erase:
		return b.manager.eraser.Erase(target, r.Directory)
	default:
		return nsmount.Unshow(target)
	}
}

func (b *builder) redact(text []byte) ([]byte, error) {
	routes := make([]route.Route, len(b.spec.Routes))
	for i, asked := range b.spec.Routes {
		if _, err := b.bucket.Sub(routesBucket).Get(asked.Name, &routes[i]); err != nil {
			return nil, err
		}
	}
	redacted := withoutSecrets(string(text), routes)
	if len(redacted) > guardmsg.MaxText {
		return nil, unix.EFBIG
	}
	return []byte(redacted), nil
}

// stopGuard is the guard's undo.
func (b *builder) stopGuard(ctx context.Context) error {
	g := &b.guard
	if err := b.stopProcesses(ctx); err != nil {
		return err
	}
	if g.conn != nil {
		_ = g.conn.Close() // An earlier try may have closed it.
	}
	g.serving.Wait()
	if err := b.settleHeld(ctx); err != nil {
		return err
	}
	// The last to close a group waits some milliseconds, which the keeper does in the background.
	_ = g.opens.Close() // It may be nil.
	b.bucket.Delete(guardEntry)
	return nil
}

// treeAt returns the innermost of the guard's trees that holds a path, if any does.
func (g *guardParts) treeAt(name string) (found guardedTree) {
	for _, t := range g.Trees {
		if spec.Within(t.Target, name) && len(t.Target) > len(found.Target) {
			found = t
		}
	}
	return found
}

// isGuardsMount reports whether the guard may add or lose a mount without harm. Its own
// are read-only, and it covers again what the host has uncovered.
func (s *Sandbox) isGuardsMount(m procfs.Mount, isLost bool) bool {
	g := &s.guard
	isHidden := slices.Contains(g.Hidden, m.Target)
	if isLost {
		isPlanned := slices.ContainsFunc(s.root.Mounts, func(planned rootplan.Mount) bool { return spec.Within(m.Target, planned.Target) })
		t := g.treeAt(m.Target)
		// One that was not planned is the copy of a file without its secrets.
		return g.Watches && (isHidden || t.Workspace && !isPlanned && m.Filesystem == "tmpfs" && !m.Writable) || t.Guarded && slices.Contains(s.spec.Protect, m.Target)
	}
	return !m.Writable && g.conn != nil && (isHidden || g.treeAt(m.Target).Target != "")
}

// asWorkloadHasThem returns mounts with those writable that the guard writes to.
func (s *Sandbox) asWorkloadHasThem(mounts []procfs.Mount) []procfs.Mount {
	mounts = slices.Clone(mounts)
	for i, m := range mounts {
		t := s.guard.treeAt(m.Target)
		isProtected := slices.ContainsFunc(slices.Concat(s.spec.Protect, s.guard.Hidden), func(dir string) bool { return spec.Within(dir, m.Target) })
		mounts[i].Writable = m.Writable || t.Guarded && t.Target == m.Target && !isProtected
	}
	return mounts
}
