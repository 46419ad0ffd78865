package spec

import "slices"

// systemDirs are the host's directories that a sandbox without an image sees unasked.
func systemDirs() []string {
	return []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/etc", "/nix/store", "/gnu/store"}
}

// InSystemDirs reports whether a sandbox without an image sees the host's path unasked.
func InSystemDirs(path string) bool {
	return slices.ContainsFunc(systemDirs(), func(dir string) bool { return Within(dir, path) })
}
