package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/caller"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/cow"
	"github.com/cordon/cordon/internal/errdefs"
	"github.com/cordon/cordon/internal/harden"
	"github.com/cordon/cordon/internal/rootfs"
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

// DiffChanges yields what the sandbox ref has changed. It does not freeze a
// running one, which a slow reader would then hold up: the digest stands for
// what was yielded, whatever has happened since.
func (m *Manager) DiffChanges(ctx context.Context, owner caller.Identity, ref string, query cow.Query, yield func(*cow.Change) error) (summary cow.Summary, err error) {
	err = m.review(ctx, owner, ref, &query, func(set *changeSet, access cow.Access) (int, error) {
		summary, err = set.Diff(ctx, access, query, yield)
		return summary.Remaining, err
	})
	return summary, err
}

// ApplyChanges writes what the sandbox ref has changed to the host.
func (m *Manager) ApplyChanges(ctx context.Context, owner caller.Identity, ref string, query cow.Query) (summary cow.Summary, err error) {
	err = m.review(ctx, owner, ref, &query, func(set *changeSet, access cow.Access) (int, error) {
		apply := func(ctx context.Context) (err error) {
			summary, err = set.Apply(ctx, access, query)
			return err
		}
		var err error
		if box := set.live.Load(); box == nil {
			err = apply(ctx)
		} else if err = box.whileFrozen(ctx, apply); errors.Is(err, errEnded) {
			err = box.notRunning("is ending; apply again once it has ended")
		}
		return summary.Remaining, err
	})
	return summary, err
}

// review runs fn in its turn on a set of owner's, unless nothing is left of the
// set. fn returns how many changes remain.
func (m *Manager) review(ctx context.Context, owner caller.Identity, ref string, query *cow.Query, fn func(*changeSet, cow.Access) (int, error)) error {
	if err := normalizeQuery(query); err != nil {
		return err
	}
	return m.inTurn(ctx, owner, ref, func(set *changeSet) error {
		if set.OwnerUID != owner.UID {
			return errdefs.New(errdefs.PermissionDenied, "", "the changes of sandbox %s are for uid %d alone to read and apply", set.ID, set.OwnerUID)
		}
		// Asked first: if it ends meanwhile, it may have written after fn looked.
		ended := set.live.Load() == nil
		return m.withAccess(owner, set, func(access cow.Access) error {
			access.Ended = ended
			remaining, err := fn(set, access)
			if err == nil && remaining == 0 && ended {
				return m.dropChanges(set)
			}
			return err
		})
	})
}

// DiscardChanges drops what the ended sandbox ref has changed.
func (m *Manager) DiscardChanges(ctx context.Context, viewer caller.Identity, ref string) error {
	return m.inTurn(ctx, viewer, ref, func(set *changeSet) error {
		if box := set.live.Load(); box != nil {
			return box.notRunning("is still using its changes; tear it down first")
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

func normalizeQuery(query *cow.Query) error {
	var problems errdefs.Problems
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

// withAccess opens a set's workspace afresh, with the rights that its owner has now.
func (m *Manager) withAccess(owner caller.Identity, set *changeSet, fn func(cow.Access) error) error {
	user, err := reviewerOf(owner, set.Record)
	if err != nil {
		return err
	}
	var source *os.File
	var found cow.Directory
	err = owner.WithOpener(m.Config().SharedRoots, func(opener *caller.Opener) (err error) {
		if source, _, err = opener.Open(set.Workspace); err == nil {
			found, err = cow.Identify(source)
		}
		return err
	})
	if source != nil {
		defer source.Close()
	}
	if err != nil {
		return pathError("", fmt.Errorf("the changes are kept, but their workspace cannot be opened: %w", err))
	}
	if found != set.Directory {
		return errdefs.New(errdefs.Conflict, "", "%s is no longer the directory that sandbox %s was given; put that back, or discard the changes", set.Workspace, set.ID)
	}
	access, err := m.changeAccess(source, user)
	if err != nil {
		return err
	}
	defer access.Workspace.Close()
	placement, remove, err := m.placeHelper(owner.UID, cgroup.Limits{})
	if err != nil {
		return err
	}
	defer remove()
	access.CgroupDir, access.CgroupTasks = placement.Dir, placement.Tasks
	return fn(access)
}

// reviewerOf returns the workload's user, less the groups that its owner has lost since.
func reviewerOf(owner caller.Identity, record cow.Record) (harden.Identity, error) {
	user := harden.Identity{UID: record.UID, GID: record.GID, Groups: []int{record.GID}}
	switch {
	case owner.IsRoot() || record.UID == WorkloadID:
		return user, nil
	case record.UID != int(owner.UID):
		return user, errdefs.New(errdefs.PermissionDenied, "", "sandbox %s ran as uid %d, and only an admin may act as that user", record.ID, record.UID)
	}
	user.Groups = []int{int(owner.GID)}
	for _, gid := range owner.Groups {
		user.Groups = append(user.Groups, int(gid))
	}
	if !slices.Contains(user.Groups, user.GID) {
		user.GID = int(owner.GID)
	}
	return user, nil
}

// changeAccess gives a helper the view of source that user has of a grant. Its
// Workspace is the caller's to close.
func (m *Manager) changeAccess(source *os.File, user harden.Identity) (cow.Access, error) {
	tree, err := rootfs.Tree(source, true)
	if err != nil {
		return cow.Access{}, err
	}
	if user.UID == WorkloadID {
		if err := m.mapRoot(tree); err != nil {
			return cow.Access{}, errors.Join(err, tree.Close())
		}
	}
	return cow.Access{Workspace: tree, User: user, Filter: m.filters.init}, nil
}
