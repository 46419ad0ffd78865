package server

import (
	"context"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/git"
	"github.com/cordon/cordon/internal/sandbox/registry"
	"github.com/cordon/cordon/internal/sandbox/work"
)

// ExportGit hands a sandbox's commits back to the host, or discards them.
func (s *Server) ExportGit(ctx context.Context, req *cordonv1.ExportGitRequest) (*cordonv1.ExportGitResponse, error) {
	who, call := callerOf(ctx), s.manager.Commits.Export
	if req.GetDiscard() {
		call = s.manager.Commits.Discard
	}
	id, err := s.findCommits(ctx, who, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	report, err := call(ctx, who, id)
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

// findCommits returns the id of the sandbox that ref names, if who may have its commits. It may be
// running, or may have ended under an earlier supervisor.
func (s *Server) findCommits(ctx context.Context, who caller.Identity, ref string) (string, error) {
	box, err := s.manager.Find(who, ref)
	if errdefs.ReasonOf(err) == errdefs.SandboxNotFound {
		if id, err := s.manager.Commits.Find(who.UID, ref, registry.MinIDPrefix); id != "" || err != nil {
			return id, err
		}
	}
	if err != nil {
		return "", err
	}
	switch info := box.Info(); {
	case info.OwnerUID != who.UID:
		return "", errdefs.New(errdefs.PermissionDenied, "sandbox", "only its owner, uid %d, may have the commits of sandbox %s", info.OwnerUID, info.ID)
	case !info.Spec.Workspace.Git.Commits():
		return "", errdefs.New(errdefs.InvalidArgument, "sandbox", "sandbox %s was not launched with %w, so it has no commits of its own", info.ID, work.PrivateGit)
	}
	return box.ID(), box.WaitStarted(ctx)
}
