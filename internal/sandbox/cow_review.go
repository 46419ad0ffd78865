package sandbox

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/cow"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

const maxQueryPaths = 4096

// ChangeSetInfo is a change set's record at one moment.
type ChangeSetInfo struct {
	cow.Record
	// Live is set until its sandbox has ended.
	Live bool
}

// ListChangeSets returns the change sets that viewer may see, oldest first.
func (m *Manager) ListChangeSets(viewer caller.Identity) []ChangeSetInfo {
	var infos []ChangeSetInfo
	for _, set := range m.changes.list(viewer) {
		infos = append(infos, ChangeSetInfo{Record: set.Record, Live: set.live.Load() != nil})
	}
	return infos
}

// ReviewRequest asks for a diff or an apply.
type ReviewRequest struct {
	// Ref names the sandbox.
	Ref string
	cow.Query
	// To, unless empty, is the directory to use in place of the workspace.
	To string
}

// Review is the result of a diff or an apply.
type Review struct {
	cow.Summary
	// Set is nil if nothing was left of it.
	Set *ChangeSetInfo
	// Directory is what the set was compared with, or empty if the workspace has gone.
	Directory string
	// Elsewhere is set if that is not the directory that the sandbox was given.
	Elsewhere bool
	// Kept is set if an ended sandbox's set stays although Directory lacks nothing.
	Kept bool
}

// DiffChanges yields what a sandbox has changed. It does not freeze a running
// one, which a slow reader would then hold up: the digest stands for what was
// yielded, whatever has happened since.
func (m *Manager) DiffChanges(ctx context.Context, owner caller.Identity, req ReviewRequest, yield func(*cow.Change) error) (Review, error) {
	return m.review(ctx, owner, req, false, func(set *changeSet, access cow.Access, query cow.Query) (cow.Summary, error) {
		return set.Diff(ctx, access, query, yield)
	})
}

// ApplyChanges writes what a sandbox has changed to the host.
func (m *Manager) ApplyChanges(ctx context.Context, owner caller.Identity, req ReviewRequest) (Review, error) {
	return m.review(ctx, owner, req, true, func(set *changeSet, access cow.Access, query cow.Query) (summary cow.Summary, err error) {
		// One at a time, so that each checks the files that the one before has
		// written. By owner, since one workspace may lie within another.
		slot, err := m.applies.Wait(ctx, quota.Request{UID: owner.UID, Limit: 1})
		if err != nil {
			return summary, err
		}
		defer slot.Release()
		apply := func(ctx context.Context) (err error) {
			summary, err = set.Apply(ctx, access, query)
			return err
		}
		if box := set.live.Load(); box == nil {
			err = apply(ctx)
		} else if err = box.whileFrozen(ctx, apply); errors.Is(err, errEnded) {
			err = box.notRunning("is ending; apply again once it has ended")
		}
		return summary, err
	})
}

// review runs fn in its turn on a set of owner's, unless nothing is left of the
// set. Afterwards it removes a set that is of no more use.
func (m *Manager) review(ctx context.Context, owner caller.Identity, req ReviewRequest, writes bool,
	fn func(*changeSet, cow.Access, cow.Query) (cow.Summary, error),
) (result Review, err error) {
	if err := normalizeReview(&req); err != nil {
		return result, err
	}
	err = m.inTurn(ctx, owner, req.Ref, func(set *changeSet) error {
		if set.OwnerUID != owner.UID {
			return errdefs.New(errdefs.PermissionDenied, "", "the changes of sandbox %s are for uid %d alone to read and apply", set.ID, set.OwnerUID)
		}
		// Asked first: if it ends meanwhile, it may have written after fn looked.
		ended := set.live.Load() == nil
		target, err := m.chooseTarget(owner, set, req.To, writes)
		if err != nil {
			return err
		}
		defer target.close()
		result = Review{Set: &ChangeSetInfo{set.Record, !ended}, Directory: target.path, Elsewhere: !target.isWorkspaceOf(set)}
		workspaceLacks := result.Elsewhere && m.workspaceLacksChanges(ctx, owner, set, ended)
		err = m.withAccessTo(owner, set, target, func(access cow.Access) (err error) {
			access.Ended = ended
			result.Summary, err = fn(set, access, req.Query)
			return err
		})
		if err != nil || result.Remaining > 0 || !ended {
			return err
		}
		if result.Kept = result.Elsewhere && (!writes || workspaceLacks || result.Unapplied); result.Kept {
			return nil
		}
		return m.dropChanges(set)
	})
	return result, err
}

// workspaceLacksChanges reports whether a set's own workspace is still in place, and
// may lack some of its changes. Looking also notes the content of the files that they
// replace, by which another directory is judged.
func (m *Manager) workspaceLacksChanges(ctx context.Context, owner caller.Identity, set *changeSet, ended bool) (lacks bool) {
	// A workspace that cannot be reached is no reason to refuse another directory.
	_ = m.withAccess(owner, set, func(access cow.Access) error {
		access.Ended = ended
		count, err := set.Count(ctx, access)
		lacks = err != nil || count > 0
		return err
	})
	return lacks
}

// DiscardChanges drops what the ended sandbox ref has changed.
func (m *Manager) DiscardChanges(ctx context.Context, viewer caller.Identity, ref string) error {
	return m.inTurn(ctx, viewer, ref, func(set *changeSet) error {
		if box := set.live.Load(); box != nil {
			return box.notRunning("is still using its changes; tear it down first")
		}
		if set.Held && viewer.UID == set.OwnerUID {
			// The guard's stubs may be left, after a crash. A workspace that has gone has none.
			_ = m.withAccess(viewer, set, func(access cow.Access) error {
				access.Ended = true
				_, err := set.Count(ctx, access)
				return err
			})
		}
		return m.dropChanges(set)
	})
}

func (m *Manager) inTurn(ctx context.Context, viewer caller.Identity, ref string, fn func(*changeSet) error) error {
	set, err := m.findChanges(ctx, viewer, ref)
	if err != nil || set == nil {
		return err
	}
	if box := set.live.Load(); box != nil {
		if err := box.WaitStarted(ctx); err != nil {
			return err
		}
		// As after a killed `supctl run`. The teardown needs the turn too.
		if box.life.Err() != nil {
			if err := box.waitGone(ctx); err != nil {
				return err
			}
		}
	}
	if err := set.acquire(ctx); err != nil {
		return err
	}
	defer set.release()
	if set.removed {
		return nil
	}
	return fn(set)
}

func normalizeReview(req *ReviewRequest) error {
	var problems errdefs.Problems
	if to := req.To; to != "" {
		if req.To = path.Clean(to); !path.IsAbs(to) || len(to) >= unix.PathMax || strings.Contains(to, "\x00") {
			problems.Addf(toField, "%.200q is not an absolute path", to)
		}
	}
	query := &req.Query
	if len(query.Paths) > maxQueryPaths {
		problems.Addf("paths", "%d paths; at most %d", len(query.Paths), maxQueryPaths)
	}
	cleaned := make([]string, len(query.Paths))
	for i, given := range query.Paths {
		cleaned[i] = path.Clean(given)
		if given == "" || path.IsAbs(given) || strings.HasPrefix(cleaned[i]+"/", "../") {
			problems.Addf(fmt.Sprintf("paths[%d]", i), "%.200q is not a path within the workspace, relative to it", given)
		}
	}
	if query.Paths = cleaned; slices.Contains(cleaned, ".") {
		query.Paths = nil
	}
	const digestDigits = 64
	if d := query.Digest; d != "" && (len(d) != digestDigits || strings.Trim(d, "0123456789abcdef") != "") {
		problems.Addf("digest", "%.80q is not the %d hexadecimal digits that a diff gives", d, digestDigits)
	}
	return problems.Err()
}
