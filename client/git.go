package client

import (
	"context"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// ExportGit hands the new commits of a sandbox with GIT_MODE_PRIVATE to the host's
// repository, under refs/cordon/<id>/. The sandbox's end does the same. If either
// fails the commits are kept, and ExportGit can be called again, even after the
// supervisor has restarted.
func (s *Sandbox) ExportGit(ctx context.Context) (*cordonv1.ExportGitResponse, error) {
	resp, err := s.client.rpc.ExportGit(ctx, &cordonv1.ExportGitRequest{Sandbox: s.ref})
	return resp, s.client.translate(ctx, err)
}

// DiscardGit deletes the commits that are kept of an ended sandbox.
func (s *Sandbox) DiscardGit(ctx context.Context) error {
	_, err := s.DiscardGitWithNotices(ctx)
	return err
}

// DiscardGitWithNotices is DiscardGit, and also returns what the user should be told.
func (s *Sandbox) DiscardGitWithNotices(ctx context.Context) ([]string, error) {
	resp, err := s.client.rpc.ExportGit(ctx, &cordonv1.ExportGitRequest{Sandbox: s.ref, Discard: true})
	return resp.GetNotices(), s.client.translate(ctx, err)
}
