package client

import (
	"context"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// The errors of the calls about volumes.
var (
	ErrVolumeNotFound = sentinel(cordonv1.ErrorReason_ERROR_REASON_VOLUME_NOT_FOUND, "no such volume")
	ErrVolumeInUse    = sentinel(cordonv1.ErrorReason_ERROR_REASON_VOLUME_IN_USE, "the volume is in use")
)

// CreateVolume makes an empty volume. A name that is in use is [ErrAlreadyExists].
func (c *Client) CreateVolume(ctx context.Context, req *cordonv1.CreateVolumeRequest) (*cordonv1.Volume, error) {
	resp, err := c.rpc.CreateVolume(ctx, req)
	return resp.GetVolume(), c.translate(ctx, err)
}

// Volumes returns volumes, by owner and name. A nil filter means the caller's. A launch makes those
// in its spec that do not exist.
func (c *Client) Volumes(ctx context.Context, filter *cordonv1.ListVolumesRequest) ([]*cordonv1.Volume, error) {
	resp, err := c.rpc.ListVolumes(ctx, clone(filter))
	return resp.GetVolumes(), c.translate(ctx, err)
}

// ResizeVolume enlarges one of the caller's volumes that no sandbox uses, and returns it.
func (c *Client) ResizeVolume(ctx context.Context, name string, sizeBytes uint64) (*cordonv1.Volume, error) {
	resp, err := c.rpc.ResizeVolume(ctx, &cordonv1.ResizeVolumeRequest{Name: name, SizeBytes: sizeBytes})
	return resp.GetVolume(), c.translate(ctx, err)
}

// RemoveVolume deletes one of the caller's volumes that no sandbox uses, with its files.
func (c *Client) RemoveVolume(ctx context.Context, name string) error {
	_, err := c.rpc.RemoveVolume(ctx, &cordonv1.RemoveVolumeRequest{Name: name})
	return c.translate(ctx, err)
}

// RemoveVolumeOf is RemoveVolume for another caller's volume. It is for admins.
func (c *Client) RemoveVolumeOf(ctx context.Context, owner uint32, name string) error {
	_, err := c.rpc.RemoveVolume(ctx, &cordonv1.RemoveVolumeRequest{Name: name, OwnerUid: &owner})
	return c.translate(ctx, err)
}
