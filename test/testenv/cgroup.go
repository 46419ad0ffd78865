package testenv

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/cordon/cordon/internal/cgroup"
)

// delegatedVar, set to 1, says that the v2 group the tests run in exists for
// them, so that its other processes (go test, a shell) may be moved to a leaf.
const delegatedVar = "CORDON_TEST_DELEGATED"

const cgroupRemedy = "run `systemd-run --scope -p Delegate=yes env " + delegatedVar + "=1 go test ...`, " +
	"or set " + delegatedVar + "=1 in a container whose cgroup tree is writable"

// RequireCgroups ends the test unless it can create groups with limits beneath
// its own, which it returns. After it, cgroup.Open works in this process.
func RequireCgroups(t testing.TB) cgroup.Group {
	t.Helper()
	RequireRoot(t)
	own, err := PrepareCgroups()
	if err != nil {
		Unavailable(t, "needs cgroups of its own: %v", err)
	}
	return own
}

// ownGroup is read once, since Cgroup.Start may have the main thread, which
// /proc/self describes, in another test's group for a moment.
var ownGroup = sync.OnceValues(cgroup.Own)

// PrepareCgroups is RequireCgroups for TestMain. Call it before entering a pid
// namespace, from where the processes in the way cannot be named.
//
// A v2 group gives controllers to its children only while it holds no process,
// so those in the test's group move to a leaf. They stay there, since other test
// binaries may be relying on it.
func PrepareCgroups() (cgroup.Group, error) {
	own, err := ownGroup()
	if err != nil || len(own.V2Controllers()) == 0 {
		return own, err
	}
	// A process that forks while it is being moved leaves a child behind.
	const attempts = 100
	for range attempts {
		if err = vacate(own.Unified); err != nil {
			break
		}
		err = writeControl(own.Unified, "cgroup.subtree_control", "+"+strings.Join(own.V2Controllers(), " +"))
		if err == nil {
			return own, nil
		}
		if !errors.Is(err, syscall.EBUSY) {
			break
		}
	}
	return own, fmt.Errorf("%w; %s", err, cgroupRemedy)
}

func vacate(dir string) error {
	if _, err := os.Stat(filepath.Join(dir, "cgroup.type")); errors.Is(err, fs.ErrNotExist) {
		return nil // The machine's root group is exempt.
	}
	procs, err := fs.ReadFile(os.DirFS(dir), "cgroup.procs")
	if err != nil {
		return err
	}
	pids := strings.Fields(string(procs))
	for _, pid := range pids {
		if pid == "0" || pid != strconv.Itoa(os.Getpid()) && os.Getenv(delegatedVar) != "1" {
			return fmt.Errorf("other processes share the test's cgroup %s", dir)
		}
	}
	leaf := filepath.Join(dir, cgroup.SupervisorGroup)
	for _, pid := range pids {
		if err := os.Mkdir(leaf, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := writeControl(leaf, "cgroup.procs", pid); err != nil && !errors.Is(err, syscall.ESRCH) {
			return err
		}
	}
	return nil
}

// Cgroup is a fresh group, in every hierarchy, that is delegated to a child
// process as systemd would delegate one to a service.
type Cgroup struct {
	cgroup.Group
	parent cgroup.Group
}

// NewCgroup creates a Cgroup beneath the test's own. When the test ends,
// whatever still runs in it is killed, and it is removed with all it contains.
func NewCgroup(t testing.TB) *Cgroup {
	t.Helper()
	own := RequireCgroups(t)
	c := &Cgroup{Group: own.Child("cordon-test-" + rand.Text()), parent: own}
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), Patience)
		defer cancel()
		if err := c.Destroy(ctx); err != nil {
			t.Errorf("remove the test's cgroup: %v", err)
		}
	})
	for _, dir := range c.Dirs() {
		if err := os.Mkdir(dir, 0o700); errors.Is(err, syscall.EROFS) {
			Unavailable(t, "needs a writable cgroup tree: %v", err)
		} else if err != nil {
			t.Fatal(err)
		}
	}
	return c
}

// OpenDir opens the v2 directory for SysProcAttr.CgroupFD. If an earlier
// supervisor died here and left the group divided, that is the leaf it was in.
// On a hybrid host it leaves the v1 groups as the test's: prefer Start.
func (c *Cgroup) OpenDir() (*os.File, error) {
	dir, err := os.Open(c.Child(cgroup.SupervisorGroup).Unified)
	if errors.Is(err, fs.ErrNotExist) {
		return os.Open(c.Unified)
	}
	return dir, err
}

// Start starts cmd in the group, in every hierarchy. It forks on the calling
// thread, so cmd inherits that thread's namespaces.
func (c *Cgroup) Start(cmd *exec.Cmd) (err error) {
	dir, err := c.OpenDir()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dir.Close()) }()
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())

	// The thread returns to its groups rather than dying, which would trigger
	// the child's Pdeathsig.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err = joinV1(c.Group); err == nil {
		err = cmd.Start()
	}
	return errors.Join(err, joinV1(c.parent))
}

// joinV1 moves the calling thread.
func joinV1(g cgroup.Group) error {
	for _, dir := range g.V1() {
		if err := writeControl(dir, "tasks", "0"); err != nil {
			return err
		}
	}
	return nil
}

func writeControl(dir, file, value string) error {
	return os.WriteFile(filepath.Join(dir, file), []byte(value), 0o600)
}
