package main

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
)

const gitScale = 100_000

func gitLaunches() []measurement {
	launch := func(mode string) measurement {
		return measurement{
			name:   "git-" + mode,
			about:  "run true in a sandbox with --git " + mode + ", and remove it",
			rounds: 100,
			rest:   settle,
			prepare: func(t testing.TB) []contender {
				s := harness.Start(t)
				empty := s.TempDir()
				s.In(empty).Host("git", "init", "-q").OK()
				large := largeRepository(t, s.Caller)
				// Or the kernel would be writing it out during the rounds.
				unix.Sync()
				on := func(name, dir string) contender {
					return program(name, func() *exec.Cmd {
						return s.Command(harness.Binary(t, "supctl"), "run", "--workspace", dir, "--git", mode, "--", "true")
					})
				}
				s.Sh("git ls-files | wc -l; git rev-list --count HEAD", "--workspace", large, "--git", mode).WantOut(fmt.Sprintf("%d\n%[1]d\n", gitScale))
				return []contender{on("an empty repository", empty), on("100,000 files and commits", large), on("no repository", s.TempDir())}
			},
		}
	}
	return []measurement{launch("readonly"), launch("private")}
}

// largeRepository has gitScale commits and as many files. The last commit adds them all.
func largeRepository(t testing.TB, c harness.Caller) string {
	var stream strings.Builder
	stream.WriteString("blob\nmark :1\ndata 2\nx\n")
	for i := range gitScale {
		fmt.Fprintf(&stream, "commit refs/heads/main\ncommitter A <a@a.test> %d +0000\ndata 2\nc\n", 1_000_000_000+i)
	}
	for i := range gitScale {
		fmt.Fprintf(&stream, "M 100644 :1 src/package%03d/file%06d.go\n", i/250, i)
	}
	dir := c.TempDir()
	cmd := c.In(dir).Input(stream.String()).Command("sh", "-ec", "git init -q -b main; git fast-import --quiet; git reset -q --hard")
	// Not through the harness, whose patience this exceeds on a busy machine.
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("make the repository: %v\n%s", err, out)
	}
	return dir
}
