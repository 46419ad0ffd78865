package main

import (
	"fmt"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// repositoryFiles is the size of an ordinary project.
const repositoryFiles = 500

// wholeRuns times supctl run, from its start to its exit, in the ways that people use it most.
func wholeRuns() []measurement {
	run := func(t testing.TB, s *harness.Supervisor, name string, args ...string) contender {
		args = append(append([]string{"run"}, usualFlags()...), args...)
		return program(name, func() *exec.Cmd { return s.Command(harness.Binary(t, "supctl"), args...) })
	}
	return []measurement{{
		name: "run-repository", about: fmt.Sprintf("supctl run -- true, in a repository of %d files", repositoryFiles), rounds: 100, rest: settle,
		prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			dir := s.TempDir()
			for i := range repositoryFiles {
				harness.WriteFile(t, s.User, fmt.Sprintf("%s/src/package%02d/file%03d.go", dir, i/20, i), fmt.Sprintln(i))
			}
			s.In(dir).Script("git init -q && git add . && git -c user.name=A -c user.email=a@a.test commit -qm first").OK()
			unix.Sync()
			contenders := []contender{peersOf(t, s).bwrapTrue(), run(t, s, "no workspace", "--", "true")}
			for _, mode := range []string{"readonly", "private", "sync"} {
				contenders = append(contenders, run(t, s, "--git "+mode, "--workspace", dir, "--git", mode, "--", "true"))
			}
			return contenders
		},
	}, {
		name: "run-curl", about: "fetch one page from an allowed host with curl", rounds: 100, rest: settle,
		prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			curl := []string{"--", testenv.RequireTool(t, "curl"), "-fsS", "http://a.test/"}
			onHostNetwork := program("bwrap, on the host's network", func() *exec.Cmd {
				return peersOf(t, s).bwrap(append([]string{"--share-net"}, curl...)...)
			})
			// A run that does not use its gateway has the next one's start only on its first packet.
			other := harness.Start(t)
			unexpected := run(t, other, "the same, after a run with no traffic", curl...)
			unexpected.after = run(t, other, "", "--", "true").run
			return []contender{onHostNetwork.asBaseline("bwrap"), run(t, s, "supctl run", curl...), unexpected}
		},
	}}
}
