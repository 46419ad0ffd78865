// Package changes is the helper that compares a sandbox's changes with the host's
// files and applies them, and the helper that deletes what a sandbox wrote. Each
// gives up root before it looks inside a layer or a workspace.
package changes

import (
	"errors"
	"os"
	"path"
	"slices"

	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() {
	reexec.Main(changesmsg.Role, serve)
	reexec.Main(changesmsg.RemoverRole, serveRemoval)
}

// helper is one request being carried out, as the workload's user.
type helper struct {
	upper, host tree
	// origins is used only for a set of held files.
	origins tree
	shown   *os.File
	obeyed  *obeyed.List
	base    *base
	// masked has the paths in Request.Masked.
	masked map[string]bool
	// tempName is the name under which a file is written before it is renamed into place. It is
	// the same each time, so the next apply removes what a killed one left.
	tempName string
	emit     func(changesmsg.Change) error
	// written are the lines to add to the base once the host's files have been synced.
	written []baseLine
	// unapplied is as in Summary.
	unapplied bool
}

func serve(supervisor *ipc.Conn) error {
	var req changesmsg.Request
	files, err := supervisor.Recv(&req)
	if err != nil {
		return err
	}
	// Keep the descriptors open until the end: closing the workspace's would unmount its submounts.
	defer ipc.CloseAll(files)
	if err := harden.Confine(harden.Confinement{User: req.User, Filter: req.Filter}); err != nil {
		return err
	}
	go exitWith(supervisor)

	h := &helper{
		upper:    tree{top: files.Get(req.Upper), extraPerm: mayRead},
		host:     tree{top: files.Get(req.Target)},
		tempName: ".cordon-" + req.ID + ".tmp",
		emit:     func(c changesmsg.Change) error { return supervisor.Send(changesmsg.Reply{Change: &c}) },
		masked:   map[string]bool{},
		shown:    files.Get(req.Shown),
		obeyed:   obeyed.New(slices.DeleteFunc(req.Hold, path.IsAbs)...),
	}
	for _, name := range req.Masked {
		h.masked[string(name)] = true
	}
	if req.Held {
		if err := h.openHeld(files.Get(req.Upper)); err != nil {
			return err
		}
	}
	var summary changesmsg.Summary
	if h.base, err = loadBase(files.Get(req.Base), req.Since, req.Other); err == nil {
		h.base.precise, h.base.ended = req.Precise, req.Ended
		if req.Held && req.Ended && req.Other == nil {
			err = h.removeStubs()
		}
	}
	if err == nil {
		summary, err = h.run(req.Op, req.Query)
	}
	return answer(supervisor, summary, err)
}

// run cleans up after any earlier helper that was killed, and then carries out op.
func (h *helper) run(op changesmsg.Op, query changesmsg.Query) (changesmsg.Summary, error) {
	h.host.beforeChmod = h.base.noteTempMode
	h.upper.beforeChmod = func(path string, l tempMode) {
		l.Upper = true
		h.base.noteTempMode(path, l)
	}
	if err := h.resume(); err != nil {
		return changesmsg.Summary{}, err
	}
	summary, err := h.do(op, query)
	return summary, errors.Join(err, h.finish())
}

// exitWith ends the helper when the supervisor hangs up, so that it never works
// alongside the next supervisor's helpers.
func exitWith(supervisor *ipc.Conn) {
	_, _ = supervisor.Recv(&struct{}{})
	os.Exit(1)
}

func answer(supervisor *ipc.Conn, summary changesmsg.Summary, err error) error {
	if err != nil {
		return supervisor.Send(changesmsg.Reply{Failure: &changesmsg.Failure{Reason: errdefs.ReasonOf(err), Message: err.Error()}})
	}
	return supervisor.Send(changesmsg.Reply{Done: &summary})
}

func (h *helper) do(op changesmsg.Op, query changesmsg.Query) (changesmsg.Summary, error) {
	if op == changesmsg.Survey {
		return changesmsg.Summary{}, h.survey()
	}
	all, err := h.scan(query.Paths)
	if err != nil {
		return changesmsg.Summary{}, err
	}
	if !h.isHeld() {
		h.noteOriginals(all)
	}
	if op == changesmsg.Diff {
		return h.diff(all, query)
	}
	if op == changesmsg.Apply {
		return h.apply(all, query)
	}
	return changesmsg.Summary{Remaining: len(all)}, nil
}
