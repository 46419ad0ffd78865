package guest

// gVisor asks only one of a task's seven cgroups, chosen at random, whether it may fork. It does check RLIMIT_NPROC
// at every fork, but for each user apart, and not for root. So the commands have both limits.

import (
	"math"
	"strconv"

	"golang.org/x/sys/unix"
)

// unlimitedPids is gVisor's default RLIMIT_NPROC. Bash takes memory in proportion to it.
const unlimitedPids = 1 << 20

// limit bounds the commands' processes and threads, unless pids is 0.
func (gs *groups) limit(pids uint64) error {
	if pids == 0 || gs.most.Swap(pids) == pids {
		return nil
	}
	// A restored guest has processes with the limit of the sandbox that saved them.
	for _, pid := range gs.pids.numbers(workGroup + "/cgroup.procs") {
		_ = unix.Prlimit(pid, unix.RLIMIT_NPROC, rlimit(gs.perUser()), nil) // It may be gone.
	}
	return gs.setPidsMax(pids)
}

func (gs *groups) setPidsMax(pids uint64) error {
	return gs.pids.write(workGroup+"/pids.max", strconv.FormatUint(pids, 10))
}

// perUser returns a command's RLIMIT_NPROC. gVisor counts its first process as root's, since the guest forked that.
func (gs *groups) perUser() uint64 {
	if most := gs.most.Load(); most > 0 {
		return min(most-1, unlimitedPids)
	}
	return unlimitedPids
}

func rlimit(n uint64) *unix.Rlimit { return &unix.Rlimit{Cur: n, Max: n} }

func (gs *groups) usedPids() int { return gs.pids.number(workGroup + "/pids.current") }

// freePids returns how many more processes and threads the commands may have.
func (gs *groups) freePids() int {
	most := gs.most.Load()
	if most == 0 {
		return math.MaxInt
	}
	return int(most) - gs.usedPids() //nolint:gosec // The spec bounds it.
}

// isAtPidLimit reports whether the commands have used up their pids, or had until a few processes ended. gVisor counts no refusals.
func (gs *groups) isAtPidLimit() bool {
	const justEnded = 2
	return gs.freePids() <= justEnded
}
