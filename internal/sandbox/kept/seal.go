package kept

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/mounts"
	"github.com/cordon/cordon/internal/process/osthread"
	"github.com/cordon/cordon/internal/sandbox/disk"
)

// seal turns the copy of a disk, a snapshot's top layer, into one that can lie beneath others.
func (s *Snapshot) seal(ctx context.Context) error {
	path := s.layer(s.Base.Layers - 1)
	image, err := disk.OpenImage(path)
	if err != nil {
		return err
	}
	defer image.Close()
	// The mount also frees the files that had been deleted and were still open.
	mount, err := image.Mount()
	if err != nil {
		return err
	}
	err = errors.Join(disk.DropBallast(mount), prepare(mount))
	if err == nil {
		err = s.settleLinks(ctx, mount)
	}
	if err := errors.Join(err, mount.Close()); err != nil {
		return err
	}
	return errors.Join(image.AwaitUnmount(), os.Chmod(path, 0o400))
}

// stamp tells a file from almost every other.
type stamp struct {
	size     int64
	modified unix.Timespec
}

// settleLinks makes the changes to lower files with several names last. The overlay has put each such
// file in its index, and under only those names by which it was changed. A lower layer's index is
// not read, so the other names must be copied up too.
func (s *Snapshot) settleLinks(ctx context.Context, top *os.File) error {
	index, indexed := disk.Within(top, rootplan.WorkDir+"/index"), map[stamp]bool{}
	err := eachEntry(index, func(_ string, stat unix.Stat_t) error {
		indexed[stamp{stat.Size, stat.Mtim}] = true
		return nil
	})
	if len(indexed) == 0 || err != nil {
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	}
	lower, err := s.lowerTrees(s.Base.Layers - 1)
	defer ipc.CloseAll(lower)
	if err != nil {
		return err
	}
	return s.inOverlay(lower, s.Base.Layers-1, top, func(merged string) error {
		if err := os.Chdir(merged); err != nil {
			return err
		}
		err := walk(ctx, func(name string, stat unix.Stat_t) error {
			if !indexed[stamp{stat.Size, stat.Mtim}] {
				return nil
			}
			return unix.UtimesNanoAt(unix.AT_FDCWD, name, []unix.Timespec{stat.Atim, stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
		})
		if err != nil {
			return fmt.Errorf("copy hard links up: %w", err)
		}
		// Each entry would count as one more link.
		return os.RemoveAll(index)
	})
}

// walk calls visit for all but the directories beneath the current one, in which it ends. It
// follows no link, and holds no descriptor while it descends. Nothing else may change the tree.
func walk(ctx context.Context, visit func(name string, stat unix.Stat_t) error) error {
	const up = ".."
	for pending := []string{"."}; len(pending) > 0; {
		next := pending[len(pending)-1]
		pending = pending[:len(pending)-1]
		if err := errors.Join(context.Cause(ctx), os.Chdir(next)); err != nil {
			return err
		} else if next == up {
			continue
		} else if next != "." {
			pending = append(pending, up)
		}
		err := eachEntry(".", func(name string, stat unix.Stat_t) error {
			if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
				pending = append(pending, name)
				return nil
			}
			return visit(name, stat)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func eachEntry(path string, visit func(name string, stat unix.Stat_t) error) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	for {
		names, err := dir.Readdirnames(1024)
		for _, name := range names {
			var stat unix.Stat_t
			if err := unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW); errors.Is(err, unix.ENOENT) {
				continue // An overlay may list a whiteout.
			} else if err != nil {
				return err
			}
			if err := visit(name, stat); err != nil {
				return err
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// lowerTrees returns detached mounts of the snapshot's first n layers and then of its image's, topmost first, with the stored ids.
func (s *Snapshot) lowerTrees(n int) ([]*os.File, error) {
	trees, err := s.mountLayers(n)
	if err != nil || s.Base.Digest == "" {
		return trees, err
	}
	// The snapshot's own lease may end at any time.
	image := directory{store: s.store, holder: &holder{owner: s.owner}}
	if err := image.hold(s.Base.Digest); err != nil {
		return trees, err
	}
	defer image.lease.Release()
	layers, err := image.lease.MountStored(s.Base.Image != nil && s.Base.Image.Root)
	return slices.Concat(trees, layers), err
}

// inOverlay runs fn on a thread with a mount namespace and a current directory of its own. merged
// is an overlay of lower, whose first n are disks. It is read-only unless top is a disk to take its changes.
func (s *Snapshot) inOverlay(lower []*os.File, n int, top *os.File, fn func(merged string) error) error {
	return osthread.Do(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		const empty, merged = "empty", "merged"
		scratch := s.store.stateDir
		if err := errors.Join(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""), unix.Mount("cordon", scratch, "tmpfs", 0, "mode=700")); err != nil {
			return os.NewSyscallError("mount", err)
		}
		err := errors.Join(os.Chdir(scratch), os.Mkdir(empty, 0o755), os.Mkdir(merged, 0o700))
		attach := func(name string, tree *os.File) string {
			err = errors.Join(err, os.Mkdir(name, 0o700), unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, name, unix.MOVE_MOUNT_F_EMPTY_PATH))
			return name
		}
		var layers []string
		for i, tree := range lower {
			if layers = append(layers, attach(fmt.Sprint(i), tree)); i < n {
				layers[i] += "/" + rootplan.UpperDir
			}
		}
		// An overlay needs two layers.
		options := "lowerdir=" + strings.Join(append(layers, empty), ":") + ","
		if top == nil {
			options += "redirect_dir=follow,xino=on"
		} else {
			options += rootplan.OverlayOptions(attach("top", top) + "/")
		}
		if err == nil {
			err = os.NewSyscallError("mount an overlay", unix.Mount("cordon", merged, "overlay", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, options))
		}
		if err != nil {
			return err
		}
		return fn(merged)
	})
}

// tree returns a detached, read-only mount of all the snapshot's files, with the stored ids.
func (s *Snapshot) tree() (tree *os.File, err error) {
	lower, err := s.lowerTrees(s.Base.Layers)
	defer ipc.CloseAll(lower)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, notFound(s.Name)
	} else if err != nil {
		return nil, err
	}
	err = s.inOverlay(lower, s.Base.Layers, nil, func(merged string) (err error) {
		tree, err = mounts.Clone(unix.AT_FDCWD, merged, mounts.Restrictions(false))
		return err
	})
	return tree, err
}
