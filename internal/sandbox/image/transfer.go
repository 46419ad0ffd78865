package image

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/seccomp"
)

// The bounds of one transfer's helpers together.
const (
	helperMemory = 768 << 20
	helperPids   = 128
)

// What the helpers may do in their user namespaces.
const (
	readerCapabilities = 1 << unix.CAP_DAC_READ_SEARCH
	writerCapabilities = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID | 1<<unix.CAP_SETFCAP
)

// PlaceHelper makes the cgroups for one of an owner's helpers.
type PlaceHelper func(owner uint32, limits cgroup.Limits) (_ cgroup.Placement, remove func(), _ error)

// transfer is what a pull and a push share: one run of the helper that reads an image or a tree.
type transfer struct {
	store *Store
	cfg   *config.Config
	owner uint32
	job   unpackmsg.Job
	files ipc.Files
	// Errors are about the request's field, and say that the supervisor "cannot" do action.
	field, action string
	onProgress    func(Progress)

	// These are set during call. Other helpers run in placement too, and are counted in others. fail ends them all.
	placement cgroup.Placement
	others    sync.WaitGroup
	fail      context.CancelCauseFunc
}

func (s *Store) newTransfer(cfg *config.Config, owner caller.Identity, field string, report func(Progress)) transfer {
	return transfer{store: s, cfg: cfg, owner: owner.UID, field: field, onProgress: report, job: unpackmsg.Job{
		Confinement: unpackmsg.Confinement{User: helperUser(owner)},
		Limits:      unpackmsg.Limits{Bytes: uint64(cfg.Images.MaxSize), Entries: cfg.Images.MaxEntries},
	}}
}

// useRegistry lets the helper reach the registry of a reference, on the operator's terms.
func (t *transfer) useRegistry(owner caller.Identity, reference, username, password string) error {
	canonical, err := canonicalReference(reference)
	if err != nil {
		return errdefs.New(errdefs.InvalidArgument, t.field+".reference", "%q: %w", reference, err)
	}
	network := t.cfg.Network
	t.job.Registry = &unpackmsg.Registry{
		Reference: canonical, Username: username, Password: password,
		Operator: network.Operator(owner.UID, owner.GIDs()), StandIns: network.StandInRange, Proxy: network.Proxy,
	}
	return nil
}

// useTree has the helper read all of a tree.
func (t *transfer) useTree(tree Tree) error {
	if err := tree.Config.Check(); err != nil {
		return t.refuse(errdefs.InvalidArgument, err.Error())
	}
	t.job.Source, t.job.Stored, t.job.Capabilities = t.files.Add(tree.Dir), true, readerCapabilities
	return nil
}

func (t *transfer) report(progress Progress) {
	if t.onProgress != nil {
		t.onProgress(progress)
	}
}

// call runs the helper, and passes handle each reply that is neither an error nor progress.
func (t *transfer) call(ctx context.Context, place PlaceHelper, handle func(context.Context, *unpackmsg.Reply, reexec.Send) (done bool, err error)) (err error) {
	limit := t.cfg.Images.PullTimeout
	ctx, cancel := context.WithTimeoutCause(ctx, limit, errdefs.New(errdefs.ImageUnavailable, t.field,
		"the image was not ready within %v, the operator's images.pull_timeout", limit))
	defer cancel()
	t.report(Progress{Phase: Resolving})
	// A helper is about as heavy as a sandbox, so a caller may have as many.
	release, err := t.store.helpers.Take(t.owner, t.cfg.PerCaller.Sandboxes, "sandboxes")
	if err != nil {
		return err
	}
	defer release()
	if t.job.Filter, err = seccomp.Unpacker(t.job.Registry != nil); err != nil {
		return err
	}
	var remove func()
	if t.placement, remove, err = place(t.owner, cgroup.Limits{MemoryBytes: helperMemory, Pids: helperPids}); err != nil {
		return err
	}
	defer remove()
	defer t.others.Wait()
	ctx, t.fail = context.WithCancelCause(ctx)
	defer t.fail(nil)
	helper := t.helper(unpackmsg.Role, t.job.Capabilities, idmap.StoredFirst())
	helper.Options.Env = append(helper.Options.Env, "SSL_CERT_FILE="+os.Getenv("SSL_CERT_FILE"), "SSL_CERT_DIR="+os.Getenv("SSL_CERT_DIR"))
	return t.explain(reexec.Call(ctx, helper, t.job, t.files, func(reply *unpackmsg.Reply, send reexec.Send) (bool, error) {
		switch {
		case reply.Error != "":
			return true, t.failure(reply)
		case reply.Progress != nil:
			t.report(Progress{Unpacking, *reply.Progress})
			return false, nil
		}
		return handle(ctx, reply, send)
	}))
}

// helper describes one of the transfer's helpers. With capabilities, it has a user namespace that maps ids.
func (t *transfer) helper(role string, capabilities uint64, ids []syscall.SysProcIDMap) reexec.Helper {
	options := reexec.Options{
		Env:        []string{"GOMAXPROCS=2", "GOMEMLIMIT=320MiB"},
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC,
		CgroupDir:  t.placement.Dir, CgroupTasks: t.placement.Tasks,
		Limits: ipc.Limits{Bytes: unpackmsg.MaxReplyBytes},
	}
	if capabilities != 0 {
		options.Cloneflags |= unix.CLONE_NEWUSER
		options.UIDMappings, options.GIDMappings, options.Capabilities = ids, ids, capabilities|harden.SetupCapabilities
	}
	return reexec.Helper{Role: role, Options: options}
}

// explain words the death of a helper.
func (t *transfer) explain(err error) error {
	if errors.Is(err, reexec.ErrKilled) {
		return t.refuse(errdefs.ImageUnavailable, "the helper that was reading it was killed, perhaps for the memory that it took")
	}
	return err
}

// failure returns the error that a helper has reported.
func (t *transfer) failure(reply *unpackmsg.Reply) error {
	switch reply.Cause {
	case unpackmsg.Forbidden:
		return t.refuse(errdefs.PolicyConflict, reply.Error)
	case unpackmsg.NoRoom:
		return errdefs.New(errdefs.QuotaExceeded, t.field, "cannot %s: your images would take more than %d bytes; run %w, or ask the operator to raise images.max_size_per_caller",
			t.action, t.cfg.Images.MaxSizePerCaller, advice.Call("PruneImages", ""))
	}
	return t.refuse(errdefs.ImageUnavailable, reply.Error)
}

func (t *transfer) refuse(reason errdefs.Reason, why string) error {
	return errdefs.New(reason, t.field, "cannot %s: %s", t.action, strings.ToValidUTF8(unpackmsg.Clip(why), "?"))
}
