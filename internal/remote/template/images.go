package template

import (
	"context"
	"net/http"

	"github.com/dustin/go-humanize"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

// CheckImages fails if the images that a key's builds have pulled take more than its quota. Its
// snapshots and sandboxes name those by their digests, and the operator's in other ways.
func (c *Catalog) CheckImages(ctx context.Context, key *keys.Key) error {
	labels, needed := map[string]string{node.OwnerLabel: key.ID}, map[string]bool{}
	snapshots, err := c.Node.Client.Snapshots(ctx, &cordonv1.ListSnapshotsRequest{Labels: labels})
	if err != nil {
		return err
	}
	for _, snapshot := range snapshots {
		needed[snapshot.GetImage()] = true
	}
	sandboxes, err := c.Node.Client.List(ctx, &cordonv1.ListRequest{Labels: labels})
	if err != nil {
		return err
	}
	for _, sandbox := range sandboxes {
		needed[sandbox.GetSpec().GetImage().GetReference()] = true
	}
	images, err := c.Node.Client.Images(ctx)
	var used uint64
	for _, image := range images {
		if needed[image.GetDigest()] {
			used += image.GetSizeBytes()
		}
	}
	if used > uint64(key.Images) {
		return web.Errorf(http.StatusTooManyRequests, "with this one, the key's images would take %s, and it may have %s (images); delete a template",
			humanize.IBytes(used), humanize.IBytes(uint64(key.Images)))
	}
	return err
}

// ReleaseImage removes an image that a build has pulled, unless something needs it. Such an image has a digest and no name.
func (c *Catalog) ReleaseImage(ctx context.Context, digest string) {
	// If either call fails the image stays, for the operator to prune.
	images, _ := c.Node.Client.Images(ctx)
	for _, image := range images {
		if image.GetDigest() == digest && len(image.GetNames()) == 0 && image.GetSandboxes() == 0 {
			_, _ = c.Node.Client.PruneImages(ctx, &cordonv1.PruneImagesRequest{Images: []string{digest}})
		}
	}
}
