package harness

import (
	"cmp"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// User is an identity on the host.
type User struct {
	UID, GID uint32
	Groups   []uint32
}

// Alice and Bob are unprivileged, and have no entry in the account files.
var (
	Alice = User{UID: 41001, GID: 42001}
	Bob   = User{UID: 41002, GID: 42002}
	Root  = User{}
)

// Caller runs supctl and other programs as one user, and makes API calls as that user.
// The methods T, As, In, Env, Stdin, Input and Using return a changed copy.
type Caller struct {
	User User

	t      testing.TB
	socket string
	dir    string
	env    []string
	stdin  io.Reader
	// bin is the directory of the supctl to run. Empty means this checkout's supctl.
	bin string
}

// NewCaller returns Alice, in the root directory, with socket as CORDON_SOCKET.
func NewCaller(t testing.TB, socket string) Caller {
	return Caller{User: Alice, t: t, socket: socket, dir: "/"}
}

// T makes the caller report failures to t, which is usually a subtest.
func (c Caller) T(t testing.TB) Caller { c.t = t; return c }

// As acts as another user.
func (c Caller) As(user User) Caller { c.User = user; return c }

// In sets the working directory.
func (c Caller) In(dir string) Caller { c.dir = dir; return c }

// Env adds variables, as K=V, to PATH and CORDON_SOCKET. Nothing is inherited.
func (c Caller) Env(variables ...string) Caller {
	c.env = slices.Concat(c.env, variables)
	return c
}

// Stdin sets the standard input, which is otherwise empty.
func (c Caller) Stdin(r io.Reader) Caller { c.stdin = r; return c }

// Input sets the standard input to text. The first command that reads it uses it up.
func (c Caller) Input(text string) Caller { return c.Stdin(strings.NewReader(text)) }

// Using runs the supctl in dir.
func (c Caller) Using(dir string) Caller { c.bin = dir; return c }

func (c Caller) binDir() string { return cmp.Or(c.bin, binDir(World(c.t))) }

// Supctl runs supctl and waits for it to exit.
func (c Caller) Supctl(args ...string) Result {
	c.t.Helper()
	return c.flush(c.Background(args...).Wait())
}

// Run runs supctl run with the given arguments.
func (c Caller) Run(args ...string) Result {
	c.t.Helper()
	return c.Supctl(append([]string{"run"}, args...)...)
}

// Sh runs a shell script in a new sandbox, with the given flags of supctl run.
func (c Caller) Sh(script string, flags ...string) Result {
	c.t.Helper()
	return c.Run(slices.Concat(flags, []string{"--", "sh", "-c", script})...)
}

// Background starts supctl and does not wait for it.
func (c Caller) Background(args ...string) *Process {
	c.t.Helper()
	return c.Spawn(c.Command(filepath.Join(c.binDir(), "supctl"), args...))
}

// Host runs a program as the user, outside any sandbox, and waits for it to exit.
// supctl is on the program's PATH.
func (c Caller) Host(program string, args ...string) Result {
	c.t.Helper()
	return c.Spawn(c.Command(program, args...)).Wait()
}

// Command prepares a program to run as the user, outside any sandbox and in a
// session of its own. Change what you need, such as its streams, and Spawn it.
func (c Caller) Command(program string, args ...string) *exec.Cmd {
	c.t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stdin = c.dir, c.stdin
	path := c.binDir() + ":" + os.Getenv("PATH")
	cmd.Env = slices.Concat(baseEnvironment(), []string{"PATH=" + path, "CORDON_SOCKET=" + c.socket}, c.env)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Setsid:     true,
		Credential: &syscall.Credential{Uid: c.User.UID, Gid: c.User.GID, Groups: c.User.Groups},
	}
	return cmd
}

// Spawn starts cmd, and records its stdout and stderr unless cmd already redirects
// them. If the process still runs when the test ends, it is killed.
func (c Caller) Spawn(cmd *exec.Cmd) *Process {
	c.t.Helper()
	p := spawn(c.t, cmd, (*exec.Cmd).Start)
	c.t.Cleanup(p.kill)
	return p
}

// TempDir makes a directory that the user owns, with the given files in it.
func (c Caller) TempDir(files ...File) string {
	c.t.Helper()
	return TempDir(c.t, c.User, files...)
}

func baseEnvironment() []string {
	// By default the race detector lingers for a second at exit.
	return []string{"PATH=" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0"}
}
