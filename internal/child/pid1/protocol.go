// Package pid1 is a sandbox's init, and the supervisor's handle on it. Init
// starts as root, builds the root filesystem, gives up every privilege, and
// from then on starts commands and reaps orphans. It remembers how each command
// ended until a supervisor says that the result is safe.
//
// Its effective uid is the workload's, so that it can start commands without a
// capability. Its real and saved uid are reserved, so that the workload can
// neither signal it, trace it nor change its limits. Where commands are root,
// that uid owns their user namespace, which lets a child of init enter it.
//
// Beyond the standard library and x/sys, the package imports only packages
// that are as small, which lets init take over before the rest of the binary
// is initialised.
package pid1

import (
	"errors"
	"math"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/harden"
)

const role = "cordon-init"

// BrokerSocket is where init binds the broker's listener.
const BrokerSocket = rootplan.RunDir + "/broker.sock"

// SpareName is what ps calls an init that is prepared and has no sandbox yet.
const SpareName = "cordon-spare"

// Setup is init's first message.
type Setup struct {
	// Ahead asks only for a rootfs.Base, with Root's host name and resolver.
	// Another Setup follows.
	Ahead    bool
	Root     rootplan.Plan
	Identity harden.Identity
	// Filter is init's seccomp program, which commands inherit. Init fails each call that it sends to a listener.
	Filter []byte
	// CommandFilter is stacked on it in each command.
	CommandFilter []byte
	// Broker says that the last descriptor is a Unix socket for init to listen
	// on. The others are the trees that Root needs.
	Broker bool
	// UserNamespace says that they follow a user namespace, in which commands
	// are root. Identity.RealUID must own it.
	UserNamespace bool
	// Guard, unless nil, is the guard's set-up, whose descriptors come before all others.
	Guard *guardmsg.Config `json:",omitempty"`
	// GuardFilter sends a command's calls to it.
	GuardFilter []byte `json:",omitempty"`
}

// setupReply is init's answer to Setup.
type setupReply struct {
	// Witness comes with success if there is a user namespace. See Init.Witness.
	Witness uint32 `json:",omitempty"`
	Error   string `json:",omitempty"`
	// Errno is the system error behind Error, if there is one.
	Errno syscall.Errno `json:",omitempty"`
	// NoListener is set if the kernel gives the guard none.
	NoListener bool `json:",omitempty"`
	// Field is set if a mount target is at fault.
	Field string `json:",omitempty"`
}

// setupError is a failed setupReply, as the supervisor returns it.
type setupError struct{ reply setupReply }

func (e setupError) Error() string { return e.reply.Error }
func (e setupError) Unwrap() error { return e.reply.Errno }

// CannotGuard reports whether Ready has failed because the host cannot run a guard.
func CannotGuard(err error) bool {
	failure, ok := errors.AsType[setupError](err)
	return ok && failure.reply.NoListener
}

// Program is what a command runs.
type Program struct {
	Argv [][]byte
	Env  []string
	Dir  string
	// Terminal makes stdin the command's controlling terminal.
	Terminal bool
	// Deadline, if not zero, is when init kills the command's cgroup. That keeps
	// a timeout while no supervisor runs; one that does run relies on itself.
	Deadline Instant
}

// Instant is a reading of the kernel's monotonic clock. Unlike the one within a
// time.Time, it means the same to every process.
type Instant int64

// Now returns the present Instant.
func Now() Instant {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // Every kernel has this clock.
	return Instant(now.Nano())
}

// Sub returns the time from earlier to i.
func (i Instant) Sub(earlier Instant) time.Duration { return time.Duration(i - earlier) }

// Add returns the Instant d after i, or the last one that there is.
func (i Instant) Add(d time.Duration) Instant { return i + min(Instant(d), math.MaxInt64-i) }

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

// maxText keeps a setupReply within maxReportBytes however JSON escapes it.
const (
	maxText        = 2048
	maxReportBytes = 8 * maxText
)

func shorten(text string) string { return clip.Middle(text, maxText, "...") }
