package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/idmap"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

const rootField = spec.ImageField + ".root"

// rootParts are those of a sandbox whose commands are root.
type rootParts struct {
	// first starts the block of host ids that the sandbox has to itself.
	first int
	// fenced are the trees that are closed to that block.
	fenced []*os.File
	// changesFenced says the same of a copy-on-write workspace's upper layer.
	changesFenced bool
	// witnessed is what the kernel said of a process that init started as it
	// starts commands. A namespace's maps cannot change once they are written.
	witnessed procfs.UserNamespace
}

// idBlocks has the first id of each block in use. The zero value is ready.
type idBlocks struct{ taken sync.Map }

func (i *idBlocks) take(pool config.Images) (first int, ok bool) {
	for n := range int(pool.RootSandboxes) {
		first = int(pool.FirstID) + n*idmap.BlockSize
		if _, taken := i.taken.LoadOrStore(first, nil); !taken {
			return first, true
		}
	}
	return 0, false
}

// prepareRoot reserves the sandbox's ids.
func (b *builder) prepareRoot() error {
	pool, user := b.cfg.Images, identityOf(b.root.Account)
	if pool.RootSandboxes == 0 {
		return errdefs.New(errdefs.PolicyConflict, rootField, "the operator does not permit it")
	}
	if slices.ContainsFunc(append(user.Groups, user.UID), pool.Reserves) {
		return errdefs.New(errdefs.HostUnsupported, rootField, "your ids lie among those that the supervisor reserves; the operator must move images.first_id")
	}
	first, ok := b.manager.images.blocks.take(pool)
	if !ok {
		return errdefs.New(errdefs.QuotaExceeded, rootField,
			"%d sandboxes have it already; end some, or ask the operator to raise images.root_sandboxes", pool.RootSandboxes)
	}
	b.holdIDs(first)
	return nil
}

func (b *builder) holdIDs(first int) {
	b.undo.push("release the ids", func(context.Context) error { b.manager.images.blocks.taken.Delete(first); return nil })
	b.image.root = &rootParts{first: first}
}

// fence keeps the sandbox's other ids from owning anything in a tree.
func (b *builder) fence(tree *os.File, rootAs int, name string) error {
	root := b.image.root
	userns, err := idmap.Fence(root.first, rootAs)
	if err != nil {
		return errNoUserNamespace(err)
	}
	defer userns.Close()
	if err := rootfs.MapIDs(tree, userns); err != nil {
		return errdefs.New(errdefs.HostUnsupported, rootField,
			"the filesystem of %s cannot be id-mapped (%w), so the sandbox's other users could leave files there; make it read-only, move it, or do without --root", name, err)
	}
	root.fenced = append(root.fenced, tree)
	return nil
}

// changesFence returns what fences the mount that holds a copy-on-write
// workspace's changes, or nil if nothing needs to. An overlay itself takes no id map.
func (b *builder) changesFence() func(tree *os.File) error {
	if b.image.root == nil {
		return nil
	}
	return func(tree *os.File) error {
		b.image.root.changesFenced = true
		return b.fence(tree, 0, "the supervisor's state directory")
	}
}

// fenceMounts covers every writable tree, whichever step planned it.
func (b *builder) fenceMounts() error {
	root := b.image.root
	if root == nil {
		return nil
	}
	for _, m := range b.planned {
		isOverlay := root.changesFenced && m.Field == spec.WorkspaceField+".target"
		if m.tree == nil || !m.Writable || isOverlay || slices.Contains(root.fenced, m.tree) {
			continue
		}
		if err := b.fence(m.tree, 0, m.Target); err != nil {
			return err
		}
	}
	return nil
}

// addUserNamespace completes the set-up of an init whose commands are root.
func (b *builder) addUserNamespace(setup *initmsg.Setup) error {
	first, filters := b.image.root.first, &b.manager.images.filters
	user := identityOf(b.root.Account)
	userns, err := idmap.ForRoot(idmap.IDs{UID: user.UID, GID: user.GID}, first)
	if err != nil {
		return errNoUserNamespace(err)
	}
	setup.UserNamespace, setup.RealUID = b.forInit.Add(userns), first
	setup.Filter, setup.CommandFilter = filters.rootInit, filters.rootCommand
	return nil
}

func errNoUserNamespace(err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM) {
		return errdefs.New(errdefs.HostUnsupported, rootField,
			"cannot make a user namespace (%w); user.max_user_namespaces must leave room, and the supervisor's own must map the ids from images.first_id on", err)
	}
	return err
}

// checkRoot asks the kernel what commands will run as.
func (b *builder) checkRoot() (err error) {
	root := b.image.root
	if root == nil {
		return nil
	}
	if root.witnessed, err = procfs.ReadUserNamespace(b.init.Probe()); err != nil {
		return err
	}
	got, user := root.witnessed, identityOf(b.root.Account)
	mapOf := func(id int) string { return fmt.Sprint(0, id, 1, 1, root.first+1, idmap.BlockSize-1) }
	if got.UIDMap != mapOf(user.UID) || got.GIDMap != mapOf(user.GID) || got.SetGroups {
		return errdefs.New(errdefs.LaunchFailed, rootField, "its user namespace maps uids %q and gids %q, with setgroups %v", got.UIDMap, got.GIDMap, got.SetGroups)
	}
	if int(got.UID) != user.UID || int(got.GID) != user.GID || got.Capabilities != initmsg.RootCapabilities {
		return errdefs.New(errdefs.LaunchFailed, rootField, "its commands would run as %d:%d with the capabilities %#x", got.UID, got.GID, got.Capabilities)
	}
	return nil
}
