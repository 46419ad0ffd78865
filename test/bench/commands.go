package main

import (
	"fmt"
	"io"
	"os/exec"
	"path"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/test/harness"
)

// directSandbox launches a sandbox for a client with no relay in its way, which
// only root's is. The workload is still unprivileged.
func directSandbox(t testing.TB) (*harness.Supervisor, *client.Sandbox) {
	s := harness.Start(t)
	root := s.As(harness.Root)
	return s, root.Client().Sandbox(root.Launch(append(usualFlags(), "--workspace", s.TempDir())...).ID)
}

func manyCommands() measurement {
	return measurement{
		name: "commands", about: "run true, again and again in one sandbox", rounds: 10_000,
		prepare: func(t testing.TB) []contender {
			s, box := directSandbox(t)
			return []contender{
				bareTrue(),
				emptyCall(t, s),
				{name: "Exec", run: sampling(t, s, 2500, func() error { return box.Command(t.Context(), "true").Run() })},
			}
		},
	}
}

func execAgainstRunc() measurement {
	return measurement{
		name: "exec", about: "run true in a sandbox or a container that exists", rounds: 300,
		prepare: func(t testing.TB) []contender {
			s, box := directSandbox(t)
			runc := peersOf(t, s).runc()
			// Created and never started, its first process waits.
			harness.Check(t, runc("create", "bench"))
			t.Cleanup(func() { harness.Check(t, runc("delete", "--force", "bench")) })
			return []contender{
				{name: "Exec", run: func() error { return box.Command(t.Context(), "true").Run() }},
				{name: "runc exec", run: func() error { return runc("exec", "bench", "true") }},
			}
		},
	}
}

func commandsAtOnce() measurement {
	return measurement{
		name: "commands-at-once", about: "run 200 commands that are all alive together, in one sandbox", rounds: 50,
		prepare: func(t testing.TB) []contender {
			s, box := directSandbox(t)
			return []contender{{name: "200 times Exec of cat", run: sampling(t, s, 10, func() error {
				var inputs []io.Closer
				var running errgroup.Group
				for range 200 {
					cmd := box.Command(t.Context(), "cat")
					r, w := io.Pipe()
					cmd.Stdin, inputs = r, append(inputs, w)
					if err := cmd.Start(); err != nil {
						return err
					}
					running.Go(cmd.Wait)
				}
				for _, input := range inputs {
					_ = input.Close()
				}
				return running.Wait()
			})}}
		},
	}
}

func stdoutRate() measurement {
	return measurement{
		name: "stdout", about: "stream 1,000 MB from a command's stdout to its caller", rounds: 7,
		prepare: func(t testing.TB) []contender {
			_, box := directSandbox(t)
			args := []string{"if=/dev/zero", "bs=1MB", "count=1000", "status=none"}
			// Without its ReadFrom, which would read in pieces of 8 KiB.
			discard := struct{ io.Writer }{io.Discard}
			return []contender{
				{name: "a plain pipe", run: func() error {
					cmd := exec.Command("dd", args...)
					cmd.Stdout = discard
					return cmd.Run()
				}},
				{name: "Exec", run: func() error {
					cmd := box.Command(t.Context(), "dd", args...)
					cmd.Stdout = discard
					return cmd.Run()
				}},
			}
		},
	}
}

// sampling prints what the supervisor and init hold after every so many runs.
func sampling(t testing.TB, s *harness.Supervisor, every int, run func() error) func() error {
	runs := -warmUpRounds
	return func() error {
		err := run()
		if runs++; runs > 0 && runs%every == 0 {
			fmt.Printf("after %d:", runs)
			for _, p := range s.Processes() {
				_, resident, _ := strings.Cut(harness.ReadFile(t, fmt.Sprintf("/proc/%d/status", p.PID)), "RssAnon:")
				fmt.Printf(" %s %s KiB;", path.Base(strings.Fields(p.Command)[0]), strings.Fields(resident)[0])
			}
			fmt.Printf(" %+v\n", s.Footprint())
		}
		return err
	}
}
