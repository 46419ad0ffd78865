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

// delegatedVar, set to 1, says that the v2 cgroup in which the tests run is delegated
// to them. They may then move its other processes (go test, a shell) to a leaf cgroup.
const delegatedVar = "CORDON_TEST_DELEGATED"

const cgroupRemedy = "run `systemd-run --scope -p Delegate=yes env " + delegatedVar + "=1 go test ...`, " +
	"or set " + delegatedVar + "=1 in a container whose cgroup tree is writable"

// RequireCgroups returns the test's own cgroup, and ends the test unless it can create
// cgroups with limits beneath that. Afterwards cgroup.Open works in this process.
func RequireCgroups(t testing.TB) cgroup.Group {
	t.Helper()
	RequireRoot(t)
	own, err := PrepareCgroups()
	if err != nil {
		Unavailable(t, "needs cgroups of its own: %v", err)
	}
	return own
}

// ownGroup returns this process's cgroup. It reads /proc/self only once, because that
// describes the main thread, which Cgroup.Start could move to another test's cgroup
// for a moment.
var ownGroup = sync.OnceValues(cgroup.Own)

// PrepareCgroups does the work of RequireCgroups for a TestMain. Call it before
// entering a pid namespace, which hides the processes that it has to move.
//
// A v2 cgroup gives controllers to its children only while it holds no process, so the
// processes in the test's cgroup move to a leaf. They are not moved back, since other
// test binaries may be using the controllers.
func PrepareCgroups() (cgroup.Group, error) {
	own, err := ownGroup()
	if err != nil || len(own.V2Controllers()) == 0 {
		return own, err
	}
	// A process that forks while it is being moved leaves a child behind.
	const attempts = 100
	for range attempts {
		if err = moveToLeaf(own.Unified); err != nil {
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

// moveToLeaf moves every process in the v2 cgroup dir to a child cgroup. It refuses to
// move other processes than this one unless the cgroup is delegated.
func moveToLeaf(dir string) error {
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

// OpenDir opens the v2 directory for SysProcAttr.CgroupFD. If an earlier supervisor
// died here and left child cgroups, it opens that supervisor's leaf. On a hybrid host
// a process started this way stays in the test's v1 cgroups, so prefer Start.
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

	// The thread is moved back afterwards. Letting it exit would trigger the child's
	// Pdeathsig.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err = joinV1(c.Group); err == nil {
		err = cmd.Start()
	}
	return errors.Join(err, joinV1(c.parent))
}

// joinV1 moves the calling thread into g in every v1 hierarchy.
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
