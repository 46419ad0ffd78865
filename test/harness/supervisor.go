package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// Supervisor is a supervisor process that belongs to one test. The embedded [Caller]
// acts as Alice.
type Supervisor struct {
	Caller
	World *world.World
	// Socket is open to every user, unless Flags has --socket-group.
	Socket     string
	StateDir   string
	ConfigFile string
	// Cgroup holds the supervisor and all that it starts.
	Cgroup *testenv.Cgroup

	config     string
	flags, env []string
	wrapper    []string
	program    string
	process    *Process
}

// An Option changes how [Start] starts a supervisor.
type Option func(*Supervisor)

// Config sets the text of the config file.
func Config(text string) Option { return func(s *Supervisor) { s.config = text } }

// Flags sets further arguments for the supervisor.
func Flags(flags ...string) Option { return func(s *Supervisor) { s.flags = flags } }

// Survivable is Flags for a test that restarts the supervisor while clients are
// connected. SIGTERM leaves the sandboxes running, and Alice can connect as soon as
// the new socket exists.
func Survivable(flags ...string) Option {
	return Flags(append([]string{"--on-exit", "keep", "--socket-group", fmt.Sprint(Alice.GID)}, flags...)...)
}

// Environment sets further environment variables for the supervisor, as K=V.
func Environment(variables ...string) Option { return func(s *Supervisor) { s.env = variables } }

// Wrapper starts the supervisor through a command, such as setpriv, that execs its
// arguments.
func Wrapper(argv ...string) Option { return func(s *Supervisor) { s.wrapper = argv } }

// Release uses the supervisor binary in dir, until [Supervisor.Upgrade] is called.
func Release(dir string) Option {
	return func(s *Supervisor) { s.program = filepath.Join(dir, "supervisor") }
}

// Start starts a supervisor and waits until it serves. When the test ends it is
// stopped as by [Supervisor.Stop], and if the test has failed its log is shown.
func Start(t testing.TB, options ...Option) *Supervisor {
	t.Helper()
	s := &Supervisor{World: World(t), Cgroup: testenv.NewCgroup(t), program: Binary(t, "supervisor")}
	dir := TempDir(t, Root)
	s.Socket = filepath.Join(dir, "supervisor.sock")
	s.StateDir = filepath.Join(dir, "state")
	s.ConfigFile = filepath.Join(dir, "config.yaml")
	s.Caller = NewCaller(t, s.Socket)
	for _, option := range options {
		option(s)
	}
	WriteFile(t, Root, s.ConfigFile, withGVisor(t, s.config))
	t.Cleanup(started.add(t)) // It runs after the next.
	t.Cleanup(func() {
		if s.process == nil {
			return
		}
		s.Stop()
		if t.Failed() {
			t.Logf("the supervisor's log:\n%s", s.Log())
		}
	})
	s.start()
	return s
}

// StartExpectingExit starts a supervisor that should exit before it serves, and waits
// for the exit.
func (s *Supervisor) StartExpectingExit() Result {
	s.t.Helper()
	s.spawn()
	return s.process.Wait()
}

func (s *Supervisor) spawn() {
	s.t.Helper()
	argv := slices.Concat(s.wrapper,
		[]string{s.program, "--socket", s.Socket, "--state-dir", s.StateDir, "--config", s.ConfigFile},
		s.flags)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir, cmd.Env = "/", append(baseEnvironment(), s.env...)
	s.process = spawn(s.t, cmd, s.Cgroup.Start)
}

func (s *Supervisor) start() {
	s.t.Helper()
	s.spawn()
	s.process.AwaitErr("msg=serving")
	if !slices.Contains(s.flags, "--socket-group") {
		Check(s.t, os.Chmod(s.Socket, 0o666))
	}
}

// PID returns the supervisor's process id.
func (s *Supervisor) PID() int { return s.process.PID() }

// Log returns what the supervisor has logged since it last started.
func (s *Supervisor) Log() string { return s.process.Stderr() }

// Reload replaces the config and waits until it is in force.
func (s *Supervisor) Reload(config string) {
	s.t.Helper()
	if !s.TryReload(config) {
		s.t.Fatal("the supervisor refused its new config")
	}
}

// TryReload replaces the config, and reports whether the supervisor accepted it.
func (s *Supervisor) TryReload(config string) (accepted bool) {
	s.t.Helper()
	WriteFile(s.t, Root, s.ConfigFile, withGVisor(s.t, config))
	seen := len(s.Log())
	s.process.Signal(syscall.SIGHUP)
	testenv.Eventually(s.t, "the supervisor to reload", func() bool {
		news := s.Log()[seen:]
		accepted = strings.Contains(news, "reloaded the config")
		return accepted || strings.Contains(news, "was not reloaded")
	})
	if accepted {
		s.config = config
	}
	return accepted
}

// Stop shuts the supervisor down with its sandboxes: by SIGTERM, or by SIGUSR1 if it
// was given --on-exit. The test fails unless the supervisor exits with 0, has logged
// no race or panic, and leaves no process or cgroup. A second call does nothing.
func (s *Supervisor) Stop() {
	s.t.Helper()
	if s.process.waited {
		return
	}
	if slices.Contains(s.flags, "--on-exit") {
		s.process.Signal(syscall.SIGUSR1)
	} else {
		s.process.Signal(syscall.SIGTERM)
	}
	if code := s.process.Wait().Code; code != 0 {
		s.t.Errorf("the supervisor exited with %d", code)
	}
	if left := s.members(); len(left) > 0 {
		s.t.Errorf("the supervisor left processes behind: %v", left)
	}
	if left := s.Cgroups(); len(left) > 0 {
		s.t.Errorf("the supervisor left cgroups behind: %q", left)
	}
}

// Kill sends SIGKILL, so that the supervisor cleans up nothing. Its sandboxes run on.
func (s *Supervisor) Kill() {
	s.t.Helper()
	s.End(syscall.SIGKILL)
}

// End sends a signal, and waits for the supervisor to exit.
func (s *Supervisor) End(signal syscall.Signal) Result {
	s.t.Helper()
	s.process.Signal(signal)
	return s.process.Wait()
}

// Ended reports whether the supervisor has exited.
func (s *Supervisor) Ended() bool { return s.process.Ended() }

// PowerOff simulates a power cut. It kills the supervisor and the keeper, and the
// sandboxes die with the keeper.
func (s *Supervisor) PowerOff() {
	s.t.Helper()
	s.Kill()
	if keeper := s.Keeper(); keeper != 0 {
		_ = syscall.Kill(keeper, syscall.SIGKILL) // A keeper that holds nothing may have exited already.
	}
	testenv.Eventually(s.t, "the keeper to die", func() bool { return s.Keeper() == 0 })
}

// Restart stops the supervisor if it runs, and starts another in its place.
func (s *Supervisor) Restart() {
	s.t.Helper()
	s.Stop()
	s.start()
}

// Upgrade is like Restart, but replaces a release's supervisor with this checkout's.
func (s *Supervisor) Upgrade() {
	s.t.Helper()
	s.program = Binary(s.t, "supervisor")
	s.Restart()
}
