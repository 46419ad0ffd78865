package e2e

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// ciJob is root in a CI job: there is no supervisor, and the cgroup is shared
// with the job's runner.
type ciJob struct {
	harness.Caller
	t      *testing.T
	cgroup *testenv.Cgroup
	runs   string
	runner int
}

func newCIJob(t *testing.T) *ciJob {
	t.Helper()
	j := &ciJob{t: t, runs: harness.TempDir(t, harness.Root), cgroup: testenv.NewCgroup(t)}
	j.Caller = harness.NewCaller(t, j.runs+"/none").As(harness.Root).Env("CORDON_STANDALONE_DIR=" + j.runs)
	runner := j.Command("sleep", "600")
	harness.Check(t, j.cgroup.Start(runner))
	j.runner = runner.Process.Pid
	t.Cleanup(func() { _, _ = runner.Process.Kill(), runner.Wait() })
	return j
}

// step starts a program beside the runner, wherever in the job's cgroup that is.
func (j *ciJob) step(argv ...string) *harness.Process {
	j.t.Helper()
	join := fmt.Sprintf("until echo 0 >%[1]s/cgroup.procs || echo 0 >%[1]s/cordon.supervisor/cgroup.procs; do :; done 2>/dev/null\n", j.cgroup.Unified)
	for _, dir := range j.cgroup.V1() {
		join += "echo 0 >" + dir + "/cgroup.procs\n"
	}
	return j.Spawn(j.Command("sh", append([]string{"-ec", join + `exec "$@"`, "step"}, argv...)...))
}

func (j *ciJob) standalone(script string, flags ...string) *harness.Process {
	j.t.Helper()
	return j.step(slices.Concat([]string{"supctl", "run", "--standalone"}, flags, []string{"--", "sh", "-ec", script})...)
}

// traces lists what runs have added to the job: files, cgroups and processes.
func (j *ciJob) traces() (found []string) {
	found, _ = filepath.Glob(j.runs + "/*")
	for _, root := range j.cgroup.Dirs() {
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() && path != root {
				found = append(found, path)
			}
			return nil
		})
	}
	for _, file := range []string{"cgroup.procs", "cgroup.subtree_control"} {
		found = append(found, strings.Fields(harness.ReadFile(j.t, j.cgroup.Unified+"/"+file))...)
	}
	return slices.DeleteFunc(found, func(trace string) bool { return trace == strconv.Itoa(j.runner) })
}

func (j *ciJob) wantNoTrace() {
	j.t.Helper()
	if left := j.traces(); len(left) > 0 {
		j.t.Errorf("left behind: %q", left)
	}
}

// onlyChild returns the one child of a process.
func onlyChild(t *testing.T, p *harness.Process) int {
	t.Helper()
	pid, err := strconv.Atoi(harness.NewCaller(t, "").Host("pgrep", "-P", strconv.Itoa(p.PID())).OK())
	harness.Check(t, err)
	return pid
}

const standaloneBusy = "curl -sSf http://a.test/; setsid sleep 600 & echo started; sleep 600"

func TestStandaloneRunNeedsNoDaemonAndProvesWhatItContacted(t *testing.T) {
	job := newCIJob(t)
	dir := harness.TempDir(t, harness.Alice)
	job.standalone("curl -sSf http://a.test/ >page; id -u; grep SigIgn /proc/self/status",
		"--workspace", dir, "--allow", "a.test", "--fail-on-denied", "--report", dir+"/report.json").
		Wait().WantOut(fmt.Sprintf("%d\nSigIgn:\t0000000000000000\n", harness.Alice.UID)).WantNowhere("supctl:")
	job.wantNoTrace()
	harness.WantOwner(t, dir+"/page", harness.Alice)
	if counters := harness.ReadReport(t, dir+"/report.json").Counters; len(counters.GetHosts()) != 1 ||
		harness.HostCounters(counters, "a.test").GetRxBytes() == 0 {
		t.Errorf("the report's counters are %v", counters)
	}
}

func TestStandaloneRunHasItsLimitsAndTheGivenPolicy(t *testing.T) {
	job := newCIJob(t)
	job.standalone("head -c 256M /dev/zero | tail -c 200M", "--memory", "32MiB").Wait().WantCode(137).WantErr("out of memory")
	dir := job.TempDir(harness.File{Name: "good", Content: "network: {deny: [b.test]}"}, harness.File{Name: "bad", Content: "netwrk: {}"})
	job.standalone("curl -sSf http://a.test/; curl -s http://b.test/", "--network", "public", "--supervisor-config", dir+"/good").
		Wait().WantCode(6).WantOutHas("a.test").WantErr("refused b.test", "operator")
	job.standalone("echo ran", "--supervisor-config", dir+"/bad").Wait().WantCode(125).WantErr("did not start", `"netwrk"`).WantNowhere("ran\n")
	job.wantNoTrace()
}

func TestStandaloneRefusesWhatItCannotHonour(t *testing.T) {
	job := newCIJob(t)
	dir := job.TempDir(harness.File{Name: "spec.yaml", Content: "workspace: {source: ., copy_on_write: true}"})
	job.standalone("true", "--workspace", dir, "--cow").Wait().WantCode(125).WantErr("--cow", "before they can be applied")
	job.standalone("true", "-f", dir+"/spec.yaml").Wait().WantCode(125).WantErr("--cow")
	job.standalone("true", "--socket", "s").Wait().WantCode(125).WantErr("no --socket")
	job.As(harness.Alice).Run("--standalone", "true").WantCode(125).WantErr("needs root", "sudo")
	job.Run("--supervisor-config", "c", "true").WantCode(125).WantErr("needs --standalone")
	job.Host("cp", harness.Binary(t, "supctl"), dir).OK()
	job.Env("PATH=/nowhere").Host(dir+"/supctl", "run", "--standalone", "true").WantCode(125).WantErr("install the two together")
	job.wantNoTrace()
}

func TestStandaloneLeavesNothingWhicheverOfItsProcessesIsKilled(t *testing.T) {
	start := func(t *testing.T) (*ciJob, *harness.Process) {
		job := newCIJob(t)
		run := job.standalone(standaloneBusy, "--allow", "a.test")
		run.AwaitOut("started")
		if len(job.traces()) == 0 {
			t.Fatal("a live run shows no trace")
		}
		return job, run
	}
	t.Run("the job is cancelled", func(t *testing.T) {
		job, run := start(t)
		harness.Check(t, syscall.Kill(-run.PID(), syscall.SIGTERM))
		run.Wait().WantCode(143)
		job.wantNoTrace()
	})
	t.Run("supctl", func(t *testing.T) {
		job, run := start(t)
		harness.Check(t, syscall.Kill(-run.PID(), syscall.SIGKILL))
		testenv.Eventually(t, "every trace to go", func() bool { return len(job.traces()) == 0 })
	})
	t.Run("the supervisor", func(t *testing.T) {
		job, run := start(t)
		harness.Check(t, syscall.Kill(onlyChild(t, run), syscall.SIGKILL))
		run.Wait().WantCode(125).WantErr("the private supervisor died")
		job.wantNoTrace()
	})
	t.Run("both, and the next run sweeps", func(t *testing.T) {
		job, run := start(t)
		supervisor := onlyChild(t, run)
		run.Signal(syscall.SIGSTOP)
		harness.Check(t, syscall.Kill(supervisor, syscall.SIGKILL))
		run.Signal(syscall.SIGKILL)
		run.Wait()
		testenv.Eventually(t, "the sandbox to die with its supervisor", func() bool {
			events, _ := filepath.Glob(job.cgroup.Unified + "/cordon-*/cgroup.events")
			return len(events) == 1 && strings.Contains(harness.ReadFile(t, events[0]), "populated 0")
		})
		job.standalone("true").Wait().OK()
		job.wantNoTrace()
	})
}

func TestStandaloneRunsOfOneJobLeaveEachOtherAlone(t *testing.T) {
	job := newCIJob(t)
	dir := harness.TempDir(t, harness.Alice)
	first := job.standalone("echo started; sleep 600")
	first.AwaitOut("started")
	second := job.standalone("echo started; until [ -e go ]; do sleep 0.05; done; head -c 256M /dev/zero | tail -c 200M", "--workspace", dir, "--memory", "32MiB")
	second.AwaitOut("started")
	first.Signal(syscall.SIGTERM)
	first.Wait().WantCode(143)
	harness.WriteFile(t, harness.Alice, dir+"/go", "")
	second.Wait().WantCode(137).WantErr("out of memory")
	job.wantNoTrace()
}

func TestStandaloneHandsCommitsBackOrKeepsThem(t *testing.T) {
	job := newCIJob(t)
	g := newGitShell(t, job.As(harness.Alice), "repo w")
	flags := []string{"--workspace", g.dir + "/w", "--git", "private"}
	job.standalone(gitCommit, flags...).Wait().WantCode(0).WantErr("1 new commit arrived")
	g.want(gitArrived, "heads/main work")
	job.wantNoTrace()

	run := job.standalone("git commit -q --allow-empty -m rescued; echo started; sleep 600", flags...)
	run.AwaitOut("started")
	harness.Check(t, syscall.Kill(onlyChild(t, run), syscall.SIGKILL))
	advice := regexp.MustCompile("`(supervisor .*?)`, run `(supctl --socket .*?)`").
		FindStringSubmatch(run.Wait().WantCode(125).WantErr("commits were not handed back").Stderr)
	job.standalone("true").Wait().OK()

	// On v2 a supervisor needs a cgroup of its own.
	own := newCIJob(t)
	harness.Check(t, syscall.Kill(own.runner, syscall.SIGKILL))
	supervisor := own.step(strings.Fields(advice[1])...)
	supervisor.AwaitErr("msg=serving")
	job.Script(advice[2]).OK()
	supervisor.Signal(syscall.SIGTERM)
	supervisor.Wait().OK()
	g.want(gitArrived+" | sort", "heads/main rescued\nheads/main work")
}

func TestStandaloneRunIsGuardedAndSaysWhereItsHeldFilesAre(t *testing.T) {
	job := newCIJob(t)
	g := newGitShell(t, job.As(harness.Alice), "mkdir w")
	job.standalone("echo >.envrc; rm .envrc", "--workspace", g.dir+"/w").Wait().WantCode(0).WantNowhere("held")
	job.wantNoTrace()
	said := job.standalone("echo new | tee .envrc >plain", "--workspace", g.dir+"/w").Wait().WantCode(0).WantErr("held files are kept").Stderr
	g.want("ls -A w", "plain")

	advice := regexp.MustCompile("`(supervisor .*?)`.*`(--socket .*?)`").FindStringSubmatch(said)
	own := newCIJob(t)
	harness.Check(t, syscall.Kill(own.runner, syscall.SIGKILL))
	supervisor := own.step(strings.Fields(advice[1])...)
	supervisor.AwaitErr("msg=serving")
	job.Script("supctl " + advice[2] + " apply $(supctl " + advice[2] + " changes -q)").OK()
	supervisor.Signal(syscall.SIGTERM)
	supervisor.Wait().OK()
	g.want("cat w/.envrc", "new")
}

func TestFailOnDeniedFailsACommandThatShrugsARefusalOff(t *testing.T) {
	s := harness.Start(t)
	report := s.TempDir() + "/report.json"
	flags := []string{"--allow", "a.test", "--fail-on-denied", "--report", report}
	s.Sh("curl -sSf http://a.test/", flags...).OK()
	s.Sh("curl -s http://b.test/; true", "--allow", "a.test").WantCode(0).WantErr("refused b.test")
	s.Sh("curl -s http://b.test/; exit 7", flags...).WantCode(7)
	for _, host := range []string{"b.test", "192.0.2.11"} {
		s.Sh("curl -s http://"+host+"/; true", flags...).WantCode(123).WantErr("refused "+host, "--fail-on-denied")
		if r := harness.ReadReport(t, report); r.ExitCode != 123 || r.Error != "" || r.Result.GetExitCode() != 0 || r.Counters.GetDenials()[0].GetHost() != host {
			t.Errorf("the report is %+v", r)
		}
	}

	box := s.Launch("--allow", "a.test")
	box.Sh("curl -s http://b.test/; true", "--fail-on-denied").WantCode(123)
	box.Sh("curl -sSf http://a.test/", "--fail-on-denied").OK()
	box.Sh("true", "--fail-on-denied", "--detach").WantCode(125).WantErr("--detach")
}

func TestACheckoutCannotRedirectOrForgeRootsReport(t *testing.T) {
	job := newCIJob(t)
	dir, precious := harness.TempDir(t, harness.Alice), job.TempDir(harness.File{Name: "file", Content: "precious"})+"/file"
	job.As(harness.Alice).In(dir).Script("mkdir out; ln -s " + precious + " planted").OK()
	job.standalone("echo ran", "--workspace", dir, "--report", dir+"/planted").Wait().WantCode(125).WantErr("does not follow").WantNowhere("ran\n")
	if got := harness.ReadFile(t, precious); got != "precious" {
		t.Errorf("the link's target now holds %q", got)
	}
	job.In(dir).Script("ln -s " + precious + " roots").OK()
	job.standalone("true", "--report", dir+"/roots").Wait().OK()
	harness.ReadReport(t, precious)

	flags := []string{"--workspace", dir, "--report", dir + "/out/report.json"}
	job.standalone("rm out/report.json; echo forged >out/report.json", flags...).Wait().OK()
	harness.ReadReport(t, dir+"/out/report.json")
	job.standalone("mv out aside; mkdir out; echo forged >out/report.json", flags...).Wait().WantCode(125).WantErr("no longer leads to the report")
	harness.ReadReport(t, dir+"/aside/report.json")
}

func TestLookingUpTheSandboxsOwnNameIsNoRefusal(t *testing.T) {
	harness.Start(t).Sh(`getent hosts "$(hostname)"`, "--allow", "a.test", "--fail-on-denied").WantCode(0).WantOutHas("localhost")
}
