package image

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// Mount returns a detached, read-only mount of each of the image's layers, topmost first. What the
// image's root owns is user's, and what its user N owns is first + N's. With a first of 0, everything is user's.
func (l *Lease) Mount(user idmap.IDs, first int) (trees []*os.File, err error) {
	if l.isDamaged() {
		return nil, errdefs.New(errdefs.ImageUnavailable, spec.ImageField, "the record of the stored image is damaged; run %w", advice.Call("PruneImages", ""))
	}
	for _, dir := range l.dirs(first == 0) {
		var tree *os.File
		if tree, err = detached.TreeAt(dir, false); err != nil {
			break
		}
		trees = append(trees, tree)
	}
	if err == nil {
		err = l.mapOwners(trees, user, first)
	}
	if err != nil {
		ipc.CloseAll(trees)
		return nil, err
	}
	return trees, nil
}

// MountStored is Mount with the stored ids. Unless hasUsers, everything has the first of them.
func (l *Lease) MountStored(hasUsers bool) ([]*os.File, error) {
	if hasUsers {
		return l.Mount(storedRoot, account.StoredID)
	}
	return l.Mount(storedRoot, 0)
}

// SnapshotLabel marks an image that holds a snapshot. Its value is the version of that format.
const SnapshotLabel = unpackmsg.LabelPrefix + "snapshot.version"

var storedRoot = idmap.IDs{UID: account.StoredID, GID: account.StoredID}

// HasOwners reports whether the image was stored with its owners and setuid bits.
func (i *Image) HasOwners() bool { return !i.isFirstFormat && !i.Plain }

// dirs returns the directories to stack, topmost first.
func (l *Lease) dirs(plain bool) (dirs []string) {
	if l.isFirstFormat {
		return []string{filepath.Join(l.store.path(&l.Image), "rootfs")}
	}
	// A snapshot's modes are the sandbox's own choice.
	plain = plain && l.Config.Labels[SnapshotLabel] == ""
	for _, layer := range slices.Backward(l.Layers) {
		dir := l.store.layerPath(l.Owner, layer.ID)
		if plain && layer.CopiedBytes > 0 {
			dirs = append(dirs, filepath.Join(dir, unpackmsg.PlainDir))
		}
		dirs = append(dirs, filepath.Join(dir, unpackmsg.FilesDir))
	}
	return dirs
}

func (l *Lease) mapOwners(trees []*os.File, user idmap.IDs, first int) (err error) {
	stored := storedRoot
	if !l.HasOwners() {
		if stored, err = ownerOf(trees[0]); err != nil {
			return err
		}
	}
	var userns *os.File
	switch {
	case stored == user && (!l.HasOwners() || first == 0 || first == account.StoredID):
		return nil
	case l.HasOwners():
		userns, err = idmap.ForLayers(user, first)
	default:
		userns, err = idmap.Single(stored, user)
	}
	if err != nil {
		return fmt.Errorf("make a user namespace: %w", err)
	}
	defer userns.Close()
	for _, tree := range trees {
		if err := detached.MapIDs(tree, userns); errors.Is(err, unix.EINVAL) {
			return errdefs.New(errdefs.HostUnsupported, spec.ImageField,
				"the image was unpacked for %d:%d, and the filesystem of the supervisor's state directory cannot id-map it for %d:%d", stored.UID, stored.GID, user.UID, user.GID)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func ownerOf(file *os.File) (idmap.IDs, error) {
	info, err := file.Stat()
	if err != nil {
		return idmap.IDs{}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	return idmap.IDs{UID: int(stat.Uid), GID: int(stat.Gid)}, nil
}

// canMapIDs reports whether the host has user namespaces with the stored ids, and the store id-mapped mounts.
func (s *Store) canMapIDs() (bool, error) {
	if s.mapsIDs.Load() {
		return true, nil
	}
	tree, err := detached.TreeAt(s.tmp(), false)
	if err != nil {
		return false, err
	}
	defer tree.Close()
	userns, err := idmap.Probe()
	if err == nil {
		err = errors.Join(detached.MapIDs(tree, userns), userns.Close())
	}
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSPC) {
		return false, nil
	}
	s.mapsIDs.Store(err == nil)
	return err == nil, err
}
