package soak

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// maxOutage bounds the random time for which no supervisor runs.
const maxOutage = 100 * time.Millisecond

// killed says what the kills have hit.
type killed struct {
	// restarts has how long each new supervisor took to serve.
	restarts []time.Duration
	keepers  int
	// helpers counts by role.
	helpers map[string]int
	// lostHelper says that one has been killed under the present supervisor.
	lostHelper bool
}

// checkLog fails if a supervisor that is about to be replaced has logged an error, unless it has lost a helper.
func (k *killed) checkLog(t *testing.T, s *harness.Supervisor) {
	t.Helper()
	if log := s.Log(); strings.Contains(log, "level=ERROR") && !k.lostHelper {
		t.Errorf("the supervisor logged an error:\n%s", log)
	}
	k.lostHelper = false
}

// killAtRandom spreads the kills over the cycles. Half hit the supervisor, an eighth the keeper, and the rest helpers.
func killAtRandom(ctx context.Context, t *testing.T, s *harness.Supervisor, finished *atomic.Int64) killed {
	t.Helper()
	if *seed == 0 {
		*seed = rand.Uint64()
	}
	t.Logf("-seed %d", *seed)
	random, k := rand.New(rand.NewPCG(*seed, 0)), killed{helpers: map[string]int{}}
	moments := make([]int64, *kills)
	for i := range moments {
		// Early enough for every client to be at work.
		moments[i] = random.Int64N(int64(max(1, *cycles-*clients)))
	}
	slices.Sort(moments)
	for i, moment := range moments {
		// Each cycle has a deadline, so this ends.
		for finished.Load() < moment && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		if ctx.Err() != nil {
			break
		}
		time.Sleep(time.Duration(random.Int64N(int64(20 * time.Millisecond))))
		switch {
		case i%2 == 0:
			s.Kill()
			k.checkLog(t, s)
			time.Sleep(time.Duration(random.Int64N(int64(maxOutage))))
			began := time.Now()
			s.Restart()
			k.restarts = append(k.restarts, time.Since(began))
		case i%8 == 1:
			killKeeper(t, s)
			k.keepers++
		default:
			k.lostHelper = killHelpers(s, random, k.helpers) || k.lostHelper
		}
	}
	return k
}

// killKeeper returns once the next is filled, since no sandbox outlives the loss of both copies of its state.
func killKeeper(t *testing.T, s *harness.Supervisor) {
	t.Helper()
	const replaced = "a new keeper"
	before := strings.Count(s.Log(), replaced)
	testenv.Eventually(t, "a keeper to kill", func() bool { pid := s.Keeper(); return pid != 0 && syscall.Kill(pid, syscall.SIGKILL) == nil })
	testenv.Eventually(t, replaced, func() bool { return strings.Count(s.Log(), replaced) > before })
}

// killHelpers kills one helper of each role that has any just now, and reports whether there was one.
func killHelpers(s *harness.Supervisor, random *rand.Rand, counts map[string]int) bool {
	helpers, hit := s.Helpers(), map[string]bool{}
	random.Shuffle(len(helpers), func(i, j int) { helpers[i], helpers[j] = helpers[j], helpers[i] })
	for _, helper := range helpers {
		role, _, _ := strings.Cut(helper.Command, " ")
		if strings.HasPrefix(role, "cordon-") && !hit[role] && syscall.Kill(helper.PID, syscall.SIGKILL) == nil {
			hit[role] = true
			counts[role]++
		}
	}
	return len(hit) > 0
}
