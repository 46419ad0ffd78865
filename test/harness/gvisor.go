package harness

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/test/testenv"
)

const (
	// runscVariable names the runsc that every supervisor is given.
	runscVariable = "CORDON_TEST_RUNSC"
	// isolationVariable, if it is "gvisor", makes every supervisor require that of all its callers.
	isolationVariable = "CORDON_TEST_ISOLATION"
)

// UnderGVisor reports whether every sandbox runs under gVisor, whatever the test asks for.
func UnderGVisor() bool { return os.Getenv(isolationVariable) == "gvisor" }

// A Difference is a reason for which a test cannot hold under gVisor. docs/gvisor.md has each of them.
type Difference string

const (
	// WritesHost is also that of every test of the guard.
	WritesHost Difference = "nothing on the host is writable, and there is no guard"
	// HostsView is for a test that finds the commands in the host's /proc or cgroups, or reads their confinement there.
	HostsView Difference = "the host's kernel sees runsc, and not the commands"
	// OwnKernel is for a test of what Linux refuses a native sandbox, and gVisor grants within itself.
	OwnKernel Difference = "namespaces, mounts, ids and capabilities are gVisor's own"
	// OwnUse is for a test that counts on all of a limit being the commands'.
	OwnUse Difference = "the host's limits count gVisor's own memory and threads, and end the whole sandbox"
	// AlwaysALink is for a test that expects no eth0, or no IPv6.
	AlwaysALink Difference = "every sandbox has a link, with IPv6"
	// NotInRunsc is for a test of something that the tested runsc lacks or gets wrong. The test says what.
	NotInRunsc Difference = "runsc does not behave as Linux does"
)

// NativeOnly skips a test if every sandbox runs under gVisor.
func NativeOnly(t testing.TB, why Difference) {
	t.Helper()
	if UnderGVisor() {
		testenv.RunsElsewhere(t, "test", "under gVisor "+string(why))
	}
}

var unwritableHost = regexp.MustCompile("nothing on the host is writable|the workspace is copy-on-write, which keeps|is to be hidden, which with")

// skipIfHostIsUnwritable is called with the text of a failure. It skips a test whose launch was refused for a
// writable mount, a shared .git, a read-only workspace or a cover that needs the guard, so that such a test needs no NativeOnly.
func skipIfHostIsUnwritable(t testing.TB, failure string) {
	t.Helper()
	if unwritableHost.MatchString(failure) {
		NativeOnly(t, WritesHost)
	}
}

// commandsInGVisor returns the command lines of a gVisor sandbox's processes, if m is its init. It asks
// runsc, which needs no supervisor. A sandbox that is ending may have none.
func (s *Supervisor) commandsInGVisor(m Member) []string {
	if m.Command != initmsg.Role || !Exists(fmt.Sprint("/proc/", m.PID, "/root", runscmsg.StateDir)) {
		return nil
	}
	const list = `for f in /proc/[0-9]*/cmdline; do cat $f; echo; done`
	out, _ := exec.Command("nsenter", "--mount", "--pid", "--target", fmt.Sprint(m.PID), runscmsg.Runsc, "--root="+runscmsg.StateDir,
		"exec", "--env=PATH=/usr/bin:/bin", runscmsg.Container, "/bin/sh", "-c", list).CombinedOutput()
	if bytes.Contains(out, []byte("paused")) {
		NativeOnly(s.t, HostsView)
	}
	return strings.Split(strings.NewReplacer("\x00\n", "\n", "\x00", " ").Replace(string(out)), "\n")
}

// HasRunsc reports whether the tests have been given a runsc.
func HasRunsc() bool { return os.Getenv(runscVariable) != "" }

// Runsc returns the path of the tested runsc. Without one the test skips.
func Runsc(t testing.TB) string {
	t.Helper()
	if !HasRunsc() {
		testenv.RunsElsewhere(t, "test-gvisor", "it needs gVisor")
	}
	return os.Getenv(runscVariable)
}

// ChangedRunsc returns the path of a runsc whose installation is the tested one, but for a change to one program.
func ChangedRunsc(t testing.TB, name string, change func(program string) string) string {
	t.Helper()
	from, to := filepath.Dir(Runsc(t)), TempDir(t, Root)
	Check(t, os.CopyFS(filepath.Join(to, runscmsg.SidecarDir), os.DirFS(filepath.Join(from, runscmsg.SidecarDir))))
	Check(t, os.WriteFile(filepath.Join(to, "runsc"), []byte(ReadFile(t, Runsc(t))), 0o755))
	Check(t, os.WriteFile(filepath.Join(to, name), []byte(change(ReadFile(t, filepath.Join(from, name)))), 0))
	return filepath.Join(to, "runsc")
}

// withGVisor adds the environment's gvisor key to a config that is valid and lacks one. It keeps no spares,
// which come and go with the launches, and so would blur what a test counts.
func withGVisor(t testing.TB, config string) string {
	t.Helper()
	config = cmp.Or(config, "{}")
	var keys map[string]yaml.Node
	if !HasRunsc() || yaml.Unmarshal([]byte(config), &keys) != nil || keys == nil || keys["gvisor"].Kind != 0 {
		return config
	}
	var settings yaml.Node
	Check(t, settings.Encode(map[string]any{"runsc": Runsc(t), "required": UnderGVisor(), "spares": 0}))
	keys["gvisor"] = settings
	text, err := yaml.Marshal(keys)
	Check(t, err)
	return string(text)
}

// Flush is for a test that goes on to read a workspace on the host. Under gVisor it applies the sandbox's changes, which natively are there already.
func (s Sandbox) Flush() {
	s.caller.t.Helper()
	if UnderGVisor() {
		s.Supctl("diff").OK()
		s.Supctl("apply").OK()
	}
}

var (
	impliedCopy = regexp.MustCompile("supctl: the operator requires gVisor, so the workspace is copy-on-write.*\n")
	keptChanges = regexp.MustCompile("supctl: .* kept: review with .*`supctl apply (\\w+)`.*\n")
)

// flush is Flush for a supctl run whose test did not ask for copy-on-write. It takes the notices of that out of the result.
func (c Caller) flush(r Result) Result {
	c.t.Helper()
	if !UnderGVisor() || !impliedCopy.MatchString(r.Stderr) {
		return r
	}
	if kept := keptChanges.FindStringSubmatch(r.Stderr); kept != nil {
		c.Supctl("apply", kept[1]) // The test finds out what has not arrived.
	}
	r.Stderr = keptChanges.ReplaceAllString(impliedCopy.ReplaceAllString(r.Stderr, ""), "")
	return r
}
