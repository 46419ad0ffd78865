package undo

import (
	"os"
	"syscall"
	"testing"
)

// processorTime returns the nanoseconds that this process and its children have run.
func processorTime() (total int64) {
	for _, who := range []int{syscall.RUSAGE_SELF, syscall.RUSAGE_CHILDREN} {
		var usage syscall.Rusage
		_ = syscall.Getrusage(who, &usage)
		total += usage.Utime.Nano() + usage.Stime.Nano()
	}
	return total
}

// BenchmarkBegin times an undo point in a repository of 10,000 files: the project's first, and a later one.
func BenchmarkBegin(b *testing.B) {
	f := newFixture(b, `git init -q; for d in $(seq 500); do mkdir -p src/p$d; seq ${d}000000 ${d}003999 | split -l 200 - src/p$d/f; done
		git add -A; git commit -qm first; git gc -q; for d in $(seq 20); do echo edited >>src/p$d/faa; echo new >src/p$d/new; done`)
	for _, name := range []string{"first", "later"} {
		b.Run(name, func(b *testing.B) {
			start := processorTime()
			for b.Loop() {
				if name == "first" {
					check(b, os.RemoveAll(f.store.Dir))
				}
				check(b, f.begin().Discard())
			}
			b.ReportMetric(float64(processorTime()-start)/1e6/float64(b.N), "cpu-ms/op")
		})
	}
}
