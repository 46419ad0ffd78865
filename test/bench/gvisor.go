package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

const (
	idleKernels = 100
	// spareBoots is a rest in which the supervisor has replaced a spare.
	spareBoots = 6 * settle
)

// gVisorCosts compare Cordon under gVisor with runsc alone, and with its own native back end. They need CORDON_TEST_RUNSC.
func gVisorCosts() []measurement {
	if !harness.HasRunsc() {
		return nil
	}
	return []measurement{
		{name: "gvisor-start", about: "make a sandbox with a kernel of its own, and run true in it", rounds: 40, rest: spareBoots, prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			cold, warm := lifeCycleOn(t, s), lifeCycleOn(t, startWithBootedSpares(t))
			cold.spec, warm.spec = gVisorSpec(), gVisorSpec()
			runsc := peersOf(t, s).runsc("true")
			return []contender{
				{name: "runsc run (no network or limits)", run: func() error { return runsc("run", "bench") }},
				{name: "Cordon: Launch + Exec", run: inTurn(warm.launch, warm.exec), after: warm.teardown},
				{name: "Cordon: Launch + Exec with no spares", run: inTurn(cold.launch, cold.exec), after: cold.teardown},
			}
		}},
		{name: "gvisor-exec", about: "run true in a sandbox that is there", rounds: 100, rest: settle, prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			l := lifeCycleOn(t, s)
			l.spec = gVisorSpec()
			runsc := peersOf(t, s).runsc("sleep", "3600")
			harness.Check(t, l.launch())
			harness.Check(t, runsc("run", "--detach", "bench"))
			t.Cleanup(func() { harness.Check(t, runsc("delete", "--force", "bench")) })
			return []contender{
				{name: "runsc exec", run: func() error { return runsc("exec", "bench", "true") }},
				{name: "Cordon: Exec", run: l.exec},
				{name: "a shell that already runs inside", run: shellIn(t, launched(t, s.As(harness.Root).Client(), gVisorSpec()), "/bin/true")},
			}
		}},
		{name: "gvisor-fork", about: "copy a small Python process, which runs on", rounds: 15, rest: spareBoots, prepare: forkUnderGVisor},
		{name: "gvisor-idle", about: fmt.Sprint("a command in one of ", idleKernels, " idle sandboxes, and what those cost"), rounds: 20, rest: settle, prepare: idleUnderGVisor},
		againstNative("gvisor-compute", "a loop in Python", `python3 -c 'sum(n * n for n in range(20_000_000))'`),
		againstNative("gvisor-files", "write, list, read and remove 2,000 small files",
			`mkdir out; cd out; python3 -c 'for n in range(2000): open(f"f{n}", "wb").write(bytes(15000))'; ls -l >/dev/null; cat * >/dev/null; cd ..; rm -r out`),
		againstNative("gvisor-processes", "start 200 processes", `for n in $(seq 200); do /bin/true; done`),
		againstNative("gvisor-download", "download 256 MiB", `curl -sSf -o /dev/null http://a.test/mb/256`),
	}
}

// startWithBootedSpares starts a supervisor with the default spares under gVisor, which the harness leaves out.
func startWithBootedSpares(t testing.TB) *harness.Supervisor {
	return harness.Start(t, harness.Config("gvisor: {runsc: "+harness.Runsc(t)+"}"))
}

// shellIn starts a shell, and returns a function that has it run a program and waits for that. No way of starting a command can be much faster.
func shellIn(t testing.TB, box *client.Sandbox, program string) func() error {
	stdin, commands, inErr := os.Pipe()
	answers, stdout, outErr := os.Pipe()
	shell := box.Command(t.Context(), "sh")
	shell.Stdin, shell.Stdout = stdin, stdout
	harness.Check(t, errors.Join(inErr, outErr, shell.Start()))
	return func() error {
		_, writeErr := fmt.Fprintln(commands, program+"; echo")
		_, readErr := answers.Read(make([]byte, 1))
		return errors.Join(writeErr, readErr)
	}
}

func gVisorSpec() *cordonv1.Spec {
	spec := usualSpec()
	spec.Isolation = cordonv1.IsolationMode_ISOLATION_MODE_GVISOR
	return spec
}

func launched(t testing.TB, api *client.Client, spec *cordonv1.Spec) *client.Sandbox {
	box, err := api.Launch(t.Context(), spec)
	harness.Check(t, err)
	return box
}

// againstNative times a script under both back ends.
func againstNative(name, about, script string) measurement {
	return measurement{name: name, about: about, rounds: 10, rest: settle, prepare: func(t testing.TB) []contender {
		api := harness.Start(t).As(harness.Root).Client()
		in := func(name string, box *client.Sandbox) contender {
			return contender{name: name, run: func() error { return box.Command(t.Context(), "sh", "-ec", script).Run() }}
		}
		return []contender{in("native", launched(t, api, usualSpec())), in("gVisor", launched(t, api, gVisorSpec()))}
	}}
}

func forkUnderGVisor(t testing.TB) []contender {
	const python = "import time; numbers = list(range(100000)); time.sleep(3600)"
	s := startWithBootedSpares(t)
	api, spec := s.As(harness.Root).Client(), gVisorSpec()
	spec.DiskBytes = 64 << 20
	box := launched(t, api, spec)
	_, err := box.Command(t.Context(), "python3", "-c", python).StartDetached()
	runsc, image := peersOf(t, s).runsc("python3", "-c", python), filepath.Join(harness.TempDir(t, harness.Root), "image")
	harness.Check(t, errors.Join(err, runsc("run", "--detach", "parent")))
	t.Cleanup(func() { harness.Check(t, runsc("delete", "--force", "parent")) })
	time.Sleep(quiet)
	var forks []*cordonv1.Sandbox
	return []contender{
		{name: "runsc checkpoint + restore (no files, network or limits)", run: func() error {
			return errors.Join(runsc("checkpoint", "--leave-running", "--compression=none", "--image-path", image, "parent"), runsc("restore", "--detach", "--image-path", image, "copy"))
		}, after: func() error { return errors.Join(runsc("delete", "--force", "copy"), os.RemoveAll(image)) }},
		{name: "Cordon: Fork", run: func() (err error) {
			forks, err = box.Fork(t.Context(), nil)
			return err
		}, after: func() error {
			_, err := api.Sandbox(forks[0].GetId()).Teardown(t.Context())
			return err
		}},
	}
}

func idleUnderGVisor(t testing.TB) []contender {
	s := harness.Start(t, harness.Wrapper("prlimit", "--nofile=20000:20000"))
	api := s.As(harness.Root).Client()
	time.Sleep(quiet)
	empty := memoryInUse(t)
	var run func() error
	for range idleKernels {
		box := launched(t, api, gVisorSpec())
		run = func() error { return box.Command(t.Context(), "true").Run() }
		harness.Check(t, run())
	}
	time.Sleep(quiet)
	each := float64(memoryInUse(t)-empty) / idleKernels / (1 << 20)
	fmt.Printf("%d sandboxes that have run a command: %.1f MiB each; %v\n", idleKernels, each, idleCPU(t, s))
	return []contender{{name: "Cordon: Exec", run: run}}
}

// runsc returns a function that runs runsc on a container which runs argv from the host's /usr. It
// has no network and no cgroups, which favours runsc.
func (p peers) runsc(argv ...string) func(args ...string) error {
	const config = `{
		"ociVersion": "1.0.2",
		"process": {"args": [%s], "cwd": "/", "env": ["PATH=/usr/bin"]},
		"root": {"path": "rootfs", "readonly": true},
		"mounts": [{"destination": "/usr", "type": "bind", "source": "/usr", "options": ["rbind", "ro"]}]
	}`
	quoted := fmt.Sprintf("%q", argv[0])
	for _, arg := range argv[1:] {
		quoted += fmt.Sprintf(", %q", arg)
	}
	bundle := p.root.TempDir(harness.File{Name: "config.json", Content: fmt.Sprintf(config, quoted)})
	rootfs := filepath.Join(bundle, "rootfs")
	harness.Mkdir(p.t, harness.Root, rootfs)
	for _, dir := range []string{"lib", "lib64"} {
		harness.Check(p.t, os.Symlink("usr/"+dir, filepath.Join(rootfs, dir)))
	}
	// runsc leaves the network namespace of its file servers mounted there.
	p.t.Cleanup(func() { _ = syscall.Unmount(filepath.Join(bundle, "state", "null-netns"), 0) })
	flags := []string{"--root", filepath.Join(bundle, "state"), "--network=none", "--ignore-cgroups", "--overlay2=none"}
	command := func(args []string) *exec.Cmd {
		return p.root.In(bundle).Command(harness.Runsc(p.t), slices.Concat(flags, args)...)
	}
	// No output is captured: a detached container would hold the pipe.
	return func(args ...string) error { return command(args).Run() }
}
