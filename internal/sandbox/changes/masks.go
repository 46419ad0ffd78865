package changes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/maskmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/mounts"
	"github.com/cordon/cordon/internal/process/reexec"
)

// The bounds on one overlay's masks, which are in the supervisor's memory.
const (
	maxMasks         = 4096
	maxMaskPathBytes = 256 << 10
	maxMaskTextBytes = 16 << 20
	maxMaskInodes    = 4 * maxMasks
)

// maskDir is where the masks are mounted while the overlay is made.
const maskDir = "masks"

// Masking asks for a layer above the workspace that takes the place of its secrets, so that
// no name in the overlay leads to them, whatever is mounted or renamed there.
type Masking struct {
	Wanted bool
	// RefuseTwins is for a kernel that knows files by their inode numbers alone.
	RefuseTwins bool
	// Target is the workspace's path in the sandbox, and Hidden are the sandbox's hidden paths.
	Target string
	Hidden []string
	// Redact replaces the owner's secrets in a text.
	Redact func([]byte) ([]byte, error)
}

// findMasks has a helper search the whole workspace, if masks are wanted.
func (st *Store) findMasks(ctx context.Context, user account.User, o Overlay) (masks []maskmsg.Mask, err error) {
	if !o.Masking.Wanted {
		return nil, nil
	}
	tree, err := st.treeFor(user, o.Source)
	if err != nil {
		return nil, err
	}
	defer tree.Close()
	placement, err := o.SurveyCgroup()
	if err != nil {
		return nil, err
	}
	defer placement.Close()
	var files ipc.Files
	req := maskmsg.Request{User: user, Filter: st.host.Filter, Workspace: files.Add(tree), RefuseTwins: o.Masking.RefuseTwins}
	for _, name := range o.Masking.Hidden {
		if inner, ok := strings.CutPrefix(name, o.Masking.Target+"/"); ok {
			req.Hidden = append(req.Hidden, inner)
		}
	}
	helper := reexec.Helper{Role: maskmsg.Role, Options: reexec.Options{
		CgroupDir: placement.Dir, CgroupTasks: placement.Tasks, Limits: ipc.Limits{Bytes: maskmsg.MaxBytes},
	}}
	var pathBytes, textBytes int
	err = reexec.Call(ctx, helper, req, files, func(r *maskmsg.Reply, send reexec.Send) (bool, error) {
		switch {
		case r.Error != "":
			return true, fmt.Errorf("search the workspace for secrets: %.1000q", r.Error)
		case r.Twins != nil:
			return true, errdefs.New(errdefs.InvalidArgument, spec.WorkspaceField, "%.300q and %.300q have one inode number on two filesystems, and gVisor would take them for one file; "+
				"hide the directory of one, or choose a workspace with no btrfs subvolume in it and on no overlay that lacks xino", r.Twins[0], r.Twins[1])
		case r.Redact != nil:
			text, err := o.Masking.Redact(r.Redact)
			if err != nil {
				return true, err
			}
			return false, send(maskmsg.Redacted{Text: text})
		case r.Mask == nil:
			return true, nil
		}
		if name := "/" + string(r.Mask.Path); name == "/" || path.Clean(name) != name {
			return true, fmt.Errorf("%s: %w", maskmsg.Role, ipc.ErrProtocol)
		}
		masks, pathBytes, textBytes = append(masks, *r.Mask), pathBytes+len(r.Mask.Path), textBytes+len(r.Mask.Text)
		if len(masks) > maxMasks || pathBytes > maxMaskPathBytes || textBytes > maxMaskTextBytes {
			return true, errdefs.New(errdefs.QuotaExceeded, spec.WorkspaceField,
				"the workspace has more than %d names or %d MiB of files with secrets; hide the directories that hold them", maxMasks, maxMaskTextBytes>>20)
		}
		return false, nil
	})
	return masks, err
}

// mountMasks mounts a tmpfs with the masks at maskDir. The workspace must be at lowerDir.
func mountMasks(masks []maskmsg.Mask) error {
	layer, err := mounts.New("tmpfs", mounts.Restrictions(true), "mode=700", fmt.Sprint("size=", 2*maxMaskTextBytes), fmt.Sprint("nr_inodes=", maxMaskInodes))
	if err != nil {
		return err
	}
	defer layer.Close()
	if err := os.Mkdir(maskDir, 0o700); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	if err := unix.MoveMount(int(layer.Fd()), "", unix.AT_FDCWD, maskDir, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return os.NewSyscallError("move_mount", err)
	}
	for _, m := range masks {
		if err := writeMask(m); err != nil {
			return fmt.Errorf("mask %q: %w", m.Path, err)
		}
	}
	return nil
}

// unmountMasks undoes mountMasks. An overlay keeps its layers without it.
func unmountMasks() {
	// What is left is an empty directory, which goes with the set.
	_, _ = unix.Unmount(maskDir, unix.MNT_DETACH), unix.Rmdir(maskDir)
}

func writeMask(m maskmsg.Mask) error {
	for i, c := range m.Path {
		if c != '/' {
			continue
		}
		if err := copyDir(string(m.Path[:i])); err != nil {
			return err
		}
	}
	name := maskDir + "/" + string(m.Path)
	if m.Absent {
		return unix.Mknod(name, unix.S_IFCHR, 0) // The overlay's mark for a deleted file.
	}
	return errors.Join(os.WriteFile(name, m.Text, 0), os.Chmod(name, os.FileMode(m.Mode).Perm()))
}

// copyDir makes a directory among the masks, unless it is there. The overlay shows its owner and
// permissions in place of the workspace's, so they must be the same.
func copyDir(name string) error {
	if err := unix.Mkdir(maskDir+"/"+name, 0o700); errors.Is(err, unix.EEXIST) {
		return nil
	} else if err != nil {
		return err
	}
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	original, err := unix.Openat2(unix.AT_FDCWD, lowerDir+"/"+name, &how)
	if err != nil {
		return err
	}
	defer unix.Close(original)
	return copyAccess("/proc/thread-self/fd/"+strconv.Itoa(original), maskDir+"/"+name)
}
