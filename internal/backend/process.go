package backend

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/initmsg"
)

// A Runner starts processes in an instance.
type Runner interface {
	// NewProcess reserves a place for a process, under an id that no other has had.
	// Nothing runs until its Start.
	NewProcess(id uint64, timing Timing) (Process, error)
	// Recall returns those of an earlier supervisor's processes that were ever
	// started. It is the first call on a restored instance's Runner.
	Recall(ctx context.Context, unfinished map[uint64]Recalled) (map[uint64]Process, error)
	// Ptmx returns the path at which the supervisor can open a terminal of the instance's. If it is empty, the
	// instance makes the terminals: each Process is a Terminal, and takes a socket in place of one.
	Ptmx() string
	// Discard has the instance read outputs to their end, for the background jobs that
	// still write to them. The files stay the caller's to close.
	Discard(outputs []*os.File)
}

// A Process is one command with its descendants. Its owner must call Release.
type Process interface {
	// Handle returns what Recall needs. Save it before Start, so that nothing runs
	// without a record.
	Handle() Handle
	// Start asks for program to be run on stdio, which stay the caller's to close.
	Start(program initmsg.Program, stdio [3]*os.File) error
	// Wait calls started once the program runs, and returns when it has ended. It kills
	// the process's whole tree if ctx ends or the deadline passes. The error is ctx's
	// cause, ErrTimedOut, an *initmsg.StartError, or why the instance was lost.
	Wait(ctx context.Context, started func(pid int)) (Exit, error)
	// Signal signals the process group, unless the process has ended.
	Signal(unix.Signal)
	// Usage returns what the process has used. It follows Wait.
	Usage() (ProcessUsage, error)
	// Release says that the result is safe, or that the process never started.
	Release()
}

// A Terminal is a Process whose terminal only the instance can reach.
type Terminal interface {
	// Resize sets the terminal's size. It is also called before Start.
	Resize(unix.Winsize)
}

// ErrTimedOut is Wait's error for a process that was killed at its deadline.
var ErrTimedOut = errors.New("it timed out")

// Timing is when a process began, and when it is to be killed.
type Timing struct {
	Began initmsg.Instant
	// Deadline is zero if there is none. It holds while no supervisor runs, too.
	Deadline initmsg.Instant
}

// Handle finds a process again after a restart. It is part of a stored format.
type Handle struct {
	// Group numbers the process's cgroup.
	Group uint64 `json:"leaf"`
	// PidLimitHits is the instance's count from before the process.
	PidLimitHits uint64 `json:"hits_before,omitempty"`
}

// Recalled is what an earlier supervisor saved of a process.
type Recalled struct {
	Handle
	Timing
}

// Exit is how a process ended.
type Exit struct {
	Status unix.WaitStatus
	// At is zero if it is not known.
	At initmsg.Instant
	// Refused names the forbidden system calls that it made.
	Refused []string
}

// Usage is what a process or an instance has used. It is part of a stored format.
type Usage struct {
	cgroup.Usage
	PidLimitHits uint64
}

// ProcessUsage is a process's Usage, and the limits that it met.
type ProcessUsage struct {
	Usage
	// OutOfMemory, unless empty, says for which limit the kernel killed a part of it.
	OutOfMemory string
	// OutOfPids, unless empty, says that a limit above the sandbox's refused it a fork.
	OutOfPids string
}
