package server

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/sandbox/fork"
	"github.com/cordon/cordon/internal/sandbox/image"
	"github.com/cordon/cordon/internal/sandbox/kept"
)

// StopSandbox implements the API.
func (s *Server) StopSandbox(ctx context.Context, req *cordonv1.StopSandboxRequest) (*cordonv1.StopSandboxResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err == nil {
		err = box.Stop(ctx, req.GetFilesOnly())
	}
	if err != nil {
		return nil, err
	}
	counters, err := box.Counters(ctx)
	return &cordonv1.StopSandboxResponse{Sandbox: sandboxToProto(box, true), Counters: countersToProto(counters)}, err
}

// StartSandbox implements the API.
func (s *Server) StartSandbox(ctx context.Context, req *cordonv1.StartSandboxRequest) (*cordonv1.StartSandboxResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err == nil {
		given := givenFromProto(req.GetSecrets(), req.GetRemotes())
		given.FilesOnly, given.DiskBytes, given.Update = req.GetFilesOnly(), req.GetDiskBytes(), updateFromProto(nil, req.GetLifetime())
		if req.GetNetwork() != nil {
			given.Network = new(specReader()(&cordonv1.Spec{Network: req.GetNetwork()}).Network)
		}
		box, err = box.Restart(ctx, connectionOf(ctx).WithEnv(), given)
	}
	if err != nil {
		return nil, err
	}
	return &cordonv1.StartSandboxResponse{Sandbox: sandboxToProto(box, true)}, nil
}

// Fork implements the API.
func (s *Server) Fork(ctx context.Context, req *cordonv1.ForkRequest) (*cordonv1.ForkResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	given := givenFromProto(req.GetSecrets(), req.GetRemotes())
	given.FilesOnly, given.Update = req.GetFilesOnly(), updateFromProto(req.GetMetadata(), req.GetLifetime())
	forks, err := fork.Fork(ctx, s.manager, connectionOf(ctx).WithEnv(), box, int(cmp.Or(req.GetCount(), 1)), given)
	if err != nil {
		return nil, err
	}
	return &cordonv1.ForkResponse{Sandboxes: each(forks, func(s *sandbox.Sandbox) *cordonv1.Sandbox { return sandboxToProto(s, false) })}, nil
}

func givenFromProto(secrets map[string]*cordonv1.Secret, remotes []*cordonv1.HostSecret) kept.Given {
	given := kept.Given{Secrets: map[string]spec.Secret{}, Remotes: specReader()(&cordonv1.Spec{Secrets: remotes}).Secrets}
	for name, secret := range secrets {
		given.Secrets[name] = secretFromProto(secret)
	}
	return given
}

// SaveSnapshot implements the API.
func (s *Server) SaveSnapshot(ctx context.Context, req *cordonv1.SaveSnapshotRequest) (*cordonv1.SaveSnapshotResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	snapshot, err := fork.Save(ctx, s.manager, callerOf(ctx), box, req.GetName(), spec.Metadata{Labels: req.GetLabels(), Annotations: req.GetAnnotations()}, req.GetFilesOnly())
	if err != nil {
		return nil, err
	}
	return &cordonv1.SaveSnapshotResponse{Snapshot: snapshotToProto(snapshot)}, nil
}

// ListSnapshots implements the API.
func (s *Server) ListSnapshots(ctx context.Context, req *cordonv1.ListSnapshotsRequest) (*cordonv1.ListSnapshotsResponse, error) {
	owner, err := ownerToList(ctx, req.GetAllOwners(), "snapshots")
	if err != nil {
		return nil, err
	}
	return &cordonv1.ListSnapshotsResponse{Snapshots: each(s.manager.Kept.Snapshots(owner, req.GetLabels()), snapshotToProto)}, nil
}

// UpdateSnapshot implements the API.
func (s *Server) UpdateSnapshot(ctx context.Context, req *cordonv1.UpdateSnapshotRequest) (*cordonv1.UpdateSnapshotResponse, error) {
	snapshot, err := s.manager.Kept.UpdateSnapshot(callerOf(ctx).UID, req.GetName(), metadataFromProto(req.GetMetadata()))
	if err != nil {
		return nil, err
	}
	return &cordonv1.UpdateSnapshotResponse{Snapshot: snapshotToProto(snapshot)}, nil
}

// RemoveSnapshot implements the API.
func (s *Server) RemoveSnapshot(ctx context.Context, req *cordonv1.RemoveSnapshotRequest) (*cordonv1.RemoveSnapshotResponse, error) {
	owner, err := ownerToRemove(ctx, req.OwnerUid, "snapshots")
	if err != nil {
		return nil, err
	}
	return &cordonv1.RemoveSnapshotResponse{}, s.manager.Kept.RemoveSnapshot(owner, req.GetName())
}

// PushSnapshot implements the API.
func (s *Server) PushSnapshot(ctx context.Context, req *cordonv1.PushSnapshotRequest) (*cordonv1.PushSnapshotResponse, error) {
	who, resp := callerOf(ctx), &cordonv1.PushSnapshotResponse{}
	snapshot, err := s.manager.Kept.Snapshot(who.UID, req.GetName())
	if err != nil {
		return nil, err
	}
	return resp, s.manager.Work(ctx, func(ctx context.Context) (err error) {
		resp.Reference, err = snapshot.Push(ctx, who, image.Destination{
			Reference: req.GetReference(), Username: req.GetCredentials().GetUsername(), Password: req.GetCredentials().GetPassword(),
		})
		return err
	})
}

// ImportSnapshot implements the API.
func (s *Server) ImportSnapshot(ctx context.Context, req *cordonv1.ImportSnapshotRequest) (*cordonv1.ImportSnapshotResponse, error) {
	snapshot, err := s.manager.Kept.Import(callerOf(ctx).UID, req.GetDigest(), req.GetName(), metadataFromProto(req.GetMetadata()))
	if err != nil {
		return nil, err
	}
	return &cordonv1.ImportSnapshotResponse{Snapshot: snapshotToProto(snapshot)}, nil
}

func snapshotToProto(s *kept.Snapshot) *cordonv1.Snapshot {
	p := &cordonv1.Snapshot{Name: s.Name, OwnerUid: s.Owner(), CreateTime: timestamppb.New(s.Created), Source: s.Source, SizeBytes: s.Bytes()}
	p.Labels, p.Annotations, p.HasMemory = s.Metadata.Labels, s.Metadata.Annotations, s.HasMemory()
	if image := s.Base.Image; image != nil {
		p.Image, p.Root = cmp.Or(image.Source, image.Reference), image.Root
	}
	return p
}
