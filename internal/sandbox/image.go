package sandbox

import (
	"cmp"
	"context"
	"os"

	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/image"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// PullImage puts an image in its owner's store, unless it is there. A shutdown ends the pull.
func (m *Manager) PullImage(ctx context.Context, owner caller.Identity, r image.Request) (image.Image, error) {
	r.Field = "image"
	if err := cmp.Or(r.Normalize(), plan.CheckUser(owner, nil)); err != nil {
		return image.Image{}, err
	}
	var lease *image.Lease
	if err := m.Work(ctx, func(ctx context.Context) (err error) {
		lease, err = m.Images.Get(ctx, m.Config(), owner, r, m.host.PlaceHelper)
		return err
	}); err != nil {
		return image.Image{}, err
	}
	lease.Release()
	lease.Leases--
	return lease.Image, nil
}

// prepareImage leases the spec's image, and returns its layers. Without an image it returns nil.
func (l *launch) prepareImage(grants plan.Grants) (_ []*os.File, err error) {
	if digest := l.Disk().Digest(); digest != "" {
		if lease := l.manager.Images.Hold(l.owner.UID, digest); lease != nil {
			return l.useImage(lease)
		}
		return nil, errdefs.New(errdefs.ImageUnavailable, "", "the image %s, on which the sandbox's files lie, is missing from the store; pull it again", digest)
	} else if l.spec.Image == nil {
		return nil, nil
	}
	r := image.Request{Image: *l.spec.Image, Field: spec.ImageField}
	for _, g := range grants {
		if g.MayBeWritten() {
			r.Distrusted = append(r.Distrusted, g.Info)
		}
	}
	// A pull has a time limit of its own.
	l.timeout.Stop()
	defer l.timeout.Reset(launchTimeout)
	lease, err := l.manager.Images.Get(l.ctx, l.cfg, l.owner, r, l.manager.host.PlaceHelper)
	if err != nil {
		return nil, err
	}
	return l.useImage(lease)
}

// useImage takes over a lease, records the image's environment and working directory, and returns its layers.
func (l *launch) useImage(lease *image.Lease) ([]*os.File, error) {
	l.image, l.Image, l.ImageEnv, l.ImageDir = lease, lease.Digest, lease.Environment(&l.spec), lease.WorkingDir(&l.spec)
	user, first := l.Account.User(), l.instance.IDBlock()
	l.noticef("%s", lease.NoticeFor(first != 0))
	return lease.Mount(idmap.IDs{UID: user.UID, GID: user.GID}, first)
}
