package server

import (
	"context"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/sandbox/git"
)

// ExportGit hands a sandbox's commits back to the host, or discards them.
func (s *Server) ExportGit(ctx context.Context, req *cordonv1.ExportGitRequest) (*cordonv1.ExportGitResponse, error) {
	call := s.manager.ExportGit
	if req.GetDiscard() {
		call = s.manager.DiscardGit
	}
	report, err := call(ctx, callerOf(ctx), req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return gitReportToProto(&report), nil
}

// gitReportToProto returns nil for nil.
func gitReportToProto(report *git.Report) *cordonv1.ExportGitResponse {
	if report == nil {
		return nil
	}
	resp := &cordonv1.ExportGitResponse{SandboxId: report.SandboxID, Repositories: each(report.Repositories, exportedToProto)}
	for _, n := range report.Notices {
		resp.Notices, resp.Advice = append(resp.Notices, n.Text), append(resp.Advice, each(n.Advice, adviceToProto)...)
	}
	return resp
}

func gitChangesToProto(report *git.Report) (changes []*cordonv1.GitChange) {
	if report == nil {
		return nil
	}
	for _, r := range report.Repositories {
		for _, c := range r.Changes {
			changes = append(changes, &cordonv1.GitChange{
				Repository: strings.ToValidUTF8(r.Worktree, "?"), Kind: gitmsg.OneLine(c.Kind), Name: gitmsg.OneLine(c.Name),
				Change: gitmsg.OneLine(c.How), Gained: c.Gained, Lost: c.Lost, Detail: gitmsg.OneLine(c.Detail),
			})
		}
	}
	return changes
}

func exportedToProto(e git.Exported) *cordonv1.ExportedRepository {
	return &cordonv1.ExportedRepository{
		Path: e.Worktree, NewCommits: uint64(e.Commits), UnlistedRefs: uint64(e.Unlisted),
		Refs: each(e.Refs, func(ref gitmsg.Ref) *cordonv1.ExportedRef {
			return &cordonv1.ExportedRef{Name: ref.Name, ObjectId: ref.ID}
		}),
	}
}
