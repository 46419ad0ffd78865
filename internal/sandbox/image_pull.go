package sandbox

import (
	"cmp"
	"context"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/image"
)

// Images returns the store of images.
func (m *Manager) Images() *image.Store { return m.images.Store }

// PullImage puts an image in its owner's store, unless it is there. A shutdown ends the pull.
func (m *Manager) PullImage(ctx context.Context, owner caller.Identity, r image.Request) (image.Image, error) {
	r.Field = "image"
	if err := cmp.Or(r.Normalize(), checkUser(owner, nil)); err != nil {
		return image.Image{}, err
	}
	m.images.mu.Lock()
	err := context.Cause(m.images.closing)
	if err == nil {
		m.lives.Add(1)
		defer m.lives.Done()
	}
	m.images.mu.Unlock()
	if err != nil {
		return image.Image{}, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(m.images.closing, func() { cancel(context.Cause(m.images.closing)) })()
	lease, err := m.images.Get(ctx, m.Config(), owner, r, m.placeHelper)
	if err != nil {
		return image.Image{}, err
	}
	lease.Release()
	lease.Leases--
	return lease.Image, nil
}

// Pull asks for the image of a launch.
type Pull struct {
	Image spec.Image
	field string
	// beside are the grants of the same launch.
	beside []openGrant
}

func (m *Manager) leaseImage(ctx context.Context, cfg *config.Config, owner caller.Identity, p Pull) (*image.Lease, error) {
	r := image.Request{Image: p.Image, Field: p.field}
	for _, g := range p.beside {
		if g.Writable || g.Field == spec.WorkspaceField {
			r.Distrusted = append(r.Distrusted, g.info)
		}
	}
	return m.images.Get(ctx, cfg, owner, r, m.placeHelper)
}
