package main

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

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
	return []measurement{launch("readonly"), launch("private"), launch("sync"), gitSync()}
}

// gitSync times commands in sandboxes that exist. Under sync, a command ends once its commit is on the
// host, so the difference from private is how long the commit takes to arrive.
func gitSync() measurement {
	return measurement{
		name: "git-in-step", about: "run a command in a sandbox on 100,000 files and 10,000 refs", rounds: 40,
		// Longer than the helper's poll, so that it has caught up with the last command.
		rest: 300 * time.Millisecond,
		prepare: func(t testing.TB) (contenders []contender) {
			s := harness.Start(t)
			root := s.As(harness.Root)
			for _, mode := range []string{"private", "sync"} {
				host := s.In(largeRepository(t, s.Caller))
				host.Host("sh", "-ec", `git rev-list -10000 HEAD | awk '{print "create refs/tags/t" NR, $1}' | git update-ref --stdin; git pack-refs --all`).OK()
				box := root.Client().Sandbox(root.Launch("--workspace", host.Host("pwd").OK(), "--git", mode).ID)
				// This is git commit without its look at every file, which would hide the rest.
				const commit = `git update-index --cacheinfo 100644,$(date +%N | git hash-object -w --stdin),src/package000/file000000.go
					git update-ref HEAD $(git commit-tree -p HEAD -m c $(git write-tree))`
				arrived := func() error {
					inside, err := box.Command(t.Context(), "git", "rev-parse", "HEAD").Output()
					if onHost := host.Host("git", "rev-parse", "HEAD").Stdout; err == nil && (string(inside) == onHost) != (mode == "sync") {
						err = fmt.Errorf("the sandbox is at %s, and the host at %s", inside, onHost)
					}
					return err
				}
				contenders = append(contenders,
					contender{name: "true, " + mode, run: func() error { return box.Command(t.Context(), "true").Run() }},
					contender{name: "one commit, " + mode, run: func() error { return box.Command(t.Context(), "sh", "-ec", commit).Run() }, after: arrived})
			}
			unix.Sync()
			return contenders
		},
	}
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
