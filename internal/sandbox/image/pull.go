package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/seccomp"
)

// The bounds of the helper that unpacks an image.
const (
	helperMemory = 512 << 20
	helperPids   = 64
)

// PlaceHelper makes the cgroups for one of an owner's helpers.
type PlaceHelper func(owner uint32, limits cgroup.Limits) (_ cgroup.Placement, remove func(), _ error)

// pull is one call of Get.
type pull struct {
	Request
	store *Store
	owner uint32
	// quota bounds the bytes of all the owner's images.
	quota uint64
	job   unpackmsg.Job
	name  Name

	// unlock is set once the pull holds the owner's unpacking lock, and stored is what
	// the owner had then.
	unlock func()
	stored usage
	// gaveScratch is set once the helper has a scratch file.
	gaveScratch bool
	// staged is the directory into which the helper unpacks digest, once it has been told to.
	staged, digest string
	// One of lease and summary is set in the end: the image was stored already, or is now in staged.
	lease   *Lease
	summary *unpackmsg.Summary
}

// Get returns a lease on an image, which it unpacks unless the owner has it.
func (s *Store) Get(ctx context.Context, cfg *config.Config, owner caller.Identity, r Request, place PlaceHelper) (_ *Lease, err error) {
	limits := cfg.Images
	ctx, cancel := context.WithTimeoutCause(ctx, limits.PullTimeout, errdefs.New(errdefs.ImageUnavailable, r.Field,
		"the image was not ready within %v, the operator's images.pull_timeout", limits.PullTimeout))
	defer cancel()
	p := &pull{Request: r, store: s, owner: owner.UID, quota: uint64(limits.MaxSizePerCaller)}
	p.job = unpackmsg.Job{User: helperUser(owner), Limits: unpackmsg.Limits{Bytes: uint64(limits.MaxSize), Entries: limits.MaxEntries}}
	var files ipc.Files
	// trustName says that an image which has the name already is the one that is wanted.
	var trustName bool
	if r.Image.Source != "" {
		source, err := openSource(cfg.SharedRoots, owner, r)
		if err != nil {
			return nil, err
		}
		defer source.Close()
		if p.name, err = nameOf(r.Image.Source, source); err != nil {
			return nil, err
		}
		p.job.Source, trustName = files.Add(source), p.name.Stamp != ""
	} else {
		if p.name.Name, err = canonicalReference(r.Image.Reference); err != nil {
			return nil, errdefs.New(errdefs.InvalidArgument, r.Field+".reference", "%q: %w", r.Image.Reference, err)
		}
		trustName, p.job.Registry = !r.Refresh, &unpackmsg.Registry{
			Reference: p.name.Name, Username: r.Username, Password: r.Password,
			Operator: cfg.Network.Operator(owner.UID, owner.GIDs()), StandIns: cfg.Network.StandInRange, Proxy: cfg.Network.Proxy,
		}
	}
	if trustName {
		if lease := s.byName(owner.UID, p.name); lease != nil {
			return lease, nil
		}
	}
	p.report(Progress{Phase: Resolving})
	// A helper is about as heavy as a sandbox, so a caller may have as many.
	release, err := s.helpers.Take(owner.UID, cfg.PerCaller.Sandboxes, "sandboxes")
	if err != nil {
		return nil, err
	}
	defer release()
	return p.run(ctx, files, place)
}

// nameOf names a local source. A directory has no stamp, since only a walk can tell
// whether it has changed.
func nameOf(path string, source *os.File) (Name, error) {
	info, err := source.Stat()
	if err != nil || info.IsDir() {
		return Name{Name: path}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	return Name{Name: path, Stamp: fmt.Sprint(stat.Dev, stat.Ino, stat.Size, stat.Ctim.Nano())}, nil
}

func (p *pull) report(progress Progress) {
	if p.Report != nil {
		p.Report(progress)
	}
}

// run has a helper identify the image, and unpack it if it is not stored.
func (p *pull) run(ctx context.Context, files ipc.Files, place PlaceHelper) (_ *Lease, err error) {
	if p.job.Filter, err = seccomp.Unpacker(p.job.Registry != nil); err != nil {
		return nil, err
	}
	placement, remove, err := place(p.owner, cgroup.Limits{MemoryBytes: helperMemory, Pids: helperPids})
	if err != nil {
		return nil, err
	}
	defer remove()
	helper := reexec.Helper{Role: unpackmsg.Role, Options: reexec.Options{
		Env:        []string{"GOMAXPROCS=2", "GOMEMLIMIT=384MiB", "SSL_CERT_FILE=" + os.Getenv("SSL_CERT_FILE"), "SSL_CERT_DIR=" + os.Getenv("SSL_CERT_DIR")},
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC,
		CgroupDir:  placement.Dir, CgroupTasks: placement.Tasks,
		Limits: ipc.Limits{Bytes: unpackmsg.MaxReplyBytes},
	}}
	defer func() {
		if p.unlock != nil {
			// RemoveAll does nothing for an empty path.
			err = errors.Join(err, os.RemoveAll(p.staged))
			p.unlock()
		}
	}()
	err = reexec.Call(ctx, helper, p.job, files, func(reply *unpackmsg.Reply, send reexec.Send) (bool, error) {
		err := p.handle(ctx, reply, send)
		return p.lease != nil || p.summary != nil, err
	})
	switch {
	case errors.Is(err, reexec.ErrKilled):
		return nil, p.unusable(errdefs.ImageUnavailable, "the helper that was reading it was killed, perhaps for the memory that it took")
	case err != nil || p.lease != nil:
		return p.lease, err
	}
	// The helper has gone, so nothing can write to the files any more.
	record := Record{Digest: p.digest, Created: time.Now(), Bytes: min(p.summary.Bytes, p.room()), Entries: p.summary.Entries}
	if p.summary.Unreadable > 0 {
		record.Notice = fmt.Sprintf("the image lacks %d of its files or directories that you cannot read, such as %.200q", p.summary.Unreadable, p.summary.FirstUnreadable)
	}
	return p.store.commit(p.staged, &Image{Owner: p.owner, Record: record}, p.name)
}

// room returns how many more bytes the owner may store.
func (p *pull) room() uint64 { return p.quota - min(p.stored.bytes, p.quota) }

// handle answers one of the helper's replies, and refuses one that is out of order.
func (p *pull) handle(ctx context.Context, reply *unpackmsg.Reply, send reexec.Send) error {
	switch unpacking := p.staged != ""; {
	case reply.Error != "" && reply.Cause == unpackmsg.Forbidden:
		return p.unusable(errdefs.PolicyConflict, reply.Error)
	case reply.Error != "" && reply.Cause == unpackmsg.NoRoom:
		return errdefs.New(errdefs.QuotaExceeded, p.Field, "cannot use %s: your images would take more than %d bytes; run %w, or ask the operator to raise images.max_size_per_caller",
			p.name.Name, p.quota, advice.Call("PruneImages", ""))
	case reply.Error != "":
		return p.unusable(errdefs.ImageUnavailable, reply.Error)
	case !unpacking && reply.NeedsScratch && !p.gaveScratch:
		return p.giveScratch(ctx, send)
	case !unpacking && digestPattern.MatchString(reply.Digest):
		return p.leaseOrUnpack(ctx, reply.Digest, send)
	case unpacking && reply.Progress != nil:
		p.report(Progress{Unpacking, *reply.Progress})
	case unpacking && reply.Done != nil:
		p.summary = reply.Done
	default:
		return fmt.Errorf("%w: the image helper sent no digest or no summary", ipc.ErrProtocol)
	}
	return nil
}

func (p *pull) unusable(reason errdefs.Reason, why string) error {
	return errdefs.New(reason, p.Field, "cannot use %s: %s", p.name.Name, strings.ToValidUTF8(why, "?"))
}

// lock takes the owner's unpacking lock, unless the pull holds it already.
func (p *pull) lock(ctx context.Context) (err error) {
	if p.unlock == nil {
		p.stored, p.unlock, err = p.store.lockUnpacking(ctx, p.owner, func() { p.report(Progress{Phase: Waiting}) })
	}
	return err
}

// giveScratch hands the helper a file that lasts until the helper closes it.
func (p *pull) giveScratch(ctx context.Context, send reexec.Send) error {
	// The lock keeps an owner to one scratch file at a time.
	if err := p.lock(ctx); err != nil {
		return err
	}
	p.gaveScratch = true
	file, err := os.CreateTemp(p.store.tmp(), "")
	if err != nil {
		return err
	}
	defer file.Close()
	if err := os.Remove(file.Name()); err != nil {
		return err
	}
	var files ipc.Files
	scratch := unpackmsg.Scratch{File: files.Add(file)}
	return send(scratch, files...)
}

// leaseOrUnpack leases the image that has digest, or else tells the helper to unpack it.
func (p *pull) leaseOrUnpack(ctx context.Context, digest string, send reexec.Send) (err error) {
	if p.lease, err = p.store.byDigest(p.owner, digest, p.name); p.lease != nil || err != nil {
		return err
	}
	if err := p.lock(ctx); err != nil {
		return err
	}
	// Whoever held the lock may have unpacked this very image.
	if p.lease, err = p.store.byDigest(p.owner, digest, p.name); p.lease != nil || err != nil {
		return err
	}
	if p.stored.images >= maxImages {
		return errdefs.New(errdefs.QuotaExceeded, p.Field, "you have %d images, and may have no more; run %w", p.stored.images, advice.Call("PruneImages", ""))
	}
	p.digest = digest
	if p.staged, err = os.MkdirTemp(p.store.tmp(), ""); err != nil {
		return err
	}
	dir := filepath.Join(p.staged, filesDir)
	if err := errors.Join(os.Mkdir(dir, 0o755), os.Chown(dir, p.job.User.UID, p.job.User.GID)); err != nil {
		return err
	}
	tree, err := detached.TreeAt(dir, true)
	if err != nil {
		return err
	}
	defer tree.Close()
	p.report(Progress{Phase: Unpacking})
	var files ipc.Files
	order := unpackmsg.Order{Dir: files.Add(tree), Room: p.room()}
	return send(order, files...)
}
