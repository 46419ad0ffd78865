package undo

import (
	"os"
	"testing"
)

// BenchmarkBegin times an undo point in a repository of 10,000 files: the project's first, and a later one.
func BenchmarkBegin(b *testing.B) {
	f := newFixture(b, `git init -q; for d in $(seq 500); do mkdir -p src/p$d; seq ${d}000000 ${d}003999 | split -l 200 - src/p$d/f; done
		git add -A; git commit -qm first; git gc -q; for d in $(seq 20); do echo edited >>src/p$d/faa; echo new >src/p$d/new; done`)
	for _, name := range []string{"first", "later"} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if name == "first" {
					check(b, os.RemoveAll(f.store.Dir))
				}
				check(b, f.begin().Discard())
			}
		})
	}
}
