package seccomp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/testenv"
)

// A filter cannot be removed, so tests on the real kernel run the test binary
// again as a child, with this variable naming the filters it is to install.
const stackVariable = "CORDON_SECCOMP_TEST_STACK"

type stack string

const (
	unfiltered stack = "none"
	asInit     stack = "init"
	asWorkload stack = "workload"
	asGateway  stack = "gateway"
)

func TestMain(m *testing.M) {
	s, ok := os.LookupEnv(stackVariable)
	if !ok {
		os.Exit(m.Run())
	}
	if err := childMain(stack(s), os.Args[1], os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	// os.Exit(0) would pause for a second under the race detector.
	unix.Exit(0)
}

// child returns a command that does a job under the filters. It runs in an empty
// directory and in namespaces of its own, so that what succeeds without a filter
// touches nothing, no packet leaves, and no process outlives it.
func child(t *testing.T, s stack, job ...string) *exec.Cmd {
	t.Helper()
	testenv.RequireRoot(t)
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*testenv.Patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, self, job...)
	cmd.Dir = t.TempDir()
	cmd.Env = []string{stackVariable + "=" + string(s), "PATH=" + os.Getenv("PATH"), "HOME=" + cmd.Dir, "TMPDIR=" + cmd.Dir}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC,
		Unshareflags: unix.CLONE_NEWNS, // which, unlike Cloneflags, makes mounts private
		Setsid:       true,
	}
	return cmd
}

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%q: %v\n%s", cmd.Args[1:], err, out)
	}
	return string(out)
}

func childMain(s stack, job string, argv []string) error {
	if err := unix.Mount("proc", "/proc", "proc", 0, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	if err := raiseLoopback(); err != nil {
		return fmt.Errorf("raise lo: %w", err)
	}
	confine := func() error { return install(s) }
	switch job {
	case "relay":
		return relay(confine)
	case "probe":
		if err := confine(); err != nil {
			return err
		}
		var errno unix.Errno
		if err := probes()[argv[0]].try(); err != nil && !errors.As(err, &errno) {
			return err
		}
		fmt.Print(unix.ErrnoName(errno))
		return nil
	case "exec":
		if err := confine(); err != nil {
			return err
		}
		return unix.Exec(argv[0], argv, os.Environ())
	}
	return fmt.Errorf("unknown job %q", job)
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	req, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	req.SetUint16(unix.IFF_UP)
	return errors.Join(unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, req), unix.Close(fd))
}

// install needs no no_new_privs, as the child stays root: whatever is refused
// is then refused by a filter.
func install(s stack) error {
	builds := map[stack][]func() (Program, error){asInit: {Init}, asWorkload: {Init, Command}, asGateway: {Gateway}}
	for _, build := range builds[s] {
		prog, err := build()
		if err != nil {
			return err
		}
		filter := make([]unix.SockFilter, len(prog)/unix.SizeofSockFilter)
		if _, err := binary.Decode(prog, binary.NativeEndian, filter); err != nil {
			return err
		}
		fprog := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		const flags = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&fprog))); errno != 0 {
			return fmt.Errorf("install a filter: %w", errno)
		}
	}
	return nil
}

// sys makes a system call from integers, strings and buffers.
func sys(nr uintptr, values ...any) error {
	var pins runtime.Pinner
	defer pins.Unpin()
	var a [6]uintptr
	for i, v := range values {
		if s, ok := v.(string); ok {
			v = []byte(s + "\x00")
		}
		switch v := v.(type) {
		case int:
			a[i] = uintptr(v)
		case []byte:
			pins.Pin(&v[0])
			a[i] = uintptr(unsafe.Pointer(&v[0]))
		default:
			return fmt.Errorf("argument %d has type %T", i, v)
		}
	}
	if _, _, errno := unix.Syscall6(nr, a[0], a[1], a[2], a[3], a[4], a[5]); errno != 0 {
		return errno
	}
	return nil
}
