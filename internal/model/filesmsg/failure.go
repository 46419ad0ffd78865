package filesmsg

import "golang.org/x/sys/unix"

// Refusal is a cause of failure that no errno states clearly.
type Refusal uint8

// The refusals.
const (
	ErrSpecial Refusal = iota + 1
	ErrKernel
	ErrMountPoint
	ErrShrank
)

func (r Refusal) Error() string {
	switch r {
	case ErrSpecial:
		return "it is a FIFO, a socket or a device"
	case ErrKernel:
		return "it lies in /proc or /sys, which only a command can use"
	case ErrMountPoint:
		return "it is a mount point, which cannot be replaced or removed"
	case ErrShrank:
		return "it shrank while it was being read"
	}
	return "an unknown cause"
}

// Failure is why a call failed. It holds numbers and no text, so that the
// supervisor chooses the words.
type Failure struct {
	Errno   unix.Errno
	Refusal Refusal
	// Path is set if the failure was beneath the path of the request.
	Path []byte
	// Others counts further paths that failed.
	Others uint64
}

func (f *Failure) Error() string { return f.Cause().Error() }

// Cause returns the Refusal, or else the Errno.
func (f *Failure) Cause() error {
	if f.Refusal != 0 {
		return f.Refusal
	}
	return f.Errno
}
