package git

import (
	"os"

	"golang.org/x/sys/unix"
)

// maxViewEntries is how many files and directories of a view root removes itself. That of a repository has about twenty.
const maxViewEntries = 128

// removeSmallView empties the directory of a sandbox that could not commit, which saves the start of a
// helper. No workload could write there. It opens no file and follows no link. What is left
// after an error, or beyond maxViewEntries, is for Store.remove.
func removeSmallView(dir string) {
	left := maxViewEntries
	var remove func(parent int, name string)
	remove = func(parent int, name string) {
		if unix.Unlinkat(parent, name, 0) == nil {
			return
		}
		fd, err := unix.Openat(parent, name, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			return
		}
		inner := os.NewFile(uintptr(fd), name)
		defer inner.Close()
		if left > 0 {
			names, _ := inner.Readdirnames(left)
			left -= len(names)
			for _, name := range names {
				remove(fd, name)
			}
		}
		_ = unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	}
	remove(unix.AT_FDCWD, dir+"/dirs")
	remove(unix.AT_FDCWD, dir+"/bases")
}
