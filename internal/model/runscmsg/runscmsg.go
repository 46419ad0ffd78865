// Package runscmsg has what the supervisor, init and the guest agree on about gVisor's kernel. It is pure.
//
// A kernel boots on a root that has nothing of any sandbox's, so it can do that ahead of a launch. Init later
// attaches the sandbox's root and its mounts beneath that root, and the guest moves into them.
package runscmsg

import (
	"slices"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/rootplan"
)

// Paths in runsc's own root. The root that init builds has BinDir and StateDir too.
const (
	// BinDir has the programs, read-only.
	BinDir = rootplan.RunDir + "/bin"
	// Runsc is the operator's runsc.
	Runsc = BinDir + "/runsc"
	// Sentry is gVisor's kernel. runsc looks for it, and for the other Sidecars, in SidecarDir beside itself.
	Sentry = BinDir + "/" + SidecarDir + "/" + sentry
	// Prewarmer is the sidecar that becomes the kernel. runsc starts it through the link KernelStarter.
	Prewarmer     = BinDir + "/" + prewarmer
	KernelStarter = BinDir + "/" + SidecarDir + "/" + prewarmer
	// Dockerd is where a workload finds the program that starts Docker.
	Dockerd = BinDir + "/cordon-dockerd"
	// StateDir has runsc's bundle, state and control socket. No workload sees it.
	StateDir = rootplan.RunDir + "/runsc"
)

// ImageDir has a checkpoint to go on from, in the root that init builds. No workload sees it.
const ImageDir = rootplan.RunDir + "/image"

// SidecarDir is the name of the directory that has the Sidecars.
const SidecarDir = "gvisor-bin"

const sentry, prewarmer = "gvisor_sentry", "gvisor-sentry-prewarmer"

// Sidecars names the programs that runsc starts. The first is the kernel.
func Sidecars() []string { return []string{sentry, prewarmer, "gvisor-proc-umounter"} }

// SentryName is the first argument of the process that is gVisor's kernel.
const SentryName = "runsc-sandbox"

// Container is runsc's name for every sandbox, since each has a state directory of its own.
const Container = "cordon"

// Kernel is all that a kernel's boot depends on, beside its programs, its cgroups and its link.
type Kernel struct {
	// User is the workload on the host. If Root, it is uid 0 inside.
	User account.User
	Root bool
	// MemoryBytes is the memory that the kernel is to report.
	MemoryBytes uint64
	// Views counts the connections to the file server, beside the root's. See Mount.View.
	Views int
	// CopyOnWrite says that the first view is a copy-on-write workspace.
	CopyOnWrite bool
	// HostSockets says that a mount is of one of the host's sockets.
	HostSockets bool
	// Restores says that the kernel starts no process, and waits for a checkpoint.
	Restores bool
}

// Boot returns the command that boots the kernel. It ends once the guest runs, or the kernel waits.
func (k Kernel) Boot() []string {
	if k.Restores {
		return k.Command("create", "bundle="+StateDir)
	}
	return k.Command("run", "detach", "bundle="+StateDir)
}

// Command returns the command line of one of runsc's subcommands. options are its flags without their dashes.
func (k Kernel) Command(verb string, options ...string) []string {
	global := []string{
		"root=" + StateDir, "platform=systrap", "network=sandbox",
		// The sandbox's cgroups are the supervisor's, and the host's settings the operator's.
		"ignore-cgroups", "host-settings=ignore",
		// Writes go to the root that init built, so that disks, snapshots and change sets have them.
		"overlay2=none",
		// By default sandboxes share one, which is of no use where each has a state directory of its own.
		"gofer-network-namespace=new",
		// With the link's large packets, the gateway would wait for each delayed ACK, and downloads take ten times as long.
		"tcp-delayed-ack=disabled",
	}
	if k.HostSockets {
		global = append(global, "host-uds=open")
	}
	if k.Root {
		// A container engine needs raw sockets. Their packets meet the firewall like any other.
		global = append(global, "allow-suid", "net-raw", "allow-packet-socket-write")
	}
	return slices.Concat([]string{Runsc}, dashed(global), []string{verb}, dashed(options), []string{Container})
}

func dashed(options []string) (args []string) {
	for _, option := range options {
		args = append(args, "--"+option)
	}
	return args
}
