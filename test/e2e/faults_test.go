//go:build faults

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// faultBed is a supervisor with fault points (see package fault), a sandbox that
// must come through everything, and the flags of one that uses every step.
type faultBed struct {
	*harness.Supervisor
	t         *testing.T
	control   string
	git       gitShell
	flags     []string
	bystander harness.Sandbox

	footprint  harness.Footprint
	goroutines int
}

func newFaultBed(t *testing.T) *faultBed {
	t.Helper()
	t.Parallel()
	b := &faultBed{t: t, control: harness.TempDir(t, harness.Root)}
	b.Supervisor = harness.Start(t, harness.Environment("CORDON_FAULTS="+b.control), harness.Config("images: {root_sandboxes: 1}"))
	// The sandboxes' clients are not to try again by themselves.
	b.Caller = b.Env("CORDON_RECONNECT=0")
	// The image has no git, so a commit lies ready in the workspace.
	b.git = newGitShell(t, b.Caller, `repo w; cd w; mkdir objects
		GIT_OBJECT_DIRECTORY=objects GIT_ALTERNATE_OBJECT_DIRECTORIES=.git/objects git commit-tree -p HEAD -m work HEAD: >commit`)
	// A pull has an undo of its own, which no teardown comes to.
	image := imageArchive(t, imageSaying(t, ""))
	b.Supctl("images", "pull", image).OK()
	harness.Check(t, os.Remove(b.control+"/trace"))
	b.flags = []string{
		"launch", "--name", "victim", "--request-id", "", "--workspace", b.git.dir + "/w", "--git", "private", "--cow", "--allow", "a.test",
		"--broker", "unix:" + b.TempDir() + "/broker.sock", "--image", image, "--root",
	}
	b.bystander = b.Launch()
	b.bystander.Sh("echo here >/tmp/f").OK()

	// A whole life, with an adoption, shows every point and sets the baseline.
	box := b.use(b.launch("first"))
	crashAndRestart(b.Supervisor)
	box.Teardown()
	b.collect(box)
	b.footprint, b.goroutines = b.Footprint(), b.countGoroutines()
	for range 5 {
		// The least, since a connection may still have been closing.
		b.footprint.Descriptors, b.goroutines = min(b.footprint.Descriptors, b.Footprint().Descriptors), min(b.goroutines, b.countGoroutines())
	}
	return b
}

// launch repeats its request when it is given the same key.
func (b *faultBed) launch(key string) harness.Result {
	b.flags[slices.Index(b.flags, "--request-id")+1] = key
	return b.Supctl(b.flags...)
}

// use leaves a change, a commit, a gateway and a job.
func (b *faultBed) use(launched harness.Result) harness.Sandbox {
	b.t.Helper()
	box := b.Sandbox(launched.OK())
	box.Sh(`set -e; echo new >new; cp -r objects .git/; mkdir -p .git/refs/heads; cp commit .git/refs/heads/work
		wget -qO- http://a.test/; setsid sleep 600 &`).OK()
	return box
}

// collect checks that the work of an ended sandbox has reached its owner.
func (b *faultBed) collect(box harness.Sandbox) {
	b.t.Helper()
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ENDED, "")
	b.git.want("cd w; ref=refs/cordon/"+box.ID+"/heads/work; git log -1 --format=%s $ref; git update-ref -d $ref", "work")
	box.Supctl("diff").WantOutHas("new")
	box.Supctl("discard").OK()
}

func (b *faultBed) countGoroutines() int {
	b.t.Helper()
	file := b.control + "/goroutines"
	harness.Check(b.t, os.WriteFile(file, nil, 0o600))
	harness.Check(b.t, syscall.Kill(b.PID(), syscall.SIGUSR2))
	var n int
	testenv.Eventually(b.t, "the number of goroutines", func() bool {
		var err error
		n, err = strconv.Atoi(strings.TrimSpace(harness.ReadFile(b.t, file)))
		return err == nil
	})
	return n
}

// each calls try at each point of a phase, with arm to set the fault, and then
// checks that all is as it was.
func (b *faultBed) each(fault string, phases []string, try func(point string, arm func())) {
	b.t.Helper()
	var points []string
	for line := range strings.Lines(harness.ReadFile(b.t, b.control+"/trace")) {
		point := strings.TrimSpace(line)
		if phase, _, _ := strings.Cut(point, ":"); slices.Contains(phases, phase) && !slices.Contains(points, point) {
			points = append(points, point)
		}
	}
	if len(points) < 6 {
		b.t.Fatalf("the only points are %q", points)
	}
	for _, point := range points {
		b.t.Log(fault, point)
		trigger := fmt.Sprintf("%s/%s %s", b.control, fault, point)
		try(point, func() { harness.WriteFile(b.t, harness.Root, trigger, "") })
		if harness.Exists(trigger) {
			b.t.Fatalf("%s was never reached", point)
		}
		b.AwaitFootprint(b.footprint)
		testenv.Eventually(b.t, fmt.Sprint("the goroutines to return to ", b.goroutines), func() bool { return b.countGoroutines() <= b.goroutines })
		wantNoGitDirectories(b.t, b.Supervisor)
		wantNoChangeSets(b.t, b.Supervisor)
		if records, _ := filepath.Glob(b.StateDir + "/sandboxes/*.json*"); len(records) != len(b.List()) || len(records) > 1 {
			b.t.Fatalf("the records are %q, and the sandboxes %v", records, b.List())
		}
		if images := imagesOf(b.Caller); len(images) != 1 || images[0].GetSandboxes() > 0 {
			b.t.Fatalf("the images are %v", images)
		}
	}
	if b.bystander.ID != "" {
		b.bystander.Sh("cat /tmp/f").WantOut("here\n")
	}
	b.use(b.launch("last")).Teardown()
}

func (b *faultBed) restartOnceKilled() {
	b.t.Helper()
	testenv.Eventually(b.t, "the supervisor to die", b.Ended)
	crashAndRestart(b.Supervisor)
}

func TestLaunchThatFailsAtAnyStepLeavesNothing(t *testing.T) {
	b := newFaultBed(t)
	b.each("fail", []string{"launch"}, func(point string, arm func()) {
		arm()
		b.launch(point).WantCode(125).WantErr(strings.TrimPrefix(point, "launch: "), "injected fault")
	})
}

func TestLaunchCutShortAtAnyStepCanBeRepeated(t *testing.T) {
	b := newFaultBed(t)
	b.each("kill", []string{"launch"}, func(point string, arm func()) {
		arm()
		b.launch(point).WantCode(125)
		b.restartOnceKilled()
		box := b.Sandbox(b.launch(point).OK())
		box.Exec("true").OK()
		box.Teardown()
	})
}

func TestTeardownThatFailsAtAnyStepIsFinishedByTheNext(t *testing.T) {
	b := newFaultBed(t)
	b.each("fail", []string{"undo"}, func(point string, arm func()) {
		box := b.use(b.launch(point))
		arm()
		box.Supctl("teardown").WantCode(125).WantErr("injected fault")
		if trace := harness.ReadFile(t, b.control+"/trace"); !strings.HasSuffix(trace, point+"\n") {
			t.Errorf("it went on past %s", point)
		}
		if !harness.Exists(b.StateDir + "/sandboxes/" + box.ID + ".json") {
			t.Errorf("its record went before %s had worked", point)
		}
		box.Teardown()
		b.collect(box)
	})
}

func TestTeardownCutShortAtAnyStepIsFinishedByTheNextSupervisor(t *testing.T) {
	b := newFaultBed(t)
	b.each("kill", []string{"undo", "end"}, func(point string, arm func()) {
		box := b.use(b.launch(point))
		arm()
		box.Supctl("teardown").WantCode(125)
		b.restartOnceKilled()
		wantEnded(t, box, cordonv1.EventReason_EVENT_REASON_TORN_DOWN)
		if harness.HostCounters(box.Counters(), "a.test").GetRxBytes() == 0 {
			t.Errorf("its counters were lost: %v", box.Counters())
		}
		b.collect(box)
	})
}

func TestCgroupsThatOutlastATeardownAreRemovedLater(t *testing.T) {
	b := newFaultBed(t)
	for _, fault := range []string{"fail", "kill"} {
		box, trigger := b.use(b.launch(fault)), b.control+"/"+fault+" destroy: remove the cgroups"
		harness.WriteFile(t, harness.Root, trigger, "")
		box.Supctl("teardown")
		testenv.Eventually(t, "the fault", func() bool { return !harness.Exists(trigger) })
		if fault == "kill" {
			b.restartOnceKilled()
		}
		b.collect(box)
		b.AwaitFootprint(b.footprint)
	}
}

func TestAdoptionThatFailsAtAnyStepKeepsTheWork(t *testing.T) {
	b := newFaultBed(t)
	// The fault would strike whichever sandbox came first.
	b.bystander.Teardown()
	b.bystander = harness.Sandbox{}
	b.footprint, b.goroutines = b.Footprint(), b.countGoroutines()
	b.each("fail", []string{"adoption"}, func(point string, arm func()) {
		box := b.use(b.launch(point))
		arm()
		crashAndRestart(b.Supervisor)
		wantEndedSaying(t, box, cordonv1.EventReason_EVENT_REASON_NOT_ADOPTED, "injected fault")
		b.collect(box)
	})
}

func TestAdoptionCutShortAtAnyStepCostsNothing(t *testing.T) {
	b := newFaultBed(t)
	b.each("kill", []string{"adoption"}, func(point string, arm func()) {
		box := b.use(b.launch(point))
		b.Kill()
		arm()
		b.StartExpectingExit()
		b.Restart()
		box.Sh("wget -qO- http://a.test/; pidof sleep").OK()
		box.Teardown()
		b.collect(box)
	})
}
