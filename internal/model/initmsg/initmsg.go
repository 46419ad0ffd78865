// Package initmsg has the messages between the supervisor and a sandbox's init. It is pure.
//
// Setup and SetupReply go only to and from an init of the same release. Request and Report
// are also exchanged with an init that an earlier release started: see Version.
package initmsg

import (
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

// Role is the name under which the supervisor starts init.
const Role = "cordon-init"

// BrokerSocket is where init binds the broker's listener.
const BrokerSocket = rootplan.RunDir + "/broker.sock"

// SpareName is what ps calls an init that is prepared and has no sandbox yet.
const SpareName = "cordon-spare"

// GVisorSpareName is SpareName for an init whose kernel has booted.
const GVisorSpareName = "cordon-booted"

// Setup is init's first message.
type Setup struct {
	// Spare asks only for the base of a root, with Root's host name, resolver and cgroup hierarchies.
	// Another Setup follows.
	Spare bool
	// Root is the root filesystem to build. Init takes the ids of Root.Account.
	Root rootplan.Plan
	// RealUID becomes init's real and saved uid, which keeps the workload from signalling init.
	RealUID int
	// LeafOwner is RealUID if that, and not the workload's uid, may start processes in the commands' cgroups.
	LeafOwner int `json:",omitempty"`
	// Filter is init's seccomp program, which commands inherit. Init answers each call that
	// the program sends to a listener.
	Filter []byte
	// CommandFilter is stacked on Filter in each command.
	CommandFilter []byte
	// BrokerListener, if any, is a Unix socket for init to bind at BrokerSocket.
	BrokerListener descriptor.FD `json:",omitempty"`
	// UserNamespace, if any, is the one in which commands are root. RealUID must own it.
	UserNamespace descriptor.FD `json:",omitempty"`
	// Guard, unless nil, is the guard's set-up.
	Guard *guardmsg.Config `json:",omitempty"`
	// GuardFilter is the seccomp program that sends commands' calls to the guard.
	GuardFilter []byte `json:",omitempty"`
	// Tells is set if init is to carry out RequestTell.
	Tells bool `json:",omitempty"`
	// Boot, unless nil, asks only for gVisor's kernel, with RealUID and the two filters. Another Setup follows, which has Shown.
	Boot  *Boot  `json:",omitempty"`
	Shown *Shown `json:",omitempty"`
}

// Boot has what init needs to run runsc. From then on its only commands are runsc's further calls.
type Boot struct {
	Kernel runscmsg.Kernel
	// Programs are mounts of files.
	Programs []rootplan.Mount
	// runsc enters these. RealUID must own the user namespace, and that the network namespace.
	UserNamespace, NetworkNamespace descriptor.FD
	// Files are those of a RequestStart.
	Files []descriptor.FD
}

// Shown says how gVisor is shown the root.
type Shown struct {
	// HostMounts is the mount namespace to build the root from. A spare has long left its own copy, which would keep filesystems in use.
	HostMounts descriptor.FD
	Mounts     []runscmsg.Mount
}

// SetupReply is init's answer to Setup.
type SetupReply struct {
	// ProbePID is set on success if there is a user namespace. It is the pid of a child of
	// init that took a command's credentials and exited, for the supervisor to inspect.
	ProbePID uint32 `json:",omitempty"`
	Error    string `json:",omitempty"`
	// Errno is the system error behind Error, if there is one.
	Errno syscall.Errno `json:",omitempty"`
	// NoListener is set if the kernel gives the guard no seccomp listener.
	NoListener bool `json:",omitempty"`
	// Field names the part of the caller's request whose mount target is at fault, if any.
	Field string `json:",omitempty"`
}

// Program is what a command runs.
type Program struct {
	Argv [][]byte
	Env  []string
	Dir  string
	// User, if any, is USER or USER:GROUP in the sandbox's own files. Init adds its HOME and USER if Env lacks them.
	User string
	// Terminal makes stdin the command's controlling terminal.
	Terminal bool
	// Deadline, if not zero, is when init kills the command's cgroup. That enforces
	// a timeout while no supervisor runs. A running supervisor uses its own timer.
	Deadline Instant
}

// Exit codes of a command that could not start, as shells and runtimes use them.
const (
	CodeFailed        = 125
	CodeNotExecutable = 126
	CodeNotFound      = 127
)

// StartError says why a command could not start.
type StartError struct {
	Code    int
	Message string
}

func (e *StartError) Error() string { return e.Message }

const (
	// MaxText bounds the text in a message from init.
	MaxText = 2048
	// MaxReportBytes bounds a message from init, however JSON escapes its text.
	MaxReportBytes = 8 * MaxText
)

// Shorten cuts text to the size that a message from init may hold.
func Shorten(text string) string { return clip.Middle(text, MaxText, "...") }

// RootCapabilities are the capabilities of a command that is root. They reach only the files and
// processes of ids that its user namespace maps, since that namespace owns no other namespace.
const RootCapabilities = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID |
	1<<unix.CAP_KILL | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETUID

// CapabilitiesOfRoot returns RootCapabilities, and for a nested sandbox the one that it takes to
// map uid 0 into a further user namespace.
func CapabilitiesOfRoot(plan *rootplan.Plan) uint64 {
	if plan.Nested {
		return RootCapabilities | 1<<unix.CAP_SETFCAP
	}
	return RootCapabilities
}
