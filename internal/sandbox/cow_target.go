package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/cow"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/harden"
)

// toField names the directory that a diff or an apply is given in place of the workspace.
const toField = "to"

// changeTarget is a host directory that a change set is compared with. The zero
// value stands for a workspace that has gone.
type changeTarget struct {
	path     string
	file     *os.File
	identity cow.Directory
}

func (t changeTarget) close() {
	if t.file != nil {
		_ = t.file.Close()
	}
}

// isWorkspaceOf reports whether t is the very directory that set's sandbox was
// given, under whatever name.
func (t changeTarget) isWorkspaceOf(set *changeSet) bool {
	return t.file != nil && t.identity == set.Directory
}

// openTarget opens a directory with the rights that owner has now.
func (m *Manager) openTarget(owner caller.Identity, set *changeSet, path string) (changeTarget, error) {
	t := changeTarget{path: path}
	err := owner.WithOpener(m.Config().SharedRoots, func(opener *caller.Opener) (err error) {
		// An earlier apply may have put a link of the workload's there.
		if info, err := os.Stat(set.Workspace); err == nil && path != set.Workspace {
			opener.Distrust(info)
		}
		var info fs.FileInfo
		if t.file, info, err = opener.Open(path); err != nil {
			return err
		}
		if !info.IsDir() {
			return fmt.Errorf("%s: %w", path, unix.ENOTDIR)
		}
		t.identity, err = cow.Identify(t.file)
		return err
	})
	if err != nil {
		t.close()
		return changeTarget{}, err
	}
	return t, nil
}

// chooseTarget opens to, or else what is at the workspace's path. Only a call
// that writes insists that this is still the workspace.
func (m *Manager) chooseTarget(owner caller.Identity, set *changeSet, to string, writes bool) (changeTarget, error) {
	if to != "" {
		t, err := m.openTarget(owner, set, to)
		if err != nil {
			return t, pathError(toField, err)
		}
		return t, nil
	}
	t, err := m.openTarget(owner, set, set.Workspace)
	switch isGone := errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR); {
	case isGone && !writes:
		return changeTarget{}, nil
	case err != nil:
		return t, pathError(toField, fmt.Errorf("the changes are kept, but their workspace cannot be opened: %w; name a directory for them with `supctl apply %s --to DIR`", err, set.ID))
	case writes && !t.isWorkspaceOf(set):
		t.close()
		return changeTarget{}, errdefs.New(errdefs.Conflict, toField,
			"%s is no longer the directory that sandbox %s was given; to write its changes there or elsewhere, run `supctl apply %[2]s --to DIR`", set.Workspace, set.ID)
	}
	return t, nil
}

// withAccess runs fn with access to a set's own workspace, which it opens afresh.
func (m *Manager) withAccess(owner caller.Identity, set *changeSet, fn func(cow.Access) error) error {
	t, err := m.chooseTarget(owner, set, "", true)
	if err != nil {
		return err
	}
	defer t.close()
	return m.withAccessTo(owner, set, t, fn)
}

// withAccessTo runs fn with what a helper needs in order to compare set with t.
func (m *Manager) withAccessTo(owner caller.Identity, set *changeSet, t changeTarget, fn func(cow.Access) error) error {
	user, err := reviewerOf(owner, set.Record)
	if err != nil {
		return err
	}
	access := cow.Access{User: user, Filter: m.filters.init}
	if t.file != nil {
		if access, err = m.changeAccess(t.file, user); err != nil {
			return err
		}
		defer access.Workspace.Close()
	}
	if !t.isWorkspaceOf(set) {
		access.Other = &t.identity
	}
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
