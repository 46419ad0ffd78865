// Package imagefs has what the helpers for images share: how they give up root, and how they read
// a directory tree. Once confined they have an empty root, so every tree comes as a descriptor.
package imagefs

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/harden"
)

// Confine gives up root, in a root directory that holds only files. It must run on the process's
// first thread, which is the only one to keep c's capabilities.
func Confine(c unpackmsg.Confinement, files map[string][]byte) error {
	if c.Capabilities != 0 {
		c.User = account.User{UID: account.Nobody, GID: account.Nobody}
	}
	return harden.Confine(harden.Confinement{User: c.User, Keep: c.Capabilities, Root: harden.EmptyRoot{Files: files}.Enter, Filter: c.Filter})
}

// RootAt returns dir as an os.Root. It makes dir the working directory to do so, as
// there is no /proc to name a descriptor by.
func RootAt(dir *os.File) (*os.Root, error) {
	if err := dir.Chdir(); err != nil {
		return nil, fmt.Errorf("enter it: %w", errors.Unwrap(err))
	}
	// Closing a detached mount's last descriptor unmounts its submounts, so a copy
	// stays open for the life of the process.
	if _, err := unix.FcntlInt(dir.Fd(), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		return nil, err
	}
	return os.OpenRoot(".")
}

// Names returns the sorted names in a directory.
func Names(root *os.Root, dir string) ([]string, error) {
	file, err := root.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	names, err := file.Readdirnames(0)
	slices.Sort(names)
	return names, err
}

// CapabilityXattr holds a program's file capabilities.
const CapabilityXattr = "security.capability"

// IsKept reports whether an extended attribute belongs to an image. The others are the host's, such
// as security labels and those that steer overlayfs.
func IsKept(name string) bool {
	return strings.HasPrefix(name, "user.") || name == CapabilityXattr || name == "system.posix_acl_access" || name == "system.posix_acl_default"
}

// Xattrs returns those of a file's extended attributes that are kept.
func Xattrs(file *os.File) (map[string]string, error) {
	fd := int(file.Fd())
	read := func(call func([]byte) (int, error)) (string, error) {
		size, err := call(nil)
		if err != nil || size == 0 {
			return "", err
		}
		value := make([]byte, size)
		size, err = call(value)
		return string(value[:max(0, size)]), err
	}
	names, err := read(func(p []byte) (int, error) { return unix.Flistxattr(fd, p) })
	if err != nil && !errors.Is(err, unix.ENOTSUP) {
		return nil, os.NewSyscallError("listxattr", err)
	}
	xattrs := map[string]string{}
	for name := range strings.SplitSeq(names, "\x00") {
		if !IsKept(name) {
			continue
		}
		// EOVERFLOW is for capabilities that apply only in another user namespace.
		if value, err := read(func(p []byte) (int, error) { return unix.Fgetxattr(fd, name, p) }); err == nil {
			xattrs[name] = value
		} else if !errors.Is(err, unix.EOVERFLOW) {
			return nil, fmt.Errorf("read %.200q: %w", name, err)
		}
	}
	return xattrs, nil
}
