package cgroup_test

import (
	"testing"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
)

var typical = cgroup.Limits{MemoryBytes: 512 * mib, Pids: 1024, CPUs: 1}

// BenchmarkSandbox reports the shares of launch and teardown apart.
func BenchmarkSandbox(b *testing.B) {
	h := newHost(b)
	var launch time.Duration
	for b.Loop() {
		began := time.Now()
		s := must(h.NewSandbox(cgroup.Owner{}, "a", typical, initUID))
		must(s.InitPlacement()).Close()
		launch += time.Since(began)
		check(b, s.Destroy(b.Context()))
	}
	b.ReportMetric(float64(launch.Nanoseconds())/float64(b.N), "launch-ns/op")
}

// BenchmarkLeaf reports the share that comes before the command starts apart.
func BenchmarkLeaf(b *testing.B) {
	s := newHost(b).sandbox(b, "a", typical)
	var create time.Duration
	for b.Loop() {
		began := time.Now()
		leaf, p, err := s.NewLeaf()
		create += time.Since(began)
		check(b, err)
		p.Close()
		must(leaf.Usage())
		leaf.Release()
	}
	b.ReportMetric(float64(create.Nanoseconds())/float64(b.N), "create-ns/op")
}

// BenchmarkKill ends a process that has just started, when the kernel delays
// the notification that its group is empty.
func BenchmarkKill(b *testing.B) {
	s := newHost(b).sandbox(b, "a", typical)
	for b.Loop() {
		b.StopTimer()
		leaf, p := command(b, s, idle)
		p.expect(b, "ready")
		b.StartTimer()
		check(b, leaf.Kill(b.Context()))
		b.StopTimer()
		p.expectKilled(b)
		leaf.Release()
		b.StartTimer()
	}
}
