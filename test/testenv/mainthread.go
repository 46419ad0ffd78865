package testenv

import "runtime"

// init keeps tests off the main thread. /proc/self/cgroup shows that thread's cgroups,
// and Cgroup.Start moves its own thread for a moment, so a parallel test could
// otherwise read another test's cgroup as its own.
func init() { runtime.LockOSThread() }
