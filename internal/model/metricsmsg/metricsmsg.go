// Package metricsmsg defines the messages between the supervisor and the child that
// serves its metrics. It is pure.
//
// The supervisor sends one Setup. The child then sends a Request whenever it needs
// figures, and the supervisor answers each with a Snapshot.
package metricsmsg

import (
	"time"

	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/events"
)

// Role is the child's process name.
const Role = "cordon-metrics"

// Interval is the shortest time between two snapshots. Each reads every sandbox's firewall.
const Interval = time.Second

// Setup tells the child how to confine itself.
type Setup struct {
	// ID is the child's uid and gid.
	ID     int
	Filter []byte
	// Listener is the listening TCP socket.
	Listener descriptor.FD
}

// Request asks for a Snapshot.
type Request struct{}

// Snapshot holds sums over all callers. Every key comes from a fixed set, and never
// from a caller or a workload.
type Snapshot struct {
	Version string
	// These count the sandboxes in each state.
	Starting, Running, Paused, Ending uint64
	// Usage is nil if the cgroups could not be read.
	Usage *Usage

	Events          map[events.Type]uint64
	Refusals, Ended map[events.Reason]uint64
	Launches        Launches
	Traffic         Traffic

	// These describe the supervisor's process. OpenFDs is 0 if it is not known.
	Goroutines, HeapBytes, OpenFDs uint64
}

// Usage is what all sandboxes have used, with their inits and gateways.
type Usage struct {
	UserCPU, SystemCPU time.Duration
	MemoryBytes        uint64
}

// Traffic counts the bytes between sandboxes and allowed hosts.
type Traffic struct{ Sent, Received uint64 }

const launchBuckets = 10

// Launches is a histogram of launch times.
type Launches struct {
	// Within counts the launches that took at most each of LaunchBounds.
	Within  [launchBuckets]uint64
	Count   uint64
	Seconds float64
}

// LaunchBounds returns the upper bound of each bucket, in seconds.
func LaunchBounds() [launchBuckets]float64 {
	return [...]float64{0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10}
}

// Observe counts one launch.
func (l *Launches) Observe(took time.Duration) {
	for i, bound := range LaunchBounds() {
		if took.Seconds() <= bound {
			l.Within[i]++
		}
	}
	l.Count++
	l.Seconds += took.Seconds()
}
