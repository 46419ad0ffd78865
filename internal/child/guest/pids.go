package guest

import (
	"math"
	"strconv"
)

// limit bounds the commands' processes and threads, unless pids is 0.
func (gs *groups) limit(pids uint64) error {
	if pids == 0 || gs.most.Swap(pids) == pids {
		return nil
	}
	return gs.setPidsMax(pids)
}

func (gs *groups) setPidsMax(pids uint64) error {
	return gs.pids.write(workGroup+"/pids.max", strconv.FormatUint(pids, 10))
}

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
