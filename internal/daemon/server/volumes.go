package server

import (
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/volume"
)

// ListVolumes implements the API.
func (s *Server) ListVolumes(ctx context.Context, req *cordonv1.ListVolumesRequest) (*cordonv1.ListVolumesResponse, error) {
	who := callerOf(ctx)
	owner := &who.UID
	if req.GetAllOwners() {
		if owner = nil; !who.Admin {
			return nil, errdefs.New(errdefs.PermissionDenied, "all_owners", "only an admin may list the volumes of others")
		}
	}
	return &cordonv1.ListVolumesResponse{Volumes: each(s.manager.Volumes().List(owner), volumeToProto)}, nil
}

// ResizeVolume implements the API.
func (s *Server) ResizeVolume(ctx context.Context, req *cordonv1.ResizeVolumeRequest) (*cordonv1.ResizeVolumeResponse, error) {
	info, err := s.manager.Volumes().Resize(volume.Key{Owner: callerOf(ctx).UID, Name: req.GetName()}, req.GetSizeBytes())
	return &cordonv1.ResizeVolumeResponse{Volume: volumeToProto(info)}, err
}

// RemoveVolume implements the API.
func (s *Server) RemoveVolume(ctx context.Context, req *cordonv1.RemoveVolumeRequest) (*cordonv1.RemoveVolumeResponse, error) {
	who := callerOf(ctx)
	key := volume.Key{Owner: who.UID, Name: req.GetName()}
	if req.OwnerUid != nil {
		key.Owner = req.GetOwnerUid()
	}
	if key.Owner != who.UID && !who.Admin {
		return nil, errdefs.New(errdefs.PermissionDenied, "owner_uid", "only an admin may remove the volumes of others")
	}
	return &cordonv1.RemoveVolumeResponse{}, s.manager.Volumes().Remove(key)
}

func volumeToProto(v volume.Info) *cordonv1.Volume {
	return &cordonv1.Volume{
		Name: v.Name, OwnerUid: v.Owner, Labels: v.Labels, SizeBytes: v.Size, UsedBytes: v.UsedBytes, FixedSize: v.Fixed,
		CreateTime: timestamppb.New(v.Created), UseTime: timestamppb.New(v.Used), Sandboxes: v.Sandboxes,
	}
}
