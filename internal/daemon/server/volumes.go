package server

import (
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/volume"
)

// CreateVolume implements the API.
func (s *Server) CreateVolume(ctx context.Context, req *cordonv1.CreateVolumeRequest) (*cordonv1.CreateVolumeResponse, error) {
	info, err := s.manager.Volumes.Create(callerOf(ctx), req.GetName(), req.GetSizeBytes(), req.GetLabels())
	return &cordonv1.CreateVolumeResponse{Volume: volumeToProto(info)}, err
}

// ListVolumes implements the API.
func (s *Server) ListVolumes(ctx context.Context, req *cordonv1.ListVolumesRequest) (*cordonv1.ListVolumesResponse, error) {
	owner, err := ownerToList(ctx, req.GetAllOwners(), "volumes")
	if err != nil {
		return nil, err
	}
	return &cordonv1.ListVolumesResponse{Volumes: each(s.manager.Volumes.List(owner, req.GetLabels()), volumeToProto)}, nil
}

// ResizeVolume implements the API.
func (s *Server) ResizeVolume(ctx context.Context, req *cordonv1.ResizeVolumeRequest) (*cordonv1.ResizeVolumeResponse, error) {
	info, err := s.manager.Volumes.Resize(volume.Key{Owner: callerOf(ctx).UID, Name: req.GetName()}, req.GetSizeBytes())
	return &cordonv1.ResizeVolumeResponse{Volume: volumeToProto(info)}, err
}

// RemoveVolume implements the API.
func (s *Server) RemoveVolume(ctx context.Context, req *cordonv1.RemoveVolumeRequest) (*cordonv1.RemoveVolumeResponse, error) {
	owner, err := ownerToRemove(ctx, req.OwnerUid, "volumes")
	if err != nil {
		return nil, err
	}
	return &cordonv1.RemoveVolumeResponse{}, s.manager.Volumes.Remove(volume.Key{Owner: owner, Name: req.GetName()})
}

// ownerToList returns the caller, or nil if it is an admin who asks for everybody's things.
func ownerToList(ctx context.Context, allOwners bool, things string) (*uint32, error) {
	who := callerOf(ctx)
	if !allOwners {
		return &who.UID, nil
	} else if !who.Admin {
		return nil, errdefs.New(errdefs.PermissionDenied, "all_owners", "only an admin may list the %s of others", things)
	}
	return nil, nil
}

// ownerToRemove returns the caller, or the owner that an admin has asked for.
func ownerToRemove(ctx context.Context, asked *uint32, things string) (uint32, error) {
	who := callerOf(ctx)
	if asked == nil {
		return who.UID, nil
	} else if *asked != who.UID && !who.Admin {
		return 0, errdefs.New(errdefs.PermissionDenied, "owner_uid", "only an admin may remove the %s of others", things)
	}
	return *asked, nil
}

func volumeToProto(v volume.Info) *cordonv1.Volume {
	return &cordonv1.Volume{
		Name: v.Name, OwnerUid: v.Owner, Labels: v.Labels, SizeBytes: v.Size, UsedBytes: v.UsedBytes, FixedSize: v.Fixed,
		CreateTime: timestamppb.New(v.Created), UseTime: timestamppb.New(v.Used), Sandboxes: v.Sandboxes,
	}
}
