package rootfs

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/redact"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/hostsettings"
	"github.com/cordon/cordon/internal/process/mounts"
)

const (
	// copiesDir holds the copies of settings files until each is in its place.
	copiesDir = rootplan.RunDir + "/settings"
	// maxCopiesBytes bounds all the copies together.
	maxCopiesBytes = 32 << 20
	aclAttribute   = "system.posix_acl_access"
)

// redactSettings covers each of the host's settings files that has a credential with a copy
// that has none. It runs in the new root, where a name leads to what the workload would read.
// It reads the files as root: a spare's user is not known yet, and may be able to read a restricted file.
func redactSettings(plan rootplan.Plan) error {
	if plan.Image != nil {
		return nil
	}
	r := redactor{overlaid: map[string]bool{}}
	for _, file := range hostsettings.Files() {
		if err := r.redact(file); err != nil {
			return fmt.Errorf("%s: %w", file.Name, err)
		}
	}
	if r.copies == 0 {
		return nil
	}
	// Remove the copies' second paths, which would bypass the permissions of the directories above the originals.
	return errors.Join(unix.Unmount(copiesDir, unix.MNT_DETACH), os.Remove(copiesDir))
}

type redactor struct {
	copies int
	// overlaid are the directories that overlayParent has dealt with.
	overlaid map[string]bool
}

func (r *redactor) redact(file hostsettings.File) error {
	// O_NONBLOCK, or a FIFO would block. Most errors are ignored: what root cannot open, the workload cannot either.
	fd, err := unix.Open(file.Name, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	switch {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ENOMEM), errors.Is(err, unix.EIO):
		return err
	case err != nil:
		return nil
	}
	original := os.NewFile(uintptr(fd), file.Name)
	defer original.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Uid == 0 && stat.Mode&0o044 == 0 {
		return err // A file that only root can read needs no copy, since no workload is uid 0.
	}
	text, err := io.ReadAll(io.LimitReader(original, hostsettings.MaxBytes+1))
	if err != nil {
		return err
	}
	var kept string
	// A file over the limit is shown empty.
	if len(text) <= hostsettings.MaxBytes {
		kept = redact.Omit(file.Format, string(text))
	}
	if len(kept) == len(text) {
		return nil
	}
	copied, err := r.write(kept, fd, stat)
	if err != nil {
		return err
	}
	name, err := os.Readlink("/proc/self/fd/" + strconv.Itoa(fd))
	if err != nil {
		return err
	}
	if err := r.overlayParent(name); err != nil {
		return err
	}
	target, err := openWithoutLinks(name)
	if errors.Is(err, unix.ENOENT) {
		return nil // The host has removed it meanwhile.
	}
	if err != nil {
		return err
	}
	defer unix.Close(target)
	return bindOnto(unix.AT_FDCWD, copied, target, mounts.Restrictions(false))
}

// write makes a copy with the original's owner, mode and ACL, and returns the copy's path.
func (r *redactor) write(text string, original int, stat unix.Stat_t) (string, error) {
	if r.copies == 0 {
		options := fmt.Sprint("mode=700,size=", maxCopiesBytes)
		if err := errors.Join(os.Mkdir(copiesDir, 0o700), unix.Mount("cordon", copiesDir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options)); err != nil {
			return "", err
		}
	}
	r.copies++
	name := fmt.Sprint(copiesDir, "/", r.copies)
	if err := os.WriteFile(name, []byte(text), 0); err != nil {
		return "", err
	}
	mode := stat.Mode & 0o777
	acl := make([]byte, 1<<16)
	size, err := unix.Fgetxattr(original, aclAttribute, acl)
	switch {
	case errors.Is(err, unix.ENODATA), errors.Is(err, unix.EOPNOTSUPP):
	case err != nil || unix.Setxattr(name, aclAttribute, acl[:size], 0) != nil:
		mode &= 0o700 // The ACL that could not be copied may have denied somebody access.
	}
	if err := unix.Chmod(name, mode); err != nil {
		return "", err
	}
	// The chown fails if the owner is not mapped in this user namespace. Then only a public file stays readable.
	if unix.Chown(name, int(stat.Uid), int(stat.Gid)) != nil && mode&0o044 != 0o044 {
		return name, unix.Chmod(name, 0)
	}
	return name, nil
}

// overlayParent mounts an overlay on the directory of a file in /usr. Otherwise the kernel would
// unmount the redacted copy when the host renames a new file into place. /etc and /opt are overlays already.
func (r *redactor) overlayParent(name string) error {
	dir := path.Dir(name)
	if !strings.HasPrefix(dir, "/usr/") || r.overlaid[dir] {
		return nil
	}
	r.overlaid[dir] = true
	// Skip a directory that has mounts beneath it, which an overlay would hide.
	if table, err := os.ReadFile(mounts.Table); err != nil || strings.Contains(string(table), " "+dir+"/") {
		return err
	}
	fd, err := openWithoutLinks(dir)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	_ = overlayOnto(rootplan.RunDir, fd, fd) // Not every filesystem can be overlaid, and the cover works without.
	return unix.Chdir("/")
}

func openWithoutLinks(name string) (int, error) {
	return unix.Openat2(unix.AT_FDCWD, name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
}
