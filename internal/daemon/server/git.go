package server

import (
	"context"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/child/gitview"
	"github.com/cordon/cordon/internal/sandbox"
)

// ExportGit implements the API.
func (s *Server) ExportGit(ctx context.Context, req *cordonv1.ExportGitRequest) (*cordonv1.ExportGitResponse, error) {
	settle := s.manager.ExportGit
	if req.GetDiscard() {
		settle = s.manager.DiscardGit
	}
	export, err := settle(ctx, callerOf(ctx), req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return &cordonv1.ExportGitResponse{SandboxId: export.SandboxID, Repositories: each(export.Repositories, arrivalToProto), Notices: export.Notices}, nil
}

func arrivalToProto(a sandbox.GitArrival) *cordonv1.ExportedRepository {
	return &cordonv1.ExportedRepository{
		Path: a.Worktree, NewCommits: uint64(a.Commits), UnlistedRefs: uint64(a.Unlisted),
		Refs: each(a.Refs, func(ref gitview.Ref) *cordonv1.ExportedRef {
			return &cordonv1.ExportedRef{Name: ref.Name, ObjectId: ref.ID}
		}),
	}
}
