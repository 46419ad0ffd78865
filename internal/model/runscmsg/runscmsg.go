// Package runscmsg has what the supervisor tells the launcher of gVisor's runsc. It is pure.
package runscmsg

import "github.com/cordon/cordon/internal/model/rootplan"

// Role is the name under which a sandbox's init starts the launcher.
const Role = "cordon-runsc"

// Paths in the root that init builds. The launcher's root has them too.
const (
	// BinDir has the programs, read-only.
	BinDir = rootplan.RunDir + "/bin"
	// Runsc is the operator's runsc.
	Runsc = BinDir + "/runsc"
	// Sentry is gVisor's kernel. runsc looks for it, and for the other Sidecars, in SidecarDir beside itself.
	Sentry = BinDir + "/" + SidecarDir + "/" + sentry
	// Dockerd is where a workload that is root finds the program that starts Docker.
	Dockerd = BinDir + "/cordon-dockerd"
	// StateDir has runsc's bundle, state and control socket. No workload sees it.
	StateDir = rootplan.RunDir + "/runsc"
)

// SidecarDir is the name of the directory that has the Sidecars.
const SidecarDir = "gvisor-bin"

const sentry = "gvisor_sentry"

// Sidecars names the programs that runsc starts. The first is the kernel.
func Sidecars() []string { return []string{sentry, "gvisor-sentry-prewarmer", "gvisor-proc-umounter"} }

// SentryName is the first argument of the process that is gVisor's kernel.
const SentryName = "runsc-sandbox"

// The launcher's verbs, beside which it passes any other on to runsc.
const (
	// Run starts the kernel, and returns once its first process runs.
	Run = "run"
	// Restore is Run from a checkpoint.
	Restore = "restore"
)

// A Request is read from the launcher's descriptor 1. Its stdin becomes the first process's.
type Request struct {
	// Verb is runsc's subcommand, and Options are that one's flags without their dashes.
	Verb    string
	Options []string
	Root    rootplan.Plan
	// MemoryBytes is the memory that the kernel is to report.
	MemoryBytes uint64
	// Program is the first process's file, whose last name is its first argument. Env is its environment.
	Program string
	Env     []string
}
