// Package dirmode changes the mode of a directory, with its setuid and setgid bits, from under a
// seccomp filter that refuses those bits. It runs in init and in the helper that applies changes.
package dirmode

import (
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/refusal"
)

// Set gives mode to the directory fd, which may be opened with O_PATH. It fails for any other file.
func Set(fd int, mode uint32) error {
	// The last slash makes the kernel insist on a directory.
	return unix.Fchmodat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(fd)+"/", mode&0o7777|refusal.Approved, 0)
}
