package server

import (
	"context"
	"sync"

	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/sandbox/image"
)

// PullImage implements the API.
func (s *Server) PullImage(req *cordonv1.PullImageRequest, stream cordonv1.SupervisorService_PullImageServer) error {
	if req.GetImage() == nil {
		return invalid("image", "give either a source or a reference")
	}
	// Only the latest progress is kept, so that a client that does not read
	// holds up neither the pull nor the launches that wait for it.
	latest := make(chan image.Progress, 1)
	var sending sync.WaitGroup
	sending.Go(func() {
		for p := range latest {
			// If it fails the call's context has ended, which ends the pull.
			_ = stream.Send(&cordonv1.PullImageResponse{Update: &cordonv1.PullImageResponse_Progress{Progress: &cordonv1.PullProgress{
				Phase: cordonv1.PullPhase(p.Phase), DoneBytes: p.Done, TotalBytes: p.Total,
			}}})
		}
	})
	stored, err := func() (image.Image, error) {
		defer sending.Wait()
		defer close(latest)
		return s.manager.PullImage(stream.Context(), callerOf(stream.Context()), image.Request{
			Image: *imageFromProto(req.GetImage()), Refresh: req.GetRefresh(), PublicOnly: req.GetPublicOnly(), Verify: req.GetVerify(),
			Username: req.GetCredentials().GetUsername(), Password: req.GetCredentials().GetPassword(),
			Report: func(p image.Progress) {
				select {
				case <-latest:
				default:
				}
				latest <- p
			},
		})
	}()
	if err != nil {
		return err
	}
	return stream.Send(&cordonv1.PullImageResponse{Update: &cordonv1.PullImageResponse_Image{Image: storedImageToProto(stored)}})
}

// ListImages implements the API.
func (s *Server) ListImages(ctx context.Context, _ *cordonv1.ListImagesRequest) (*cordonv1.ListImagesResponse, error) {
	return &cordonv1.ListImagesResponse{Images: each(s.manager.Images.List(callerOf(ctx)), storedImageToProto)}, nil
}

// PruneImages implements the API.
func (s *Server) PruneImages(ctx context.Context, req *cordonv1.PruneImagesRequest) (*cordonv1.PruneImagesResponse, error) {
	removed, err := s.manager.Images.Prune(callerOf(ctx), image.Selection{
		Images: req.GetImages(), UnusedFor: req.GetUnusedFor().AsDuration(), AllOwners: req.GetAllOwners(),
	})
	return &cordonv1.PruneImagesResponse{Images: each(removed, storedImageToProto)}, err
}

func storedImageToProto(i image.Image) *cordonv1.StoredImage {
	p := &cordonv1.StoredImage{
		Digest: i.Digest, Names: each(i.Names, func(n image.Name) string { return n.Name }), OwnerUid: i.Owner,
		SizeBytes: i.Bytes, Entries: i.Entries, Sandboxes: uint32(i.Leases),
		CreateTime: timestamppb.New(i.Created), UseTime: timestamppb.New(i.Used),
	}
	if i.Notice != "" {
		p.Notices = []string{i.Notice}
	}
	return p
}
