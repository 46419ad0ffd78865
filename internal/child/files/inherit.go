package files

import (
	"bytes"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

// metadataPrefix begins the attributes in which the remote API describes a file's content, and which go with that.
const metadataPrefix = "e2b."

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
