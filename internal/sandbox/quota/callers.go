package quota

import (
	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
)

// What each thing counts towards per_caller.descriptors. These are upper estimates, and an
// end-to-end test compares them with the real numbers.
const (
	sandboxDescriptors = 15 // with a gateway
	// A guard has its connection, its fanotify group and a disk.
	guardDescriptors   = 3
	commandDescriptors = 4
	// A broker has its two listeners and the directory of its socket.
	brokerDescriptors = 3
	// Git directories that can commit have a disk, and a helper with its cgroups and its two directories.
	gitDescriptors = 10
	// gVisor's bridge has its connection and its pidfd, and with a disk the two programs are kept open.
	gVisorDescriptors = 4
	// HelperDescriptors is the cost of a call that has a helper process.
	HelperDescriptors = 16
	// A launch temporarily needs more descriptors than its sandbox keeps: a fixed number, and some
	// for each mount and skill.
	launchDescriptors = 16
	pathDescriptors   = 2
	// layerDescriptors are for the most layers that an image can have.
	layerDescriptors = 64
	// snapshotDescriptors are for a disk and the most layers that a snapshot can have.
	snapshotDescriptors = 20
)

// SandboxDescriptors returns the descriptors charged for a sandbox for as long as it lives. Its network counts its loopback ports itself.
func SandboxDescriptors(sp *spec.Spec) int {
	n := sandboxDescriptors + len(sp.Volumes)
	if len(sp.Grants())+len(sp.Hide)+len(sp.Routes)+len(sp.Secrets) > 0 {
		n += guardDescriptors
	}
	if sp.HasBroker() {
		n += brokerDescriptors
	}
	if sp.Workspace.Git.Commits() {
		n += gitDescriptors
	}
	if sp.Isolation == spec.GVisor {
		n += gVisorDescriptors
	}
	if sp.HasDisk() {
		n++
	}
	return n
}

// LaunchDescriptors returns the further descriptors charged for a sandbox during its launch.
func LaunchDescriptors(sp *spec.Spec) int {
	n := launchDescriptors + pathDescriptors*(len(sp.Mounts)+len(sp.Layout.Skills)+2*len(sp.Volumes))
	if sp.Image != nil {
		n += layerDescriptors
	}
	if sp.HasDisk() || sp.FromSnapshot != "" {
		n += snapshotDescriptors
	}
	return n
}

// Callers enforces the operator's per_caller limits. The Take methods count something new, and fail
// at the limit. The Charge methods count what an earlier supervisor made, and never fail.
type Callers struct {
	// Limits returns the limits as they stand.
	Limits func() config.Quotas

	Commands, Descriptors, FileWatches Counter
	FileCalls                          Queue
	// output counts the bytes in each caller's spools.
	output Counter
}

// TakeDescriptors counts n descriptors against uid, or fails if that would exceed the limit.
func (c *Callers) TakeDescriptors(uid uint32, n int) (release func(), err error) {
	return c.Descriptors.TakeN(uid, n, c.Limits().Descriptors, "descriptors")
}

// ChargeDescriptors counts n descriptors against uid, whatever the limit.
func (c *Callers) ChargeDescriptors(uid uint32, n int) (release func()) {
	c.Descriptors.Add(uid, n)
	return func() { c.Descriptors.Add(uid, -n) }
}

// DescriptorCounter returns a function that adds n, which may be negative, to uid's descriptors.
// With mustFit it fails as TakeDescriptors does.
func (c *Callers) DescriptorCounter(uid uint32) func(n int, mustFit bool) error {
	return func(n int, mustFit bool) (err error) {
		if mustFit && n > 0 {
			_, err = c.TakeDescriptors(uid, n) // A negative n gives them back.
		} else {
			c.Descriptors.Add(uid, n)
		}
		return err
	}
}

// TakeCommand counts a command, with its descriptors.
func (c *Callers) TakeCommand(uid uint32) (release func(), err error) {
	command, err := c.Commands.Take(uid, c.Limits().Commands, "commands")
	if err != nil {
		return nil, err
	}
	descriptors, err := c.TakeDescriptors(uid, commandDescriptors)
	if err != nil {
		command()
		return nil, err
	}
	return func() { command(); descriptors() }, nil
}

// ChargeCommand counts a command, with its descriptors.
func (c *Callers) ChargeCommand(uid uint32) (release func()) {
	c.Commands.Add(uid, 1)
	descriptors := c.ChargeDescriptors(uid, commandDescriptors)
	return func() { c.Commands.Add(uid, -1); descriptors() }
}

// per_caller.buffers also limits what sandboxes keep in memory. That memory is counted separately
// from the buffers of API calls, so that a caller at the limit can still tear sandboxes down.

func (c *Callers) buffers() int {
	return int(c.Limits().Buffers) //nolint:gosec // The config bounds it.
}

// MeterOutput adds to the bytes of uid's output in memory, and reports whether they are too many.
func (c *Callers) MeterOutput(uid uint32, change int) (crowded bool) {
	return c.output.Add(uid, change) > c.buffers()
}

// EndedBytes returns the bytes allowed for the records of one caller's ended sandboxes.
func (c *Callers) EndedBytes() int { return c.buffers() / 4 }

// EvenShare returns per_caller.buffers divided by the most sandboxes that a caller may have.
func (c *Callers) EvenShare() int { return c.buffers() / c.Limits().Sandboxes }

// CheckStored fails if the records of uid's live sandboxes are too large.
func (c *Callers) CheckStored(uid uint32, bytes int) error {
	if bytes <= c.buffers() {
		return nil
	}
	return errdefs.New(errdefs.QuotaExceeded, "",
		"uid %d is at its limit of %s of specs, rules, events and results; end some sandboxes, or ask the operator to raise per_caller.buffers",
		uid, humanize.IBytes(uint64(c.Limits().Buffers)))
}
