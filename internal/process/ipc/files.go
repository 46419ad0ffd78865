package ipc

import (
	"os"

	"github.com/cordon/cordon/internal/model/descriptor"
)

// FD is a message field that names one of the descriptors sent with the message.
// The zero FD names none.
type FD = descriptor.FD

// Files are the descriptors of one message. The sender fills the message's FD
// fields with Add, and the receiver looks them up with Get.
type Files []*os.File

// Add appends a file, unless it is nil, and returns the FD that refers to it.
func (f *Files) Add(file *os.File) FD {
	if file == nil {
		return 0
	}
	*f = append(*f, file)
	return FD(len(*f))
}

// Get returns the file that fd names, or nil if no such file was sent.
func (f Files) Get(fd FD) *os.File {
	if fd < 1 || int(fd) > len(f) {
		return nil
	}
	return f[fd-1]
}
