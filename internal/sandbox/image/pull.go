package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/unpack"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// Pull is a request for an image.
type Pull struct {
	Owner uint32
	// Name is a canonical reference, or the path that Source was opened by.
	Name string
	// Field is the part of the request that errors are about.
	Field string
	Job   unpack.Job
	// Source goes with Job, and stays the caller's to close.
	Source *os.File
	// Refresh asks a registry even about a reference that is stored.
	Refresh bool
	// Quota bounds the bytes of all the owner's images.
	Quota uint64
	// Cgroup is called once, if a helper is needed.
	Cgroup func() (cgroup.Placement, error)
	// Report receives the progress. While it blocks, so does the helper.
	Report func(Progress)
}

// Phase is what a pull is doing.
type Phase int

// The phases, numbered as in the API.
const (
	Resolving Phase = iota + 1
	Waiting
	Unpacking
)

// Progress is how far a pull has come.
type Progress struct {
	Phase Phase
	unpack.Progress
}

// Get returns a lease on an image, which it unpacks unless the owner has it.
func (s *Store) Get(ctx context.Context, p Pull) (*Lease, error) {
	name, settled, err := p.name()
	if err != nil {
		return nil, err
	}
	if settled {
		if lease := s.byName(p.Owner, name); lease != nil {
			return lease, nil
		}
	}
	p.Report(Progress{Phase: Resolving})
	h, err := startHelper(ctx, p)
	if err != nil {
		return nil, err
	}
	var stored usage
	var endTurn func()
	takeTurn := sync.OnceValue(func() (err error) {
		stored, endTurn, err = s.takeTurn(ctx, p.Owner, func() { p.Report(Progress{Phase: Waiting}) })
		return err
	})
	defer func() {
		// The helper goes first, and its scratch file with it.
		if h.stop(); endTurn != nil {
			endTurn()
		}
	}()
	reply, err := h.ask(p.Job, p.Source)
	if err == nil && reply.NeedsScratch {
		// The turn keeps an owner to one scratch file at a time.
		if err = takeTurn(); err == nil {
			reply, err = h.giveScratch(s.tmp())
		}
	}
	if err != nil {
		return nil, err
	}
	digest := reply.Digest
	if !digestPattern.MatchString(digest) {
		return nil, fmt.Errorf("%w: the image helper sent no digest", ipc.ErrProtocol)
	}
	if lease, err := s.byDigest(p.Owner, digest, name); lease != nil || err != nil {
		return lease, err
	}
	if err := takeTurn(); err != nil {
		return nil, err
	}
	// Whoever had the turn may have unpacked this very image.
	if lease, err := s.byDigest(p.Owner, digest, name); lease != nil || err != nil {
		return lease, err
	}
	if stored.images >= maxImages {
		return nil, errdefs.New(errdefs.QuotaExceeded, p.Field, "you have %d images, and may have no more; run `supctl images prune`", stored.images)
	}
	return s.add(h, digest, name, p.Quota-min(stored.bytes, p.Quota))
}

// name returns what the image is to be called, and whether an image that has
// that name already is the one that is wanted. Of a directory, only a walk can tell.
func (p Pull) name() (_ Name, settled bool, err error) {
	if p.Source == nil {
		return Name{Name: p.Name}, !p.Refresh, nil
	}
	info, err := p.Source.Stat()
	if err != nil || info.IsDir() {
		return Name{Name: p.Name}, false, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	return Name{Name: p.Name, Stamp: fmt.Sprint(stat.Dev, stat.Ino, stat.Size, stat.Ctim.Nano())}, true, nil
}

func (s *Store) add(h *helper, digest string, name Name, room uint64) (_ *Lease, err error) {
	staged, err := os.MkdirTemp(s.tmp(), "")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(staged)) }()
	summary, err := h.unpackInto(filepath.Join(staged, filesDir), room)
	// From here on nothing can write to the files.
	h.stop()
	if err != nil {
		return nil, err
	}
	image := &Image{Owner: h.Owner, Record: Record{Digest: digest, Created: time.Now(), Bytes: min(summary.Bytes, room), Entries: summary.Entries}}
	if summary.Unreadable > 0 {
		image.Notice = fmt.Sprintf("the image lacks %d of its files or directories that you cannot read, such as %.200q", summary.Unreadable, summary.FirstUnreadable)
	}
	return s.commit(staged, image, name)
}

// helper is the supervisor's side of one run of package unpack.
type helper struct {
	Pull
	ctx     context.Context
	process *reexec.Process
	unwatch func() bool
}

func startHelper(ctx context.Context, p Pull) (*helper, error) {
	placement, err := p.Cgroup()
	if err != nil {
		return nil, err
	}
	defer placement.Close()
	opts := reexec.Options{
		Env:        []string{"GOMAXPROCS=2", "GOMEMLIMIT=384MiB"},
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC,
		CgroupDir:  placement.Dir, CgroupTasks: placement.Tasks,
		Limits: ipc.Limits{Bytes: unpack.MaxReplyBytes},
	}
	for _, variable := range []string{"SSL_CERT_FILE", "SSL_CERT_DIR"} {
		opts.Env = append(opts.Env, variable+"="+os.Getenv(variable))
	}
	process, err := reexec.Start(unpack.Role, opts)
	if err != nil {
		return nil, err
	}
	return &helper{Pull: p, ctx: ctx, process: process, unwatch: context.AfterFunc(ctx, process.Kill)}, nil
}

func (h *helper) stop() {
	h.unwatch()
	// It fails only if the child was reaped elsewhere, and so is gone too.
	_ = h.process.Stop()
}

// giveScratch hands the helper a file in dir that lasts until the helper closes
// it, and returns the next reply.
func (h *helper) giveScratch(dir string) (unpack.Reply, error) {
	file, err := os.CreateTemp(dir, "")
	if err != nil {
		return unpack.Reply{}, err
	}
	defer file.Close()
	if err := os.Remove(file.Name()); err != nil {
		return unpack.Reply{}, err
	}
	return h.ask(struct{}{}, file)
}

func (h *helper) unpackInto(dir string, room uint64) (*unpack.Summary, error) {
	if err := errors.Join(os.Mkdir(dir, 0o755), os.Chown(dir, h.Job.User.UID, h.Job.User.GID)); err != nil {
		return nil, err
	}
	tree, err := rootfs.TreeAt(dir, true)
	if err != nil {
		return nil, err
	}
	defer tree.Close()
	h.Report(Progress{Phase: Unpacking})
	reply, err := h.ask(unpack.Order{Room: room}, tree)
	for ; err == nil && reply.Progress != nil; reply, err = h.receive() {
		h.Report(Progress{Unpacking, *reply.Progress})
	}
	if err == nil && reply.Done == nil {
		err = fmt.Errorf("%w: the image helper sent no summary", ipc.ErrProtocol)
	}
	return reply.Done, err
}

func (h *helper) ask(message any, file *os.File) (unpack.Reply, error) {
	var files []*os.File
	if file != nil {
		files = append(files, file)
	}
	// If the helper has died, the read that follows tells how.
	if err := h.process.Conn.Send(message, files...); err != nil && !errors.Is(err, unix.EPIPE) {
		return unpack.Reply{}, err
	}
	return h.receive()
}

func (h *helper) receive() (reply unpack.Reply, err error) {
	_, err = h.process.Conn.Recv(&reply)
	fail := func(reason errdefs.Reason, why string) (unpack.Reply, error) {
		return reply, errdefs.New(reason, h.Field, "cannot use %s: %s", h.Name, strings.ToValidUTF8(why, "?"))
	}
	switch {
	case h.ctx.Err() != nil:
		return reply, context.Cause(h.ctx)
	case errors.Is(err, io.EOF):
		return fail(errdefs.ImageUnavailable, "the helper that was reading it was killed, perhaps for the memory that it took")
	case err != nil:
		return reply, fmt.Errorf("the image helper: %w", err)
	case reply.Error == "":
		return reply, nil
	case reply.Cause == unpack.Forbidden:
		return fail(errdefs.PolicyConflict, reply.Error)
	case reply.Cause == unpack.NoRoom:
		return fail(errdefs.QuotaExceeded, fmt.Sprintf(
			"your images would take more than %d bytes; run `supctl images prune`, or ask the operator to raise images.max_size_per_caller", h.Quota))
	}
	return fail(errdefs.ImageUnavailable, reply.Error)
}
