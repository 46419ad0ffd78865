package image

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// pull is one call of Get or Import.
type pull struct {
	transfer
	name Name
	// quota bounds the bytes of all the owner's images.
	quota uint64
	// imported, unless nil, is the config of an image that Import makes.
	imported *Config
	// verify is as in Request. unverified counts the lowest layers, which are stored, and yet to be checked.
	verify     bool
	unverified int

	// unlock is set once the pull holds the owner's unpacking lock, and stored is what
	// the owner had then.
	unlock func()
	stored usage
	// gaveScratch is set once the helper has a scratch file.
	gaveScratch bool
	// One of lease and unpacking is set in the end: the image was stored already, or it was not.
	lease     *Lease
	unpacking *unpacking
}

func (s *Store) newPull(cfg *config.Config, owner caller.Identity, r Request) *pull {
	return &pull{transfer: s.newTransfer(cfg, owner, r.Field, r.Report), quota: uint64(cfg.Images.MaxSizePerCaller)}
}

// Get returns a lease on an image, which it unpacks unless the owner has it.
func (s *Store) Get(ctx context.Context, cfg *config.Config, owner caller.Identity, r Request, place PlaceHelper) (_ *Lease, err error) {
	if digestPattern.MatchString(r.Image.Reference) {
		if lease := s.Hold(owner.UID, r.Image.Reference); lease != nil {
			return lease, nil
		}
		return nil, errdefs.New(errdefs.ImageUnavailable, r.Field+".reference", "you have no image with the digest %s", r.Image.Reference)
	}
	p := s.newPull(cfg, owner, r)
	// trustName says that an image which has the name already is the one that is wanted.
	var trustName bool
	if r.Image.Source != "" {
		source, isDir, err := openSource(cfg.SharedRoots, owner, r)
		if err != nil {
			return nil, err
		}
		defer source.Close()
		if p.name, err = nameOf(r.Image.Source, source); err == nil && isDir && owner.UID == 0 {
			err = p.letRootRead(owner, source)
		}
		if err != nil {
			return nil, err
		}
		p.job.Source, trustName = p.files.Add(source), p.name.Stamp != ""
	} else {
		if err := p.useRegistry(owner, r.Image.Reference, r.Username, r.Password); err != nil {
			return nil, err
		}
		p.name.Name, trustName = p.job.Registry.Reference, !r.Refresh && !r.Verify
		p.job.Registry.PublicOnly = r.PublicOnly
	}
	if trustName {
		if lease := s.byName(owner.UID, p.name); lease != nil {
			return lease, nil
		}
	}
	p.action = "use " + p.name.Name
	if p.verify = r.Verify; p.verify {
		p.name = Name{}
	}
	return p.run(ctx, place)
}

// Import stores a tree as a new image of one layer, which has no name. The tree's files have the stored ids.
func (s *Store) Import(ctx context.Context, cfg *config.Config, owner caller.Identity, t Tree, place PlaceHelper) (*Lease, error) {
	p := s.newPull(cfg, owner, Request{Field: t.Field, Report: t.Report})
	p.action, p.imported = "store the files as an image", &t.Config
	if err := p.useTree(t); err != nil {
		return nil, err
	}
	return p.run(ctx, place)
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

// run has a helper identify the image, and unpacks it if it is not stored.
func (p *pull) run(ctx context.Context, place PlaceHelper) (lease *Lease, err error) {
	defer func() {
		if p.unpacking != nil {
			err = errors.Join(err, p.unpacking.cleanUp())
		}
		if p.unlock != nil {
			p.unlock()
		}
		if err != nil && lease != nil {
			lease.Release()
			lease = nil
		}
	}()
	if err := p.call(ctx, place, p.handle); err != nil || p.lease != nil {
		return p.lease, err
	}
	// The helpers have gone, so nothing can write to the files any more.
	return p.unpacking.commit()
}

// handle answers one of the reader's replies, and refuses one that is out of order.
func (p *pull) handle(ctx context.Context, reply *unpackmsg.Reply, send reexec.Send) (done bool, err error) {
	switch u := p.unpacking; {
	case p.unverified > 0 && reply.Read != nil:
		p.unverified--
	case p.unverified > 0:
		return true, fmt.Errorf("%w: the image helper did not check a layer", ipc.ErrProtocol)
	case u == nil && reply.NeedsScratch && !p.gaveScratch:
		return false, p.giveScratch(ctx, send)
	case u == nil && isValid(reply.Found):
		if err := p.leaseOrUnpack(ctx, *reply.Found); err != nil {
			return true, err
		}
		if p.verify && p.lease != nil {
			p.unverified = len(reply.Found.Layers)
		} else if p.verify {
			p.unverified = p.unpacking.stream
		}
	case u != nil && reply.Read != nil:
		if err := u.endStream(*reply.Read); err != nil {
			return true, err
		}
	default:
		return true, fmt.Errorf("%w: the image helper sent no manifest, or a reply out of order", ipc.ErrProtocol)
	}
	if p.unverified > 0 {
		return false, send(unpackmsg.Order{Layer: p.unverified - 1, CheckOnly: true})
	}
	if p.lease != nil {
		return true, nil
	}
	return p.unpacking.next(ctx, send)
}

func isValid(m *unpackmsg.Manifest) bool {
	return m != nil && digestPattern.MatchString(m.Digest) && m.Config.Check() == nil && len(m.Layers) > 0 && len(m.Layers) <= unpackmsg.MaxLayers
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

// leaseOrUnpack leases the image, or else prepares to unpack it.
func (p *pull) leaseOrUnpack(ctx context.Context, m unpackmsg.Manifest) (err error) {
	if p.imported != nil {
		// The reader's digest stands for inode numbers, which mean nothing in an overlay that has gone.
		m.Digest = fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(rand.Text())))
		m.Layers, m.Config = []string{m.Digest}, *p.imported
	}
	if p.lease, err = p.store.byDigest(p.owner, m.Digest, p.name); p.lease != nil || err != nil {
		return err
	}
	if err := p.lock(ctx); err != nil {
		return err
	}
	// Whoever held the lock may have unpacked this very image.
	if p.lease, err = p.store.byDigest(p.owner, m.Digest, p.name); p.lease != nil || err != nil {
		return err
	}
	if p.stored.images >= maxImages {
		return errdefs.New(errdefs.QuotaExceeded, p.field, "you have %d images, and may have no more; run %w", p.stored.images, advice.Call("PruneImages", ""))
	}
	p.report(Progress{Phase: Unpacking})
	p.unpacking = &unpacking{pull: p, manifest: m}
	return p.unpacking.prepare()
}
