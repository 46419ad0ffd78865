// Package fileacl carries a file's ACL over to the file that replaces it. It needs no privilege.
//
// The group bits of a file with an ACL are its mask. On a copy without the ACL they would be the rights of
// the file's group, which may have had none.
package fileacl

import (
	"errors"

	"golang.org/x/sys/unix"
)

const attribute = "system.posix_acl_access"

// An ACL is the kernel's encoding of one. It is empty for a file that has none.
type ACL string

// Of returns the ACL of the file at a path.
func Of(path string) (ACL, error) {
	size, err := unix.Getxattr(path, attribute, nil)
	encoded := make([]byte, max(size, 0))
	if err == nil {
		size, err = unix.Getxattr(path, attribute, encoded)
	}
	switch {
	case isNone(err):
		return "", nil
	case err != nil:
		return "", err
	}
	return ACL(encoded[:min(size, len(encoded))]), nil
}

func isNone(err error) bool { return errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EOPNOTSUPP) }

// Give gives a new file the ACL, in place of any that it has from its directory, and reports whether it
// could. If not, only the owner's bits of the old mode are safe.
func (a ACL) Give(fd int) bool {
	if a != "" {
		return unix.Fsetxattr(fd, attribute, []byte(a), 0) == nil
	}
	const noEntry = "\x02\x00\x00\x00"
	err := unix.Fsetxattr(fd, attribute, []byte(noEntry), 0)
	return err == nil || isNone(err)
}

// Copy is Of and Give.
func Copy(to int, from string) bool {
	acl, err := Of(from)
	return err == nil && acl.Give(to)
}
