package fileops

import (
	"strconv"
	"strings"
)

// MaxLinks is the kernel's limit on the symbolic links in one path.
const MaxLinks = 40

// Within reports whether the clean path name is dir or lies beneath it.
func Within(dir, name string) bool {
	return strings.HasPrefix(name, dir) && (len(name) == len(dir) || name[len(dir)] == '/')
}

// Split is path.Split for a clean, absolute path.
func Split(name string) (dir, base string) {
	i := strings.LastIndexByte(name, '/')
	return name[:max(i, 1)], name[i+1:]
}

// Parent returns the directory of a clean, absolute path.
func Parent(name string) string {
	dir, _ := Split(name)
	return dir
}

// ProcLink returns the path in /proc that leads to one of this process's descriptors.
func ProcLink(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }
