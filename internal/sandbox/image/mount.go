package image

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
)

// Mount returns a detached, read-only mount of each of the image's layers, topmost first. Their files belong to uid and gid.
func (l *Lease) Mount(uid, gid int) ([]*os.File, error) {
	tree, err := detached.TreeAt(l.Dir, false)
	if err != nil {
		return nil, err
	}
	stored, err := ownerOf(tree)
	if wanted := (idmap.IDs{UID: uid, GID: gid}); err == nil && stored != wanted {
		err = remap(tree, stored, wanted)
	}
	if errors.Is(err, unix.EINVAL) {
		err = errdefs.New(errdefs.HostUnsupported, spec.ImageField,
			"the image was unpacked for %d:%d, and the filesystem of the supervisor's state directory cannot id-map it for %d:%d", stored.UID, stored.GID, uid, gid)
	}
	if err != nil {
		_ = tree.Close()
		return nil, err
	}
	return []*os.File{tree}, nil
}

func ownerOf(file *os.File) (idmap.IDs, error) {
	info, err := file.Stat()
	if err != nil {
		return idmap.IDs{}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	return idmap.IDs{UID: int(stat.Uid), GID: int(stat.Gid)}, nil
}

// remap shows one owner's files in a tree as another's.
func remap(tree *os.File, from, to idmap.IDs) error {
	userns, err := idmap.Single(from, to)
	if err != nil {
		return fmt.Errorf("make a user namespace: %w", err)
	}
	defer userns.Close()
	return detached.MapIDs(tree, userns)
}
