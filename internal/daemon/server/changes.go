package server

import (
	"context"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/sandbox/changes"
)

// changeBatchBytes keeps a response, with one more patch, within gRPC's default limit.
const changeBatchBytes = 256 << 10

// ListChangeSets implements the API.
func (s *Server) ListChangeSets(ctx context.Context, _ *cordonv1.ListChangeSetsRequest) (*cordonv1.ListChangeSetsResponse, error) {
	return &cordonv1.ListChangeSetsResponse{ChangeSets: each(s.manager.Changes.List(callerOf(ctx)), changeSetToProto)}, nil
}

// DiffChanges implements the API.
func (s *Server) DiffChanges(req *cordonv1.DiffChangesRequest, stream grpc.ServerStreamingServer[cordonv1.DiffChangesResponse]) error {
	ctx, query := stream.Context(), changesmsg.Query{Paths: req.GetPaths(), Patch: req.GetPatch()}
	batch, size := &cordonv1.DiffChangesResponse{}, 0
	review, err := s.manager.Changes.Diff(ctx, callerOf(ctx), changes.Request{Ref: req.GetSandbox(), Query: query, To: req.GetTo()}, func(c *changesmsg.Change) error {
		change := changeToProto(c)
		batch.Changes = append(batch.Changes, change)
		if size += proto.Size(change); size < changeBatchBytes {
			return nil
		}
		full := batch
		batch, size = &cordonv1.DiffChangesResponse{}, 0
		return stream.Send(full)
	})
	if err != nil {
		return err
	}
	batch.Digest, batch.Directory, batch.Elsewhere = review.Digest, review.Directory, review.Elsewhere
	batch.GitChanges = gitChangesToProto(review.Git)
	if review.Set != nil {
		batch.ChangeSet = changeSetToProto(*review.Set)
	}
	return stream.Send(batch)
}

// ApplyChanges implements the API.
func (s *Server) ApplyChanges(ctx context.Context, req *cordonv1.ApplyChangesRequest) (*cordonv1.ApplyChangesResponse, error) {
	query := changesmsg.Query{Paths: req.GetPaths(), Digest: req.GetDigest(), Force: req.GetForce()}
	done, err := s.manager.Changes.Apply(ctx, callerOf(ctx), changes.Request{Ref: req.GetSandbox(), Query: query, To: req.GetTo()})
	return &cordonv1.ApplyChangesResponse{
		Applied: uint32(done.Applied), Skipped: uint32(done.Skipped), Remaining: uint32(done.Remaining), Kept: done.Kept, Git: gitReportToProto(done.Git),
	}, err
}

// DiscardChanges implements the API.
func (s *Server) DiscardChanges(ctx context.Context, req *cordonv1.DiscardChangesRequest) (*cordonv1.DiscardChangesResponse, error) {
	return &cordonv1.DiscardChangesResponse{}, s.manager.Changes.Discard(ctx, callerOf(ctx), req.GetSandbox())
}

func changeSetToProto(c changes.Info) *cordonv1.ChangeSet {
	return &cordonv1.ChangeSet{SandboxId: c.ID, Name: c.Name, OwnerUid: c.OwnerUID, Workspace: c.Workspace, CreateTime: timeToProto(c.Created), Live: c.Live, Held: c.Held}
}

func changeToProto(c *changesmsg.Change) *cordonv1.Change {
	change := &cordonv1.Change{
		Path: strings.ToValidUTF8(string(c.Path), "\uFFFD"), Kind: cordonv1.ChangeKind(c.Kind),
		Host: changeSideToProto(c.Old), Sandbox: changeSideToProto(c.New),
		Flags: c.Flags, Conflict: c.Conflict, ConflictUnsure: c.Unsure, SkipReason: c.Skipped, Patch: c.Patch, NoPatchReason: c.NoPatch,
	}
	if !utf8.Valid(c.Path) {
		change.RawPath = c.Path
	}
	return change
}

func changeSideToProto(v changesmsg.Version) *cordonv1.ChangeSide {
	side := &cordonv1.ChangeSide{
		Type: cordonv1.ChangeSide_TYPE_OTHER, Mode: v.Mode &^ unix.S_IFMT, SizeBytes: uint64(v.Size),
		LinkTarget: strings.ToValidUTF8(string(v.Target), "\uFFFD"),
	}
	switch v.Mode & unix.S_IFMT {
	case 0:
		return nil
	case unix.S_IFREG:
		side.Type = cordonv1.ChangeSide_TYPE_FILE
	case unix.S_IFDIR:
		side.Type = cordonv1.ChangeSide_TYPE_DIRECTORY
	case unix.S_IFLNK:
		side.Type = cordonv1.ChangeSide_TYPE_SYMLINK
	}
	return side
}
