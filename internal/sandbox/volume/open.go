package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"time"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/atomicfile"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

// Notice tells a sandbox's owner of something that is not as asked. %w takes advice.
type Notice func(format string, args ...any)

// spareVolumes is how many volumes a caller may open beyond its bound, with almost no free space, to delete files.
const spareVolumes = 4

// fit returns the size of a volume that is given size, which is at most spec.MaxVolumeBytes.
func fit(size uint64) uint64 { return uint64(ext4.Fit(int64(size))) } //nolint:gosec // It is bounded.

// create makes a volume and opens it. After an error, call remove.
func (s *Store) create(v *volume, m spec.VolumeMount, owner account.User, notice Notice) error {
	if len(s.keys(&v.Owner)) > maxPerCaller {
		return errdefs.New(errdefs.QuotaExceeded, "", "you have %d volumes, which is the most; remove some with %w", maxPerCaller, advice.Call("RemoveVolume", ""))
	}
	if err := errors.Join(s.remove(v), os.MkdirAll(v.dir, 0o700)); err != nil {
		return err
	}
	s.setTenant(v, m.Labels)
	cfg, err := s.host.Config().Disks, disk.Available()
	if !cfg.Enabled {
		err = fmt.Errorf("%w: the operator has turned them off", disk.ErrUnsupported)
	} else if err == nil {
		err = s.mountImage(v, m.SizeBytes, notice)
	}
	if errors.Is(err, disk.ErrUnsupported) {
		if m.SizeBytes != 0 || cfg.Size|cfg.MaxSizePerCaller != 0 || disk.HasImage(v.dir) {
			return errdefs.New(errdefs.HostUnsupported, "", "the volume %s cannot be given a size, since %w", v.Name, err)
		}
		notice("only the supervisor's free space bounds the volume %s, since %w", v.Name, err)
	} else if err != nil {
		return err
	}
	if err := v.save(record{Version: version, Created: time.Now(), UID: owner.UID, GID: owner.GID, Fixed: m.SizeBytes != 0, Labels: m.Labels}); err != nil {
		return err
	}
	return atomicfile.SyncDir(filepath.Dir(v.dir))
}

// open prepares a volume for its first user. asked is the size that it is given, or 0.
func (s *Store) open(v *volume, asked uint64, notice Notice) error {
	if v.unreadable != nil {
		return v.unreadable
	}
	// A crash may have kept the last user from closing it.
	s.warn(v, v.close())
	if disk.HasImage(v.dir) {
		return s.mountImage(v, asked, notice)
	} else if asked != 0 {
		return errdefs.New(errdefs.HostUnsupported, "", "the volume %s was made without a disk, and cannot be given a size; copy its files to a new one", v.Name)
	}
	return nil
}

// mountImage creates or grows the volume's image as far as is needed, reserves its room and mounts it.
func (s *Store) mountImage(v *volume, asked uint64, notice Notice) error {
	m, err := s.host.Pool.Mount(disk.Lasting(v.dir), disk.Request{
		Caller: disk.CallerUnder(v.Owner, v.tenant, s.host.Config), MayExceed: func() bool { return s.countOpen(v.Owner) < spareVolumes },
		Fixed: v.Fixed, Asked: int64(asked), Ceiling: int64(s.host.Config().Disks.Size), //nolint:gosec // The spec and the config bound them.
	})
	v.mount = m.Mount
	switch full, isFull := errors.AsType[*disk.NoRoomError](err); {
	case isFull:
		return errdefs.New(errdefs.QuotaExceeded, "", "there is no room for the volume %s, which needs %s more while it is in use: you may take %s more of the supervisor's state directory; "+
			"end some sandboxes, remove volumes with %w, or ask the operator about disks.max_size_per_caller",
			v.Name, disk.FormatSize(full.Needed), disk.FormatSize(full.Left), advice.Call("RemoveVolume", ""))
	case errors.Is(err, disk.ErrUnsupported) && v.Version != 0:
		return errdefs.New(errdefs.HostUnsupported, "", "the volume %s is on a disk, but %w", v.Name, err)
	case err == nil && m.Short:
		notice("the volume %s has only %s free for now, since room is short in the supervisor's state directory", v.Name, disk.FormatSize(m.Free))
	}
	return err
}

// filesParent returns the directory that holds filesName, in a volume that is open.
func (v *volume) filesParent() string {
	if v.mount != nil {
		return disk.Lasting(v.dir).Files(v.mount)
	}
	return v.dir
}

// makeFiles makes the directory that sandboxes are shown, unless it is there. It is not synced, so
// every use calls this.
func (v *volume) makeFiles() error {
	files := filepath.Join(v.filesParent(), filesName)
	if _, err := os.Lstat(files); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// It gets its name last, so that a crash cannot leave it root's.
	fresh := files + ".new"
	if err := errors.Join(os.MkdirAll(fresh, 0o700), os.Chmod(fresh, 0o755), os.Chown(fresh, v.UID, v.GID)); err != nil { //nolint:gosec // The directory above is closed.
		return err
	}
	return os.Rename(fresh, files)
}

// update records the labels that a launch gives, and that it gives a size.
func (v *volume) update(m spec.VolumeMount) error {
	r := v.record
	if r.Fixed = r.Fixed || m.SizeBytes != 0; len(m.Labels) > 0 {
		r.Labels = m.Labels
	}
	if r.Fixed == v.Fixed && maps.Equal(r.Labels, v.Labels) {
		return nil
	}
	return v.save(r)
}

// close removes the placeholders from a volume that has no user, and shrinks its image.
func (v *volume) close() (err error) {
	if disk.IsShrunk(v.dir) {
		return nil
	}
	if err := v.remount(); err != nil {
		return err
	}
	removePlaceholders(filepath.Join(v.filesParent(), filesName), v.MountPoints)
	if v.mount != nil {
		err = disk.Lasting(v.dir).Shrink(v.mount)
	}
	v.mount, v.inUse = nil, nil
	return err
}

// remount mounts the volume's image as an earlier supervisor has left it, unless it is mounted or there is none.
func (v *volume) remount() (err error) {
	if v.mount == nil && disk.HasImage(v.dir) {
		v.mount, err = disk.Lasting(v.dir).Remount()
	}
	return err
}

// tree returns a detached mount of the files of a volume that is open.
func (v *volume) tree(writable bool) (*os.File, error) {
	// This works for a plain directory, and from Linux 6.15 on for an image. It needs no further mount.
	if tree, err := detached.TreeAt(filepath.Join(v.filesParent(), filesName), writable); err == nil {
		return tree, nil
	}
	return disk.Tree(v.dir, filesName, func(files *os.File) (*os.File, error) { return detached.Tree(files, writable) })
}
