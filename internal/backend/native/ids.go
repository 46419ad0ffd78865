package native

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

// A sandbox whose commands are root has a user namespace. Its uid 0 is the workload's
// user, and its other ids are a block of the host's that it has to itself. Every
// writable tree is fenced: id-mapped so that those other ids can own nothing in it.

const rootField = spec.ImageField + ".root"

// idBlocks has the first id of each block in use. The zero value is ready.
type idBlocks struct{ taken sync.Map }

func (b *idBlocks) take(pool config.Images) (first int, ok bool) {
	for n := range int(pool.RootSandboxes) {
		first = int(pool.FirstID) + n*account.BlockSize
		if _, taken := b.taken.LoadOrStore(first, nil); !taken {
			return first, true
		}
	}
	return 0, false
}

func (b *idBlocks) mark(first int)    { b.taken.Store(first, nil) }
func (b *idBlocks) release(first int) { b.taken.Delete(first) }

// fences says which trees have been fenced.
type fences struct {
	trees []*os.File
	// upperLayer stands for the overlay of a copy-on-write workspace.
	upperLayer bool
}

// reserveIDs takes a block of ids.
func (i *instance) reserveIDs() error {
	pool, user := i.backend.Config().Images, i.Root.Account.User()
	if pool.RootSandboxes == 0 {
		return errdefs.New(errdefs.PolicyConflict, rootField, "the operator does not permit it")
	}
	if slices.ContainsFunc(append(user.Groups, user.UID), pool.Reserves) {
		return errdefs.New(errdefs.HostUnsupported, rootField, "your ids lie among those that the supervisor reserves; the operator must move images.first_id")
	}
	var ok bool
	// A spare has no bucket, and takes nothing from another.
	if i.FirstID, ok = i.backend.idBlocks.take(pool); !ok && i.backend.FreeIDs != nil && i.sandbox.Bucket != nil {
		i.backend.FreeIDs()
		i.FirstID, ok = i.backend.idBlocks.take(pool)
	}
	if !ok {
		return errdefs.New(errdefs.QuotaExceeded, rootField,
			"%d sandboxes have it already; end some, or ask the operator to raise images.root_sandboxes", pool.RootSandboxes)
	}
	return nil
}

func (i *instance) GrantTree(source *os.File, grant spec.Grant) (*os.File, error) {
	mount, err := detached.Tree(source, grant.Writable)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", grant.Source, err)
	}
	if err := i.mapOwners(mount, grant); err != nil {
		return nil, errors.Join(err, mount.Close())
	}
	return mount, nil
}

// mapOwners gives root's files in a grant's tree to a workload that stands in for root.
func (i *instance) mapOwners(mount *os.File, grant spec.Grant) error {
	if i.Root.Account.UID != account.WorkloadID {
		return nil
	}
	if i.FirstID != 0 && grant.Writable {
		// A mount takes one map only, so this one must do both jobs.
		return i.fence(mount, account.WorkloadID, grant.Source)
	}
	switch err := i.backend.RootMap.Apply(mount); {
	case err == nil:
		return nil
	case grant.Writable:
		return errdefs.New(errdefs.HostUnsupported, grant.Field+".source",
			"%s cannot be id-mapped (%w), which a workload needs in order to write as root; give it to another user, or choose one with %w", grant.Source, err, advice.Field("user", ""))
	}
	i.sandbox.Notice("%s cannot be id-mapped, so the workload reads only what any user may read there", grant.Source)
	return nil
}

func (i *instance) UpperLayerMapper() func(*os.File) error {
	if i.FirstID == 0 {
		return nil
	}
	return func(mount *os.File) error {
		i.fences.upperLayer = true
		return i.fence(mount, 0, "the supervisor's state directory")
	}
}

func (i *instance) IDBlock() int { return i.FirstID }

func (i *instance) MapStored(stored idmap.IDs, trees ...*os.File) error {
	user := i.Root.Account.User()
	shown := idmap.IDs{UID: user.UID, GID: user.GID}
	if shown == stored && i.FirstID == 0 || len(trees) == 0 {
		return nil
	}
	userns, err := idmap.ForVolume(stored, shown, i.FirstID)
	if err == nil {
		for _, tree := range trees {
			err = errors.Join(err, detached.MapIDs(tree, userns))
		}
		err = errors.Join(err, userns.Close())
	}
	if err != nil && stored.UID == account.StoredID {
		return errdefs.New(errdefs.HostUnsupported, "", "a sandbox's disk cannot be id-mapped here: %w", err)
	} else if err != nil {
		return errdefs.New(errdefs.HostUnsupported, "spec.volumes", "a volume cannot be id-mapped here (%w), so it serves only the user %d:%d that made it, and no %w",
			err, stored.UID, stored.GID, advice.Field("image.root", ""))
	}
	// A volume needs no fence: the other ids' files stay in it, under ids that no sandbox has.
	i.fences.trees = append(i.fences.trees, trees...)
	return nil
}

// fence keeps the sandbox's other ids from owning anything in a tree, and shows root's files as rootAs's.
func (i *instance) fence(mount *os.File, rootAs int, name string) error {
	userns, err := idmap.Fence(i.FirstID, rootAs)
	if err != nil {
		return explainNoUserNamespace(rootField, err)
	}
	defer userns.Close()
	if err := detached.MapIDs(mount, userns); err != nil {
		return errdefs.New(errdefs.HostUnsupported, rootField,
			"the filesystem of %s cannot be id-mapped (%w), so the sandbox's other users could leave files there; make it read-only, move it, or do without %w", name, err, advice.Field("image.root", ""))
	}
	i.fences.trees = append(i.fences.trees, mount)
	return nil
}

// fenceAll fences every writable tree of a plan, whoever made it.
func (i *instance) fenceAll(mounts []backend.Mount) error {
	for _, m := range mounts {
		isOverlay := i.fences.upperLayer && m.Field == spec.WorkspaceField+".target"
		if m.File == nil || !m.Writable || isOverlay || slices.Contains(i.fences.trees, m.File) {
			continue
		}
		if err := i.fence(m.File, 0, m.Target); err != nil {
			return err
		}
	}
	i.fences = fences{}
	return nil
}

func explainNoUserNamespace(field string, err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM) {
		return errdefs.New(errdefs.HostUnsupported, field,
			"cannot make a user namespace (%w); user.max_user_namespaces must leave room, and the supervisor's own must map the ids from images.first_id on", err)
	}
	return err
}

// checkUserNamespace asks the kernel what commands will run as.
func (i *instance) checkUserNamespace() (err error) {
	if i.UserNamespace, err = procfs.ReadUserNamespace(i.init.ProbeDir()); err != nil {
		return err
	}
	got, user := i.UserNamespace, i.Root.Account.User()
	text := func(ids []syscall.SysProcIDMap) string {
		return strings.NewReplacer("[{", "", "} {", " ", "}]", "").Replace(fmt.Sprint(ids))
	}
	if uids, gids := idmap.RootMaps(user, i.FirstID); got.UIDMap != text(uids) || got.GIDMap != text(gids) {
		return errdefs.New(errdefs.LaunchFailed, rootField, "its user namespace maps uids %q and gids %q", got.UIDMap, got.GIDMap)
	}
	if int(got.UID) != user.UID || int(got.GID) != user.GID || got.Capabilities != initmsg.CapabilitiesOfRoot(&i.Root) {
		return errdefs.New(errdefs.LaunchFailed, rootField, "its commands would run as %d:%d with the capabilities %#x", got.UID, got.GID, got.Capabilities)
	}
	return nil
}
