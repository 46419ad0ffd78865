package client

import (
	"context"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// PullImage puts an image in the caller's store, as Launch would, and returns
// it. progress, if not nil, is called on the caller's goroutine.
func (c *Client) PullImage(ctx context.Context, req *cordonv1.PullImageRequest, progress func(*cordonv1.PullProgress)) (*cordonv1.StoredImage, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.rpc.PullImage(ctx, clone(req))
	for err == nil {
		var resp *cordonv1.PullImageResponse
		resp, err = stream.Recv()
		if image := resp.GetImage(); image != nil {
			return image, nil
		}
		if p := resp.GetProgress(); p != nil && progress != nil {
			progress(p)
		}
	}
	return nil, c.translate(ctx, err)
}

// Images returns the caller's stored images, or for an admin everybody's, oldest first.
func (c *Client) Images(ctx context.Context) ([]*cordonv1.StoredImage, error) {
	resp, err := c.rpc.ListImages(ctx, &cordonv1.ListImagesRequest{})
	return resp.GetImages(), c.translate(ctx, err)
}

// PruneImages removes images that no sandbox uses, and returns them. A nil
// filter means all of the caller's.
func (c *Client) PruneImages(ctx context.Context, filter *cordonv1.PruneImagesRequest) ([]*cordonv1.StoredImage, error) {
	resp, err := c.rpc.PruneImages(ctx, clone(filter))
	return resp.GetImages(), c.translate(ctx, err)
}
