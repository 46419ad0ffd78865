package backend

import (
	"context"
	"encoding/json"
	"os"
)

// A Checkpointer is an instance that can save its processes. Another instance goes on with them if its Plan has that Memory.
type Checkpointer interface {
	// Checkpoint stops the workload, and has its memory written to dir, a detached mount, with the workload's
	// rights. Unless it fails, the workload changes no file until Proceed.
	Checkpoint(ctx context.Context, dir *os.File) (Checkpoint, error)
	// Proceed lets the workload go on after a Checkpoint, unless it was frozen before that.
	Proceed(context.Context) error
	// Claim is the first call on the Runner of an instance that has Memory. It kills the commands that ids
	// lacks, and returns how much input each of the others has had. Each that it returns is to be resumed.
	Claim(ctx context.Context, ids []uint64) (input map[uint64]uint64, _ error)
}

// Checkpoint describes the memory that an instance has saved.
type Checkpoint struct {
	// Needs says what a later instance must be like. It is a stored format of the back end's.
	Needs json.RawMessage
	// Program is the executable of the instance's first process, for the caller to keep and close. Digest names its content.
	Program *os.File
	Digest  string
}

// Memory is a checkpoint to go on from. An instance that cannot use it fails with errdefs.MemoryUnusable.
type Memory struct {
	// Dir is a detached, read-only mount of the directory that Checkpoint filled.
	Dir *os.File
	Checkpoint
}

// A Resumer is a Process of a Checkpointer's.
type Resumer interface {
	// Resume takes the place of Start for a command that was claimed. Its output goes on from offsets.
	Resume(stdio [3]*os.File, offsets [2]uint64) error
}

// A PortRelay is an instance whose loopback is not that of its network namespace.
type PortRelay interface {
	// RelayPorts leads ports of the instance's localhost to the namespace's, in place of those of an earlier
	// call. It returns those that the workload has taken.
	RelayPorts(ctx context.Context, ports []uint16) (taken []uint16, _ error)
}
