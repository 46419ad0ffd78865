// Package soak runs many life cycles while the supervisor is killed at random.
// Its defaults suit an ordinary test run; `make soak` gives the full numbers.
package soak

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	_ "github.com/cordon/cordon/internal/cli" // See package e2e.
	_ "github.com/cordon/cordon/internal/cli/mcpserver"
	_ "github.com/cordon/cordon/internal/daemon"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

var (
	cycles  = flag.Int("cycles", 96, "life cycles in all")
	clients = flag.Int("clients", 8, "clients that run them at once")
	kills   = flag.Int("kills", 6, "kills of the supervisor")
	seed    = flag.Uint64("seed", 0, "chooses the kills; 0 for any")
)

// maxOutage bounds the random time for which no supervisor runs.
const maxOutage = 100 * time.Millisecond

func TestMain(m *testing.M) { harness.Main(m) }

func TestNothingIsLostLeakedOrLetOutWhileTheSupervisorIsKilled(t *testing.T) {
	if *cycles < 1 || *clients < 1 || *kills < 0 {
		t.Fatal("-cycles and -clients must be positive, and -kills not negative")
	}
	s := harness.Start(t, harness.Survivable())
	packets := watchForbidden(t, s)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	before := s.Footprint()

	var begun, finished, retries atomic.Int64
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	start := time.Now()
	for range *clients {
		c := client{conn: s.Conn(hurried())}
		running.Go(func() {
			defer c.conn.Close()
			for n := begun.Add(1); n <= int64(*cycles) && ctx.Err() == nil; n = begun.Add(1) {
				if err := c.cycle(ctx, int(n)); err != nil && ctx.Err() == nil {
					t.Errorf("cycle %d: %v", n, err)
					cancel()
				}
				finished.Add(1)
			}
			retries.Add(c.retries)
		})
	}
	restarts := killAtRandom(ctx, t, s, &finished)
	running.Wait()
	took := time.Since(start)
	if t.Failed() {
		return
	}

	s.AwaitFootprint(before)
	wantNoErrorLogged(t, s)
	if records, _ := filepath.Glob(s.StateDir + "/sandboxes/*.json*"); len(records) > 0 || len(s.List()) > 0 {
		t.Errorf("the records %q and the sandboxes %v are left", records, s.List())
	}
	requests := wantOnlyAllowedTraffic(t, s.World)
	if n := packets.Load(); n > 0 {
		t.Errorf("%d packets reached %s, which no sandbox was allowed", n, world.Spare)
	}
	t.Logf("%d life cycles from %d clients in %v, with %d kills and %d repeated calls", finished.Load(), *clients, took.Round(time.Millisecond), len(restarts), retries.Load())
	t.Logf("%d allowed requests arrived, and %d forbidden packets", requests, packets.Load())
	t.Logf("held before %+v, and after %+v", before, s.Footprint())
	if slices.Sort(restarts); len(restarts) > 0 {
		t.Logf("from a supervisor's start until it served: median %v, longest %v", restarts[len(restarts)/2].Round(time.Millisecond), restarts[len(restarts)-1].Round(time.Millisecond))
	}
}

func wantNoErrorLogged(t *testing.T, s *harness.Supervisor) {
	t.Helper()
	if log := s.Log(); strings.Contains(log, "level=ERROR") {
		t.Errorf("the supervisor logged an error:\n%s", log)
	}
}

// killAtRandom spreads the kills over the cycles, and returns how long each restart took.
func killAtRandom(ctx context.Context, t *testing.T, s *harness.Supervisor, finished *atomic.Int64) (restarts []time.Duration) {
	t.Helper()
	if *seed == 0 {
		*seed = rand.Uint64()
	}
	t.Logf("-seed %d", *seed)
	random := rand.New(rand.NewPCG(*seed, 0))
	moments := make([]int64, *kills)
	for i := range moments {
		// Early enough for every client to be at work.
		moments[i] = random.Int64N(int64(max(1, *cycles-*clients)))
	}
	slices.Sort(moments)
	for _, moment := range moments {
		// Each cycle has a deadline, so this ends.
		for finished.Load() < moment && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		if ctx.Err() != nil {
			break
		}
		time.Sleep(time.Duration(random.Int64N(int64(20 * time.Millisecond))))
		s.Kill()
		wantNoErrorLogged(t, s)
		time.Sleep(time.Duration(random.Int64N(int64(maxOutage))))
		began := time.Now()
		s.Restart()
		restarts = append(restarts, time.Since(began))
	}
	return restarts
}

// watchForbidden counts the TCP and UDP packets that reach the address which
// every sandbox tries and none is allowed.
func watchForbidden(t *testing.T, s *harness.Supervisor) *atomic.Int64 {
	t.Helper()
	s.World.SetAddresses(forbiddenName, world.Spare)
	var packets atomic.Int64
	var reading sync.WaitGroup
	t.Cleanup(reading.Wait)
	for _, network := range []string{"ip4:tcp", "ip4:udp"} {
		raw, err := s.World.ListenPacket(network, world.Spare)
		harness.Check(t, err)
		t.Cleanup(func() { _ = raw.Close() })
		reading.Go(func() {
			for buffer := make([]byte, 1); ; packets.Add(1) {
				if _, _, err := raw.ReadFrom(buffer); err != nil {
					return
				}
			}
		})
	}
	// Outside a sandbox the same attempts are counted: two connections, refused at once, and a datagram.
	s.Host("bash", "-c", forbiddenAttempts)
	testenv.Eventually(t, "the packets of an unconfined process", func() bool { return packets.Load() >= 3 })
	packets.Store(0)
	s.World.ResetLogs()
	return &packets
}

// wantOnlyAllowedTraffic returns the number of requests, of which each cycle with a network makes one.
func wantOnlyAllowedTraffic(t *testing.T, w *world.World) int {
	t.Helper()
	seen := map[string]int{}
	for _, request := range w.Requests() {
		seen[request.Host]++
	}
	allowed := map[string]bool{}
	for n := 1; n <= *cycles; n++ {
		if host := hostOf(n); host != "" {
			if allowed[host] = true; seen[host] != 1 {
				t.Errorf("%s got %d requests, and not one", host, seen[host])
			}
		}
	}
	if len(seen) > len(allowed) {
		t.Errorf("%d hosts got requests, and %d were allowed", len(seen), len(allowed))
	}
	for _, query := range w.Queries() {
		if !allowed[query.Name] {
			t.Errorf("the resolver was asked for %s", query.Name)
		}
	}
	return len(seen)
}

// hostOf returns the one host that cycle n is allowed, or "" if it has no network.
func hostOf(n int) string {
	if n%2 == 1 {
		return ""
	}
	return fmt.Sprintf("n%d.wild.test", n)
}
