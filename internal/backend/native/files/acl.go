package files

import (
	"context"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/filesmsg"
)

// withACLs returns what takes the replies of a helper in gVisor. It has the enclosure copy the ACLs that
// gVisor cannot, and passes the other replies on to next.
//
// A guest may name any path here. The enclosure's helpers have no right that the workload lacks.
func (s *Service) withACLs(ctx context.Context, h *helper, next func(filesmsg.Reply) error) func(filesmsg.Reply) error {
	return func(r filesmsg.Reply) error {
		if r.Replacing == nil {
			if next == nil {
				return nil
			}
			return next(r)
		}
		// The file's owner comes first, since root's helper has no id for the host's other users.
		req := filesmsg.Request{Op: filesmsg.CopyACL, Entry: filesmsg.Entry{Path: r.Replacing[0]}, NewPath: r.Replacing[1]}
		err := s.target.Enclosure.Do(ctx, req, backend.FileStream{Reply: ignore})
		if req.User = rootUser; err != nil && s.target.hasUsers() {
			err = s.target.Enclosure.Do(ctx, req, backend.FileStream{Reply: ignore})
		}
		// A helper that could not run says nothing about the ACL, and is no reason to close the file to others.
		if reason := errdefs.ReasonOf(err); err != nil && reason != errdefs.PermissionDenied && reason != errdefs.PathNotFound && reason != errdefs.FileFailed {
			return err
		}
		h.send(filesmsg.Piece{End: err == nil})
		return nil
	}
}
