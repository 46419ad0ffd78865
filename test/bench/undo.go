package main

import (
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
)

// undoProject makes a repository of 10,000 files, of which 20 are edited and 20 more untracked, beside an ignored directory.
const undoProject = `git init -q; echo node_modules >.gitignore
for d in $(seq 500); do mkdir -p src/p$d; seq ${d}000000 ${d}003999 | split -l 200 - src/p$d/f; done
git add -A; git -c user.name=a -c user.email=a@a.test -c gc.auto=0 commit -qm first; git gc -q
for d in $(seq 20); do echo edited >>src/p$d/faa; echo new >src/p$d/new; done; cp -r src node_modules`

func undoPoints() measurement {
	return measurement{
		name:   "undo-point",
		about:  "run true with supctl shell in a repository of 10,000 files, with an undo point before and after",
		rounds: 50,
		rest:   settle,
		prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			user := s.AtHome(s.TempDir()).In(s.TempDir())
			// Not through the harness, whose patience this exceeds on a busy machine.
			if out, err := user.Command("sh", "-ec", undoProject).CombinedOutput(); err != nil {
				t.Fatalf("make the repository: %v\n%s", err, out)
			}
			user.Script("supctl shell -- -c 'rm src/p1/new'; supctl undo").WantOut("restore  src/p1/new\n")
			unix.Sync()
			with := func(name string, flags ...string) contender {
				return program(name, func() *exec.Cmd {
					return user.Command(harness.Binary(t, "supctl"), append(append([]string{"shell"}, flags...), "--", "-c", "true")...)
				})
			}
			return []contender{with("--no-undo", "--no-undo"), with("with an undo point")}
		},
	}
}
