package native

import (
	"cmp"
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
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/keeper"
)

// guard is the supervisor's side of an instance's guard, which runs in its init and
// asks root for the mounts that it cannot make.
type guard struct {
	savedGuard
	// conn is nil if the instance has no guard.
	conn *ipc.Conn
	// opens is the fanotify group. Once its last descriptor closes the kernel allows every
	// open, so this one and the keeper's outlast the workload.
	opens   *os.File
	serving sync.WaitGroup
}

// savedGuard is kept with the connection, and then any fanotify group.
type savedGuard struct {
	// Protocol is the guardmsg.Version that the guard speaks.
	Protocol int             `json:"protocol"`
	Trees    []guardmsg.Tree `json:"trees"`
	// Hidden has each name of a hidden file.
	Hidden []string `json:"hidden,omitempty"`
	// Watches says that there is a fanotify group.
	Watches bool `json:"watches,omitempty"`
}

var guardRecord = keeper.Record[savedGuard]{Name: "guard", Version: 1}

func guardLimits() ipc.Limits { return ipc.Limits{Bytes: guardmsg.MaxBytes, Files: 3} }

// startGuard adds the guard to init's set-up, and starts to answer it. The caller
// closes the guard's end of the connection once that has been sent.
func (i *instance) startGuard(config guardmsg.Config, setup *initmsg.Setup, files *ipc.Files) (guardsEnd *os.File, err error) {
	g, filters := &i.guard, &i.backend.filters
	if g.conn, guardsEnd, err = ipc.Pair(guardLimits()); err != nil {
		return nil, err
	}
	if g.opens, err = fanotify.NewGroup(); err != nil {
		i.sandbox.Notice("this host cannot watch which files are opened (%v), so credentials in nested repositories may be readable, "+
			"and so may a hidden file for a moment after the host replaces it", err)
	}
	g.savedGuard = savedGuard{Protocol: guardmsg.Version, Trees: config.Trees, Hidden: config.Hidden, Watches: g.opens != nil}
	config.Supervisor, config.Fanotify, config.Root = files.Add(guardsEnd), files.Add(g.opens), i.FirstID != 0
	for _, m := range i.Root.Mounts {
		if m.Kind != rootplan.Protect && m.Kind != rootplan.Hide && m.Kind != rootplan.Link && m.Kind != rootplan.Private {
			config.Others = append(config.Others, m.Target)
		}
	}
	setup.Guard, setup.Filter, setup.GuardFilter = &config, filters.guardInit, filters.guard
	if config.Root {
		setup.Filter = filters.rootGuardInit
	}
	g.serving.Go(func() { i.serveGuard(0) })
	return guardsEnd, nil
}

func (g *guard) save(bucket *keeper.Bucket) error {
	if g.conn == nil {
		return nil
	}
	files := ipc.Files{g.conn.File()}
	files.Add(g.opens)
	return guardRecord.Save(bucket, g.savedGuard, files...)
}

func (g *guard) load(bucket *keeper.Bucket) error {
	saved, files, err := guardRecord.Load(bucket)
	if errors.Is(err, keeper.ErrNotFound) {
		return nil
	} else if err != nil || len(files) == 0 {
		return errors.Join(errors.New("its guard cannot be reached"), err)
	}
	if g.savedGuard = saved; len(files) > 1 {
		g.opens = files[1]
	}
	g.conn, err = ipc.FromFile(files[0], guardLimits())
	return err
}

// resumeGuard starts to answer a guard that an earlier supervisor started.
func (i *instance) resumeGuard() error {
	g := &i.guard
	if g.conn == nil {
		return nil
	}
	if g.Protocol != guardmsg.Version {
		return fmt.Errorf("its guard speaks version %d", g.Protocol)
	}
	g.serving.Go(func() { i.serveGuard(uint64(initmsg.Now())) }) //nolint:gosec // The clock is positive.
	return nil
}

// stop returns once no request of the guard's is being carried out.
func (g *guard) stop() {
	if g.conn != nil {
		_ = g.conn.Close() // An earlier try may have closed it.
	}
	g.serving.Wait()
}

func (g *guard) release(bucket *keeper.Bucket) {
	// The last to close a group waits some milliseconds, which the keeper does in the background.
	_ = g.opens.Close() // It may be nil.
	guardRecord.Delete(bucket)
}

// serveGuard answers the guard until the sandbox ends. A launch has the epoch 0.
func (i *instance) serveGuard(epoch uint64) {
	conn := i.guard.conn
	var err error
	if epoch != 0 {
		err = conn.Send(guardmsg.Reply{Epoch: epoch})
	}
	for err == nil {
		var request guardmsg.Request
		var files []*os.File
		if files, err = conn.Recv(&request); err == nil && request.Epoch == epoch {
			err = i.answerGuard(request, files)
		}
		ipc.CloseAll(files)
	}
	if !errors.Is(err, io.EOF) && !errors.Is(err, os.ErrClosed) {
		i.init.Kill(fmt.Errorf("its guard cannot be heard: %w", err))
	}
}

// answerGuard carries out one request. It fails only if the connection is of no more use.
func (i *instance) answerGuard(r guardmsg.Request, files []*os.File) (err error) {
	g := &i.guard
	counts := map[guardmsg.Op]int{guardmsg.Store: 2, guardmsg.Show: 3, guardmsg.Erase: 2, guardmsg.Unshow: 2, guardmsg.Redact: 1, guardmsg.WatchReads: 2, guardmsg.OpenEarlier: 1}
	if want, known := counts[r.Op]; !known || len(files) != want || r.Op == guardmsg.Store && (r.Tree < 0 || r.Tree >= len(g.Trees) || !g.Trees[r.Tree].Guarded) {
		return fmt.Errorf("%w: a malformed request", ipc.ErrProtocol)
	}
	reply := guardmsg.Reply{Epoch: r.Epoch}
	switch r.Op {
	case guardmsg.Redact:
		if reply.Text, err = i.sandbox.Redact(r.Text); len(reply.Text) > guardmsg.MaxText {
			reply.Text, err = nil, unix.EFBIG
		}
	case guardmsg.Store:
		var store *os.File
		if store, err = i.sandbox.HeldTree(r.Tree); err == nil {
			defer store.Close()
			err = nsmount.Attach(store, nsmount.Target{Namespace: files[0], File: files[1]})
		}
	case guardmsg.WatchReads:
		var group *os.File
		if group, err = fanotify.WatchReads(files[1]); err == nil {
			defer group.Close()
			return g.conn.Send(reply, group)
		}
	case guardmsg.OpenEarlier:
		var dir *os.File
		if dir, err = i.sandbox.EarlierSet(r.Set); err == nil {
			defer dir.Close()
			return g.conn.Send(reply, dir)
		}
	default:
		err = i.changeView(r, files)
	}
	if err != nil {
		i.sandbox.Log.Debug("cannot do what a guard asks", "op", r.Op, "error", err)
		errno, _ := errors.AsType[unix.Errno](err)
		reply.Errno = cmp.Or(errno, unix.EIO)
	}
	return g.conn.Send(reply)
}

// changeView changes what the workload sees at one name.
func (i *instance) changeView(r guardmsg.Request, files []*os.File) error {
	workload, err := os.Open(i.init.Proc("ns/mnt"))
	if err != nil {
		return err
	}
	defer workload.Close()
	target := nsmount.Target{Namespace: workload, File: files[1], Replace: r.Replace}
	switch r.Op {
	case guardmsg.Show:
		return nsmount.Show(files[0], files[2], target)
	case guardmsg.Erase:
		return i.backend.eraser.Erase(target, r.Directory)
	default:
		return nsmount.Unshow(target)
	}
}

// treeAt returns the innermost of the guard's trees that holds a path, if any does.
func (g *guard) treeAt(name string) (found guardmsg.Tree) {
	for _, t := range g.Trees {
		if spec.Within(t.Target, name) && len(t.Target) > len(found.Target) {
			found = t
		}
	}
	return found
}

// guardMayAdd reports whether a mount is of the kind that the guard makes: read-only,
// and in one of its trees or on a hidden file.
func (i *instance) guardMayAdd(m procfs.Mount) bool {
	g := &i.guard
	return !m.Writable && g.conn != nil && (slices.Contains(g.Hidden, m.Target) || g.treeAt(m.Target).Target != "")
}

// guardReplaces reports whether the guard does the job of a mount that has been lost.
func (i *instance) guardReplaces(m procfs.Mount) bool {
	g := &i.guard
	t := g.treeAt(m.Target)
	isPlanned := slices.ContainsFunc(i.Root.Mounts, func(planned rootplan.Mount) bool { return spec.Within(m.Target, planned.Target) })
	isRedactedCopy := t.Workspace && !isPlanned && m.Filesystem == "tmpfs" && !m.Writable
	return g.Watches && (slices.Contains(g.Hidden, m.Target) || isRedactedCopy) || t.Guarded && slices.Contains(i.sandbox.Spec.Protect, m.Target)
}

// guardWritesTo reports whether the workload can write to a read-only mount through the guard.
func (i *instance) guardWritesTo(m procfs.Mount) bool {
	t := i.guard.treeAt(m.Target)
	covers := func(dir string) bool { return spec.Within(dir, m.Target) }
	return t.Guarded && t.Target == m.Target && !slices.ContainsFunc(i.sandbox.Spec.Protect, covers) && !slices.ContainsFunc(i.guard.Hidden, covers)
}
