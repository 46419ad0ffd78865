package main

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

const (
	// keptTree makes 20,000 files of 15 kB in out.
	keptTree = `python3 -c '
import os
for n in range(20000):
    dir = f"out/p{n // 400}/d{n // 20}"; os.makedirs(dir, exist_ok=True); open(f"{dir}/f{n}", "wb").write(os.urandom(15000))'`
	// longestWrite writes to a file every millisecond until /dev/shm/end exists, and prints the longest that one took, in nanoseconds.
	longestWrite = `
import os, time
fd, longest = os.open("beat", os.O_WRONLY | os.O_CREAT), 0
print("writing", flush=True)
while not os.path.exists("/dev/shm/end"):
    began = time.monotonic_ns(); os.pwrite(fd, b"x", 0); longest = max(longest, time.monotonic_ns() - began); time.sleep(0.001)
os.remove("/dev/shm/end"); print(longest)`
)

// keptCosts measure a sandbox's disk with 20,000 files and 300 MB.
func keptCosts() []measurement {
	filled := func(t testing.TB) (*harness.Supervisor, harness.Caller, harness.Sandbox) {
		s := harness.Start(t)
		root := s.As(harness.Root)
		box := root.Launch("--keep", "--disk", "2GiB")
		box.Sh(keptTree + "; sync -f .").OK()
		return s, root, box
	}
	return []measurement{
		{name: "kept-snapshot", about: "copy a running sandbox with 20,000 files and 300 MB", rounds: 15, rest: time.Second, prepare: func(t testing.TB) []contender {
			_, root, box := filled(t)
			api := root.Client()
			save := func() error { _, err := api.Sandbox(box.ID).SaveSnapshot(t.Context(), "s"); return err }
			remove := func() error { return api.RemoveSnapshot(t.Context(), &cordonv1.RemoveSnapshotRequest{Name: "s"}) }
			var longest time.Duration
			var forks []*cordonv1.Sandbox
			return []contender{
				{name: "snapshot save", run: save, after: remove},
				{name: "the longest write inside meanwhile", took: &longest, after: remove, run: func() error {
					writer := box.Background("exec", "--", "python3", "-c", longestWrite)
					writer.AwaitOut("writing")
					err := save()
					box.Sh("touch /dev/shm/end").OK()
					if err == nil {
						_, err = fmt.Sscanf(writer.Wait().Stdout, "writing\n%d", &longest)
					}
					return err
				}},
				{name: "fork -n 10, with its snapshot", run: func() (err error) {
					forks, err = api.Sandbox(box.ID).Fork(t.Context(), &cordonv1.ForkRequest{Count: 10})
					return err
				}, after: func() error {
					for _, fork := range forks {
						root.Sandbox(fork.GetId()).Teardown()
					}
					return nil
				}},
			}
		}},
		{name: "kept-start", about: "run true in a new sandbox, from a snapshot with 20,000 files and 300 MB", rounds: 200, rest: settle, prepare: func(t testing.TB) []contender {
			s, root, box := filled(t)
			root.Supctl("snapshot", "save", box.ID, "s").OK()
			from, kept := lifeCycleOn(t, s), lifeCycleOn(t, s)
			from.spec.FromSnapshot, kept.spec.FromSnapshot, kept.spec.Keep = "s", "s", true
			return []contender{
				peersOf(t, s).bwrapTrue(), launchAndExec(t, "Launch + Exec with no snapshot", s),
				{name: "Launch + Exec from the snapshot", run: inTurn(from.launch, from.exec), after: from.teardown},
				{name: "the same with keep", run: inTurn(kept.launch, kept.exec), after: kept.teardown, every: 4},
				program("supctl run --from, the whole process", func() *exec.Cmd { return root.Command(harness.Binary(t, "supctl"), "run", "--from", "s", "--", "true") }),
			}
		}},
		{name: "kept-files", about: "copy, search and delete 20,000 files with 300 MB", rounds: 10, rest: time.Second, prepare: func(t testing.TB) []contender {
			const work = "cp -r out copy; grep -rc nothing copy >/dev/null || :; rm -r copy"
			_, root, box := filled(t)
			host := root.In(root.TempDir())
			host.Host("sh", "-ec", keptTree).OK()
			unix.Sync()
			inside := func(name, id string) contender {
				return program(name, func() *exec.Cmd {
					return root.Command(harness.Binary(t, "supctl"), "exec", id, "--", "sh", "-ec", work)
				})
			}
			return []contender{
				program("the host", func() *exec.Cmd { return host.Command("sh", "-ec", work) }),
				inside("a kept sandbox", box.ID), inside("its fork, which has an overlay", strings.TrimSpace(box.Supctl("fork").OK())),
			}
		}},
	}
}
