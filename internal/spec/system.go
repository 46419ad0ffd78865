package spec

import "slices"

// InSystemDirs reports whether a sandbox without an image sees the host's path unasked.
func InSystemDirs(path string) bool {
	dirs := []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/etc", "/nix/store", "/gnu/store"}
	return slices.ContainsFunc(dirs, func(dir string) bool { return Within(dir, path) })
}
