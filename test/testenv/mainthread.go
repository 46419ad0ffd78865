package testenv

import "runtime"

// Cgroup.Start moves its thread for a moment, and /proc/self/cgroup shows the main
// thread's groups. With no test on that thread, a parallel one cannot mistake
// another's group for its own.
func init() { runtime.LockOSThread() }
