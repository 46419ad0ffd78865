package rootplan

import (
	"slices"
	"strconv"
	"strings"
)

// Paths in the sandbox. A supervisor uses them in sandboxes that an earlier release
// built, so they are fixed.
const (
	// RunDir belongs to root and holds what Cordon puts in the sandbox.
	RunDir = "/run/cordon"
	// CertificatesDir, if it exists, has copies of the host's CA certificates, in a tmpfs that does not count against the workload's space.
	CertificatesDir = RunDir + "/certificates"
	// UpperHandle is a mount of the tmpfs beneath an image's overlay.
	UpperHandle = RunDir + "/tmpfs/upper"
)

// TmpfsHandle returns the path of a second mount of the Tmpfs at an index of Plan.Mounts.
func TmpfsHandle(index int) string { return RunDir + "/tmpfs/" + strconv.Itoa(index) }

// StagingPath returns where the Staged mount at an index of Plan.Mounts can be written.
// The directory above that path is closed to all but root.
func StagingPath(index int) string { return RunDir + "/shelves/" + strconv.Itoa(index) }

// Directories of the host that a root shows, beside SystemDirs and /etc.
const (
	// CPUDir is where runtimes learn what size to make their thread pools.
	CPUDir = "/sys/devices/system/cpu"
	// OptDir is shown through an overlay, since packages keep their servers' sockets there.
	OptDir = "/opt"
)

// SystemDirs returns the directories that a root shows read-only, where the host has them.
func SystemDirs() []string {
	return []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/gnu/store"}
}

// IsSystemFile reports whether a clean path lies in SystemDirs or OptDir.
func IsSystemFile(name string) bool {
	return slices.ContainsFunc(append(SystemDirs(), OptDir), func(dir string) bool { return IsAtOrBeneath(name, dir) })
}

// Devices returns the host's device nodes that every root has.
func Devices() []string {
	return []string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"}
}

// IsAtOrBeneath reports whether name is dir or lies in it. Both are clean, and dir is not "/".
func IsAtOrBeneath(name, dir string) bool {
	return name == dir || strings.HasPrefix(name, dir+"/")
}

// The directories at the top of a sandbox's disk. A snapshot is a copy of the disk.
const (
	UpperDir = "upper"
	WorkDir  = "work"
)

// OverlayOptions returns the options, but for lowerdir, of an overlay whose changes go to the
// disk at top, which is empty or ends in a slash.
//
// Package managers rename directories, which takes redirect_dir. With index, a write to a lower
// file shows under each of its hard links. With xino, every file is on one device.
func OverlayOptions(top string) string {
	return "upperdir=" + top + UpperDir + ",workdir=" + top + WorkDir + ",redirect_dir=on,index=on,metacopy=off,xino=on"
}
