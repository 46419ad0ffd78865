//go:build debian

package debian

import (
	"encoding/xml"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// modules are the parts of CPython's test suite that concern files, processes and terminals.
const modules = `test_os test_posix test_shutil test_tempfile test_pathlib test_stat test_glob test_fileio test_file test_filecmp test_genericpath
	test_posixpath test_mmap test_fcntl test_tarfile test_dbm_dumb test_mailbox test_compileall test_pwd test_grp test_resource
	test_subprocess test_signal test_popen test_fork1 test_wait3 test_wait4 test_threadsignals test_eintr test_select test_poll test_epoll
	test_pty test_openpty test_ioctl test_readline test_getpass`

// A run is the suite under way in one place.
type run struct {
	process *harness.Process
	read    func() string
}

// results returns how each test has ended, by its name.
func (r run) results(t *testing.T) map[string]string {
	t.Helper()
	r.process.WaitFor(15 * time.Minute)
	type detail struct {
		Text string `xml:",chardata"`
	}
	var report struct {
		Cases []struct {
			Name    string  `xml:"name,attr"`
			Skipped *detail `xml:"skipped"`
			Failure *detail `xml:"failure"`
			Error   *detail `xml:"error"`
		} `xml:"testsuite>testcase"`
	}
	harness.Check(t, xml.Unmarshal([]byte(r.read()), &report))
	results := map[string]string{}
	for _, c := range report.Cases {
		name := strings.TrimPrefix(c.Name, "test.")
		results[name] = "passed"
		for outcome, d := range map[string]*detail{"skipped": c.Skipped, "failed": c.Failure, "raised": c.Error} {
			if d != nil {
				results[name] = outcome + ": " + d.Text
			}
		}
	}
	return results
}

func TestCPythonsSuiteEndsAsItDoesOutside(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/python3")
	s := harness.Start(t)
	script := "cd $1; TMPDIR=$1 LANG=C.UTF-8 /usr/bin/python3 -m test -j3 --junit-xml report.xml " + strings.Join(strings.Fields(modules), " ")
	inside := func(dir string, flags ...string) run {
		box := s.Launch(flags...)
		return run{box.Background("exec", "--", "sh", "-c", script, "sh", dir), func() string { return box.Exec("cat", dir+"/report.xml").OK() }}
	}
	dir, guarded, cow := s.TempDir(), s.TempDir(), s.TempDir()
	outside := run{s.Spawn(s.Env("HOME="+dir).Command("sh", "-c", script, "sh", dir)), func() string { return harness.ReadFile(t, dir+"/report.xml") }}
	runs := map[string]run{"private": inside("/tmp"), "guarded": inside(guarded, "--workspace", guarded), "copy-on-write": inside(cow, "--workspace", cow, "--cow")}

	want := outside.results(t)
	if len(want) < 2000 {
		t.Fatalf("only %d tests ran outside: %v", len(want), outside.process)
	}
	passed := slices.DeleteFunc(slices.Collect(maps.Values(want)), func(outcome string) bool { return outcome != "passed" })
	t.Logf("outside: %d tests, of which %d pass", len(want), len(passed))
	for place, r := range runs {
		got, differences := r.results(t), 0
		for _, name := range slices.Sorted(maps.Keys(want)) {
			outcome, _, _ := strings.Cut(got[name], ":")
			if outcome == "passed" || outcome != "" && strings.HasPrefix(want[name], outcome) {
				continue
			}
			parts := strings.Split(name, ".")
			if differences++; !strings.Contains(explained(t), "`"+parts[len(parts)-1]+"` in `"+parts[0]+"`") {
				t.Errorf("%s, %s: outside %s, inside %s", place, name, want[name], got[name])
			}
		}
		t.Logf("%s: %d tests, of which %d differ", place, len(got), differences)
	}
}

// explained returns the page that lists the differences, with the tests that show them.
func explained(t *testing.T) string {
	t.Helper()
	return harness.ReadFile(t, harness.Checkout(t, "docs/internals/conformance.md"))
}
