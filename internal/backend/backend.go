// Package backend is the seam between a sandbox's life cycle and the kernel that
// isolates it. It runs in the supervisor, as root.
//
// A back end receives descriptors, and never opens the caller's paths itself. The outer
// network namespace, the gateway, policy, events and the commands' streams are the same on every back end.
package backend

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/keeper"
)

// A Backend makes instances.
type Backend interface {
	// New returns an instance on which nothing of the caller's has been built. It may be
	// a spare. Its owner must call either Return or the steps of a teardown.
	New(Request) Instance
	// Restore returns the instance that an earlier supervisor had for a sandbox, however
	// little of it was saved. It can be adopted, or only torn down.
	Restore(id string, sandbox Sandbox) (Instance, error)
	// Reload follows a change of the operator's config.
	Reload()
	// Close frees the spares. Call it after the last New and Return. Instances outlive it.
	Close()
}

// Request is what is known of a launch when its instance is chosen.
type Request struct {
	Owner uint32
	Spec  *spec.Spec
	// ID is empty, or that of an earlier instance which has been destroyed.
	ID string
	// Restores says that the plan will have Memory.
	Restores bool
}

// Sandbox is what an instance knows of the sandbox that it isolates.
type Sandbox struct {
	// Owner is the caller, with the totals that all its sandboxes share.
	Owner cgroup.Owner
	// Spec is not to be changed.
	Spec   *spec.Spec
	Bucket *keeper.Bucket
	Log    *slog.Logger
	// Notice tells the owner of something that is not as asked. %w takes advice.
	Notice func(format string, args ...any)
	// HeldTree returns a detached mount of the directory where the guard keeps the writes
	// that it holds back from Plan.Guard.Trees[n].
	HeldTree func(n int) (*os.File, error)
	// EarlierSet opens the directory of Plan.Guard.Earlier[n].
	EarlierSet func(n int) (*os.File, error)
	// Redact replaces the caller's secrets in the text of a workspace file.
	Redact func([]byte) ([]byte, error)
}

// An Instance is the isolated part of one sandbox.
type Instance interface {
	// ID is the id that the sandbox is to have.
	ID() string
	Builder
	Runner
	Running
	Teardown
}

// Builder has the steps of a launch, in their order. The instance is at work
// between them, while the sandbox prepares the next.
type Builder interface {
	// Return gives back an instance that is not needed after all.
	Return()
	// Start makes the cgroups and starts the instance's first process, for a workload with this user.
	Start(Sandbox, Account) error
	Trees
	// Configure has the instance build its root. The plan's files stay the caller's.
	Configure(*Plan) error
	// Connect puts the instance behind a network.
	Connect(Network) error
	// Limit applies the spec's limits.
	Limit() error
	// Ready waits until commands can run, and checks the result with the kernel.
	Ready(context.Context) error
	// Save lets the instance outlive the supervisor.
	Save() error
}

// Network is an instance's view of an *egress.Network.
type Network interface {
	Attach(namespace *os.File) error
	Use(*egress.Spare) error
	DialLoopback(ctx context.Context, port uint16) (*net.TCPConn, error)
}

// RecordName is the entry of a sandbox's bucket in which its instance is saved.
const RecordName = "instance"

// ErrDied is why an instance that nobody killed is lost.
var ErrDied = errors.New("init has died")

// Running is what an instance does between its launch and its teardown.
type Running interface {
	// Adopt takes a restored instance over. It returns ErrDied if the instance has died.
	Adopt(context.Context, Network) error
	// Lost is closed when the instance has died or been killed. Err then says why.
	Lost() <-chan struct{}
	Err() error

	// Freeze stops the commands, and Thaw lets them go on.
	Freeze(context.Context) error
	Thaw(context.Context) error
	// Terminate asks the commands' processes to exit, and waits until they have.
	Terminate(context.Context) error
	// Usage covers past commands too.
	Usage() (Usage, error)
	// Dial connects to a port on the instance's loopback.
	Dial(ctx context.Context, port uint16) (Conn, error)
	// Tell writes a refusal to the stderr of the process that was refused, if it can. It takes
	// done over, and has it closed afterwards.
	Tell(r initmsg.Refusal, done *os.File)

	// Inspect reads the instance's confinement back from the kernel, with each way in
	// which it differs from the plan.
	Inspect() (_ *Confinement, differences []string, _ error)
	// MayBeUnconfined is the part of Inspect that is cheap enough for every command. It reports whether
	// an unprivileged action on the host, such as replacing a covered file, may have changed the mounts.
	MayBeUnconfined() bool
	// NewFiles lists the names that commands have made in dir, a private directory. It may stop after atLeast of them.
	NewFiles(dir string, atLeast int) []string

	// Trust makes the programs that start from now on trust a certificate authority, in place of the one from an earlier call.
	// env has the variables that commands have so far (the image's and the spec's). It returns those to set on top of them.
	Trust(ctx context.Context, certificatePEM []byte, env map[string]string) (map[string]string, error)

	// OpenFiles returns a service for the instance's files, which the caller closes.
	OpenFiles() Files

	// HelperPlacement returns the cgroups for a helper that works for the sandbox, and
	// GatewayPlacement those for its gateway. They are apart from the commands' limits.
	HelperPlacement() (cgroup.Placement, error)
	GatewayPlacement(cgroup.Limits) (cgroup.Placement, error)
}

// Conn is a connection to a port of an instance's.
type Conn interface {
	net.Conn
	CloseWrite() error
}

// Teardown has the steps that end an instance, whatever state it is in. Each can be repeated.
type Teardown interface {
	// Kill ends the workload without waiting. Unless the instance is lost already, why becomes its Err.
	Kill(why error)
	// KillAll ends every process, the helpers and the gateway too, and waits until they have gone or ctx ends.
	KillAll(context.Context) error

	// Stop kills the workload and waits until it has no process left. It may outlast its context.
	Stop(context.Context) error
	// Release frees all but the empty cgroups. Call it after the last use of the workload's files.
	Release(context.Context) error
	// Destroy removes the cgroups, which takes longer than all the rest.
	Destroy(context.Context) error
}

// Confinement is what the kernel says of an instance.
type Confinement struct {
	// GVisor says that gVisor's kernel runs the commands. The other fields then describe what confines that.
	GVisor       bool
	UID, GID     uint32
	Groups       []uint32
	Capabilities uint64
	NoNewPrivs   bool
	// Seccomp says that init has a filter besides those that it inherited.
	Seccomp      bool
	Namespaces   []string
	CgroupLayout string
	Limits       spec.Limits
	Mounts       []KernelMount
}

// KernelMount is a line of the instance's mount table.
type KernelMount struct {
	Target, Filesystem string
	Writable           bool
}
