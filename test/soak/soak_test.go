// Package soak runs many life cycles while the supervisor, the keeper and the helpers are killed at random.
// Its defaults suit an ordinary test run; `make soak` gives the full numbers.
package soak

import (
	"context"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	_ "github.com/cordon/cordon/internal/cli" // See package e2e.
	_ "github.com/cordon/cordon/internal/cli/mcpserver"
	_ "github.com/cordon/cordon/internal/daemon"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

var (
	cycles   = flag.Int("cycles", 96, "life cycles in all")
	clients  = flag.Int("clients", 8, "clients that run them at once")
	kills    = flag.Int("kills", 8, "kills of the supervisor, the keeper or helpers")
	jobEvery = flag.Int("job-every", 5, "one cycle in this many is a job of testdata's")
	only     = flag.String("jobs", "", "the kinds of job, with commas; default: all")
	seed     = flag.Uint64("seed", 0, "chooses the kills; 0 for any")
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestNothingIsLostLeakedOrLetOutWhileProcessesAreKilled(t *testing.T) {
	if *cycles < 1 || *clients < 1 || *jobEvery < 1 || *kills < 0 {
		t.Fatal("-cycles, -clients and -job-every must be positive, and -kills not negative")
	}
	var withSpares string
	if harness.HasRunsc() {
		withSpares = "gvisor: {runsc: " + harness.Runsc(t) + "}"
	}
	s := harness.Start(t, append(rig.Options(t, withSpares), harness.Survivable())...)
	packets, scripts := watchForbidden(t, s), newJobs(t, s)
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
				var err error
				if scripts.kindOf(int(n)) != "" {
					err = scripts.run(int(n))
				} else {
					err = c.cycle(ctx, int(n))
				}
				if err != nil && ctx.Err() == nil {
					t.Errorf("cycle %d: %v", n, err)
					cancel()
				}
				finished.Add(1)
			}
			retries.Add(c.retries)
		})
	}
	k := killAtRandom(ctx, t, s, &finished)
	running.Wait()
	took := time.Since(start)
	if t.Failed() {
		return
	}

	s.DropBootedSpares()
	s.AwaitFootprint(before)
	k.checkLog(t, s)
	if records, _ := filepath.Glob(s.StateDir + "/sandboxes/*.json*"); len(records) > 0 || len(s.List()) > 0 {
		t.Errorf("the records %q and the sandboxes %v are left", records, s.List())
	}
	for _, pattern := range []string{"changes/*", "git/*/*", "kept/v1/*/*"} {
		if left, _ := filepath.Glob(s.StateDir + "/" + pattern); len(left) > 0 {
			t.Errorf("the state directory still has %d of %s, such as:\n%s", len(left), pattern, s.As(harness.Root).Host("sh", "-c", `find "$0"; cat "$0"/*.json`, left[0]))
		}
	}
	requests := wantOnlyAllowedTraffic(t, s.World, scripts)
	if n := packets.Load(); n > 0 {
		t.Errorf("%d packets reached %s, which no sandbox was allowed", n, world.Spare)
	}
	t.Logf("%d life cycles from %d clients in %v, with %d repeated calls; among them %v", finished.Load(), *clients, took.Round(time.Millisecond), retries.Load(), scripts)
	t.Logf("why the scripts repeated steps:%s", scripts.reasons())
	restarts := k.restarts
	t.Logf("killed: %d supervisors, %d keepers, and the helpers %v", len(restarts), k.keepers, k.helpers)
	t.Logf("%d allowed requests arrived, and %d forbidden packets", requests, packets.Load())
	t.Logf("held before %+v, and after %+v", before, s.Footprint())
	if slices.Sort(restarts); len(restarts) > 0 {
		t.Logf("from a supervisor's start until it served: median %v, longest %v", restarts[len(restarts)/2].Round(time.Millisecond), restarts[len(restarts)-1].Round(time.Millisecond))
	}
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

// wantOnlyAllowedTraffic returns the number of requests, of which each cycle with a network makes at least one.
func wantOnlyAllowedTraffic(t *testing.T, w *world.World, scripts *jobs) int {
	t.Helper()
	seen := map[string]int{}
	for _, request := range w.Requests() {
		seen[request.Host]++
	}
	allowed := map[string]bool{}
	for n := 1; n <= *cycles; n++ {
		if kind, host := scripts.kindOf(n), keyOf(n)+".wild.test"; kind == "secret" || kind == "" && hostOf(n) != "" {
			if allowed[host] = true; seen[host] == 0 {
				t.Errorf("%s got no request", host)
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
	return keyOf(n) + ".wild.test"
}

func keyOf(n int) string { return fmt.Sprint("n", n) }
