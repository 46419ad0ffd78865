package files

import (
	"bytes"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

const (
	aclAttribute = "system.posix_acl_access"
	// noACL is an ACL with no entry. To set it removes the one that a new file has from its directory.
	noACL = "\x02\x00\x00\x00"
	// metadataPrefix begins the attributes in which the remote API describes a file's content, and which go with that.
	metadataPrefix = "e2b."
)

// keepAttributes gives a new file those extended attributes of old that it lacks and has room for.
func (w *worker) keepAttributes(fd int, old *node) {
	var info filesmsg.Info
	w.addAttributes(&info, old)
	for _, a := range info.Attributes {
		if !bytes.HasPrefix(a.Name, []byte(metadataPrefix)) {
			_ = unix.Fsetxattr(fd, attributePrefix+string(a.Name), a.Value, unix.XATTR_CREATE)
		}
	}
}

// keepACL gives a new file the ACL of old, or none if that has none, and reports whether it could.
func (w *worker) keepACL(fd int, old *node) bool {
	size, err := unix.Getxattr(w.pathOf(old), aclAttribute, w.buffer[:maxAttributeList])
	switch {
	case errors.Is(err, unix.EOPNOTSUPP):
		return true
	case errors.Is(err, unix.ENODATA):
		err = unix.Fsetxattr(fd, aclAttribute, []byte(noACL), 0)
		// The old file may lie in another layer, or the filesystem may have nothing to remove.
		return err == nil || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.ENODATA)
	}
	return err == nil && unix.Fsetxattr(fd, aclAttribute, w.buffer[:size], 0) == nil
}
