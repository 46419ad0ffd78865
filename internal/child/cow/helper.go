package cow

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

const (
	helperRole  = "cordon-changes"
	removerRole = "cordon-discard"
)

func init() {
	reexec.Main(helperRole, serve)
	reexec.Main(removerRole, serveRemoval)
}

// helper is one request being carried out, as the workload's user.
type helper struct {
	upper, host tree
	// origins has no top unless the set is of held files.
	origins tree
	shown   *os.File
	obeyed  *obeyed.List
	base    *base
	// tempName is where a file is written before it takes its place. Being the
	// same each time, what a killed apply left is cleared by the next.
	tempName string
	emit     func(Change) error
	// written are the agreements that hold once the host's files are on its disk.
	written []baseLine
	// unapplied is as in Summary.
	unapplied bool
}

func serve(supervisor *ipc.Conn) error {
	var req request
	files, err := supervisor.Recv(&req)
	if err != nil {
		return err
	}
	// Closing the workspace's descriptor would take its tree apart.
	defer ipc.CloseAll(files)
	if len(files) != 3 && len(files) != 4 {
		return fmt.Errorf("%d descriptors came with the request", len(files))
	}
	if err := harden.Confine(harden.Confinement{User: req.User, Filter: req.Filter}); err != nil {
		return err
	}
	go exitWith(supervisor)

	h := &helper{
		upper:    tree{top: files[0], lend: mayRead},
		tempName: ".cordon-" + req.ID + ".tmp",
		emit:     func(c Change) error { return supervisor.Send(reply{Change: &c}) },
		shown:    files[2],
		obeyed:   obeyed.New(slices.DeleteFunc(req.Hold, path.IsAbs)...),
	}
	if len(files) == 4 {
		h.host.top = files[3]
	}
	if req.Held {
		if err := h.openHeld(files[0]); err != nil {
			return err
		}
	}
	var summary Summary
	if h.base, err = loadBase(files[1], req.Since, req.Other); err == nil {
		h.base.precise, h.base.final = req.Precise, req.Final
		if req.Held && req.Final && req.Other == nil {
			err = h.removeStubs()
		}
	}
	if err == nil {
		summary, err = h.run(req.Op, req.Query)
	}
	return answer(supervisor, summary, err)
}

// run carries out op, after whatever an earlier helper left half done.
func (h *helper) run(op operation, query Query) (Summary, error) {
	h.host.lending = h.base.noteLoan
	h.upper.lending = func(path string, l loan) {
		l.Upper = true
		h.base.noteLoan(path, l)
	}
	if err := h.resume(); err != nil {
		return Summary{}, err
	}
	summary, err := h.do(op, query)
	return summary, errors.Join(err, h.finish())
}

// exitWith keeps a helper from working alongside those of the next supervisor.
func exitWith(supervisor *ipc.Conn) {
	_, _ = supervisor.Recv(&struct{}{})
	os.Exit(1)
}

func answer(supervisor *ipc.Conn, summary Summary, err error) error {
	if err != nil {
		return supervisor.Send(reply{Failure: &failure{Reason: errdefs.ReasonOf(err), Message: err.Error()}})
	}
	return supervisor.Send(reply{Done: &summary})
}

func (h *helper) do(op operation, query Query) (Summary, error) {
	if op == opSurvey {
		return Summary{}, h.survey()
	}
	all, err := h.scan(query.Paths)
	if err != nil {
		return Summary{}, err
	}
	if !h.isHeld() {
		h.noteOriginals(all)
	}
	if op == opDiff {
		return h.diff(all, query)
	}
	if op == opApply {
		return h.apply(all, query)
	}
	return Summary{Remaining: len(all)}, nil
}
