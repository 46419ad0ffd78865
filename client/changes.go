package client

import (
	"context"
	"errors"
	"io"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// ChangeSets lists the copy-on-write workspaces of live sandboxes, and the
// changes that are kept of ended ones, oldest first.
func (c *Client) ChangeSets(ctx context.Context) ([]*cordonv1.ChangeSet, error) {
	resp, err := c.rpc.ListChangeSets(ctx, &cordonv1.ListChangeSetsRequest{})
	return resp.GetChangeSets(), c.translate(ctx, err)
}

// DiffChanges calls each for every change to the sandbox's copy-on-write
// workspace, and stops at its first error. It returns the digest of those
// changes, for [Sandbox.ApplyChanges]. It also works after the sandbox's end.
func (s *Sandbox) DiffChanges(ctx context.Context, diff *cordonv1.DiffChangesRequest, each func(*cordonv1.Change) error) (digest string, err error) {
	last, err := s.streamDiff(ctx, diff, each)
	return last.GetDigest(), err
}

// Diff is [Sandbox.DiffChanges] with all of the changes in one response, which
// also says what they were compared with.
func (s *Sandbox) Diff(ctx context.Context, diff *cordonv1.DiffChangesRequest) (*cordonv1.DiffChangesResponse, error) {
	var changes []*cordonv1.Change
	last, err := s.streamDiff(ctx, diff, func(change *cordonv1.Change) error {
		changes = append(changes, change)
		return nil
	})
	if err != nil {
		return nil, err
	}
	last.Changes = changes
	return last, nil
}

// streamDiff calls each for every change, and returns the last response.
func (s *Sandbox) streamDiff(ctx context.Context, diff *cordonv1.DiffChangesRequest, each func(*cordonv1.Change) error) (*cordonv1.DiffChangesResponse, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	req := clone(diff)
	req.Sandbox = s.ref
	stream, err := s.client.rpc.DiffChanges(ctx, req)
	if err != nil {
		return nil, s.client.translate(ctx, err)
	}
	for last := new(cordonv1.DiffChangesResponse); ; {
		resp, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return last, nil
		}
		if err != nil {
			return nil, s.client.translate(ctx, err)
		}
		for _, change := range resp.GetChanges() {
			if err := each(change); err != nil {
				return nil, err
			}
		}
		last = resp
	}
}

// ApplyChanges writes the sandbox's changes to its workspace, or to the directory
// that the request's To names by its absolute path. If the host has changed the
// same files, or the digest no longer holds, it returns [ErrConflict].
func (s *Sandbox) ApplyChanges(ctx context.Context, apply *cordonv1.ApplyChangesRequest) (*cordonv1.ApplyChangesResponse, error) {
	req := clone(apply)
	req.Sandbox = s.ref
	resp, err := s.client.rpc.ApplyChanges(ctx, req)
	return resp, s.client.translate(ctx, err)
}

// DiscardChanges drops the changes of a sandbox that has ended, for good.
func (s *Sandbox) DiscardChanges(ctx context.Context) error {
	_, err := s.client.rpc.DiscardChanges(ctx, &cordonv1.DiscardChangesRequest{Sandbox: s.ref})
	return s.client.translate(ctx, err)
}
