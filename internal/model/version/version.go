// Package version names the running build. It is pure.
package version

import "runtime/debug"

// String returns the module version that the Go toolchain stamped, which for
// a build from a checkout names the commit.
func String() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
