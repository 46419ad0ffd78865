package files

// A guest may name any path here. The enclosure's helpers have no right that the workload lacks.

import (
	"context"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/filesmsg"
)

// withAttributes returns what takes the replies of a helper in gVisor. It has the enclosure
// set and read the extended attributes that gVisor cannot, and passes the replies on to next.
func (s *Service) withAttributes(ctx context.Context, h *helper, req filesmsg.Request, next func(filesmsg.Reply) error) func(filesmsg.Reply) error {
	return func(r filesmsg.Reply) error {
		if r.Unfinished != nil {
			set := filesmsg.Request{Op: filesmsg.SetAttributes, User: s.firstUser(), Entry: filesmsg.Entry{Path: r.Unfinished, Attributes: req.Attributes}}
			if _, err := s.askEnclosure(ctx, set); err != nil {
				return err
			}
			h.send(filesmsg.Piece{End: true})
			return nil
		}
		if next == nil {
			return nil
		}
		// A file that was just written has only the attributes that it was given.
		if req.Op != filesmsg.Write || req.Type == filesmsg.Directory || len(req.Attributes) > 0 {
			if err := s.addAttributes(ctx, r, req.User); err != nil {
				return err
			}
		}
		return next(r)
	}
}

// addAttributes completes a reply's descriptions in place, with what user may read.
func (s *Service) addAttributes(ctx context.Context, r filesmsg.Reply, user string) error {
	lacking, find := map[string][]*filesmsg.Info{}, filesmsg.Request{Op: filesmsg.FindAttributes, User: s.firstUser()}
	note := func(info *filesmsg.Info) {
		if info != nil && info.Outside != nil {
			lacking[string(info.Outside)], find.Paths = append(lacking[string(info.Outside)], info), append(find.Paths, info.Outside)
		}
	}
	for i := range r.Infos {
		note(&r.Infos[i])
	}
	for _, event := range r.Events {
		note(event.Info)
	}
	if len(lacking) == 0 {
		return nil
	}
	found, err := s.askEnclosure(ctx, find)
	if err != nil {
		return err
	}
	for _, file := range found {
		described, err := s.askEnclosure(ctx, filesmsg.Request{Op: filesmsg.Stat, User: user, Entry: filesmsg.Entry{Path: file.Path}, NoFollow: true})
		if reason := errdefs.ReasonOf(err); err != nil && reason != errdefs.PathNotFound && reason != errdefs.PermissionDenied {
			return err
		}
		for _, whole := range described {
			for _, info := range lacking[string(file.Path)] {
				info.Attributes, info.MoreAttributes = whole.Attributes, whole.MoreAttributes
			}
		}
	}
	return nil
}

// firstUser names the user with the most rights, for a step whose own the guest has checked.
func (s *Service) firstUser() string {
	if s.target.hasUsers() {
		return rootUser
	}
	return ""
}

func (s *Service) askEnclosure(ctx context.Context, req filesmsg.Request) (infos []filesmsg.Info, _ error) {
	err := s.target.Enclosure.Do(ctx, req, backend.FileStream{Reply: func(r filesmsg.Reply) error {
		infos = append(infos, r.Infos...)
		return nil
	}})
	return infos, err
}
