package client

import (
	"context"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// ErrSnapshotNotFound says that the caller has no snapshot of that name.
var ErrSnapshotNotFound = sentinel(cordonv1.ErrorReason_ERROR_REASON_SNAPSHOT_NOT_FOUND, "no such snapshot")

// ErrMemoryUnusable says that a gVisor sandbox's processes cannot be saved, or cannot go on. The same call with files_only does without them.
var ErrMemoryUnusable = sentinel(cordonv1.ErrorReason_ERROR_REASON_MEMORY_UNUSABLE, "the memory cannot be used")

// Stop ends the run of a sandbox that was launched with keep, and leaves its files, and under gVisor its memory. It may be repeated.
func (s *Sandbox) Stop(ctx context.Context) (*cordonv1.StopSandboxResponse, error) {
	return s.StopWith(ctx, nil)
}

// StopWith is Stop with options.
func (s *Sandbox) StopWith(ctx context.Context, req *cordonv1.StopSandboxRequest) (*cordonv1.StopSandboxResponse, error) {
	req = clone(req)
	req.Sandbox = s.ref
	resp, err := s.client.rpc.StopSandbox(ctx, req)
	s.client.owned.ids.Delete(resp.GetSandbox().GetId())
	return resp, s.client.translate(ctx, err)
}

// Start starts a stopped sandbox again. req has the secrets that were given as values, and may be nil.
func (s *Sandbox) Start(ctx context.Context, req *cordonv1.StartSandboxRequest) (*cordonv1.Sandbox, error) {
	req = clone(req)
	req.Sandbox = s.ref
	resp, err := s.client.rpc.StartSandbox(ctx, req)
	return resp.GetSandbox(), s.client.translate(ctx, err)
}

// Fork launches copies of the sandbox, and returns their records. A nil req makes one.
func (s *Sandbox) Fork(ctx context.Context, req *cordonv1.ForkRequest) ([]*cordonv1.Sandbox, error) {
	req = clone(req)
	req.Sandbox = s.ref
	resp, err := s.client.rpc.Fork(ctx, req)
	return resp.GetSandboxes(), s.client.translate(ctx, err)
}

// Snapshots returns snapshots, by owner and name. A nil filter means the caller's.
func (c *Client) Snapshots(ctx context.Context, filter *cordonv1.ListSnapshotsRequest) ([]*cordonv1.Snapshot, error) {
	resp, err := c.rpc.ListSnapshots(ctx, clone(filter))
	return resp.GetSnapshots(), c.translate(ctx, err)
}

// RemoveSnapshot deletes a snapshot. What was made from it is unharmed.
func (c *Client) RemoveSnapshot(ctx context.Context, req *cordonv1.RemoveSnapshotRequest) error {
	_, err := c.rpc.RemoveSnapshot(ctx, req)
	return c.translate(ctx, err)
}

// PushSnapshot writes a snapshot to a registry, and returns a reference to it by digest.
func (c *Client) PushSnapshot(ctx context.Context, req *cordonv1.PushSnapshotRequest) (string, error) {
	resp, err := c.rpc.PushSnapshot(ctx, req)
	return resp.GetReference(), c.translate(ctx, err)
}

// SaveSnapshot stores the sandbox's own files under a name, from which a spec can start.
func (s *Sandbox) SaveSnapshot(ctx context.Context, name string) (*cordonv1.Snapshot, error) {
	return s.SaveSnapshotWith(ctx, &cordonv1.SaveSnapshotRequest{Name: name})
}

// SaveSnapshotWith is SaveSnapshot with options.
func (s *Sandbox) SaveSnapshotWith(ctx context.Context, req *cordonv1.SaveSnapshotRequest) (*cordonv1.Snapshot, error) {
	req = clone(req)
	req.Sandbox = s.ref
	resp, err := s.client.rpc.SaveSnapshot(ctx, req)
	return resp.GetSnapshot(), s.client.translate(ctx, err)
}

// ImportSnapshot makes a snapshot of an image that PushSnapshot has made, and PullImage has fetched.
func (c *Client) ImportSnapshot(ctx context.Context, digest, name string) (*cordonv1.Snapshot, error) {
	return c.ImportSnapshotWith(ctx, &cordonv1.ImportSnapshotRequest{Digest: digest, Name: name})
}

// ImportSnapshotWith is ImportSnapshot with a change to the labels and annotations.
func (c *Client) ImportSnapshotWith(ctx context.Context, req *cordonv1.ImportSnapshotRequest) (*cordonv1.Snapshot, error) {
	resp, err := c.rpc.ImportSnapshot(ctx, req)
	return resp.GetSnapshot(), c.translate(ctx, err)
}

// UpdateSnapshot changes the labels and annotations of one of the caller's snapshots, and returns it.
func (c *Client) UpdateSnapshot(ctx context.Context, name string, change *cordonv1.MetadataChange) (*cordonv1.Snapshot, error) {
	resp, err := c.rpc.UpdateSnapshot(ctx, &cordonv1.UpdateSnapshotRequest{Name: name, Metadata: change})
	return resp.GetSnapshot(), c.translate(ctx, err)
}
