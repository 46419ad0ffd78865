package files

import (
	"context"
	"slices"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/filesmsg"
)

// A helper has no capability, so it cannot override a file's mode as a sandbox's root can. Where
// another of the sandbox's users stands in the way, the helper runs as that user instead.

// ownerFor returns the other user as whom req must be done, or the zero Owner if there is none.
func (s *Service) ownerFor(ctx context.Context, req filesmsg.Request) (owner filesmsg.Owner) {
	first := s.target.FirstID
	if first == 0 {
		return owner
	}
	isOthers := func(id int) bool { return first < id && id < first+account.BlockSize }
	req.FindOwner = true
	// If this fails, the request itself is as likely to, and says why.
	_ = s.withHelperAs(ctx, owner, req, func(h *helper) error {
		return h.await(req, func(r filesmsg.Reply) error {
			if r.Owner != nil && isOthers(r.Owner.UID) {
				if owner = *r.Owner; !isOthers(owner.GID) {
					owner.GID = s.target.Setup.User.GID
				}
			}
			return nil
		})
	})
	return owner
}

// as returns the target for a helper that runs as another of the sandbox's users, unless owner is zero.
func (t Target) as(owner filesmsg.Owner) Target {
	if owner == (filesmsg.Owner{}) {
		return t
	}
	user := &t.Setup.User
	// It keeps the workload's groups, as every user inside does, so a file that is closed to one stays closed.
	user.UID, user.GID, user.Groups = owner.UID, owner.GID, append(slices.Clone(user.Groups), user.GID)
	// Such a user can own nothing on the host.
	t.Setup.Guarded, t.Setup.StagingDirs = false, nil
	return t
}
