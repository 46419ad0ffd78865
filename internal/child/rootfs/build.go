// Package rootfs builds a root filesystem from a rootplan.Plan. It runs in init and in the
// git helper, in their new mount namespaces, while they are still root and before any
// workload exists. It does not import path/filepath: Go initialises that package after
// protobuf, so the import would delay every start of init until protobuf is initialised.
//
// The root is one private tmpfs. Its top belongs to root, so the workload can
// write only in /tmp, /var/tmp, /dev/shm, /run, its home and writable mounts.
// With an image, the root is an overlay, all of which the workload can write.
// With a disk or a snapshot but no image, only the private directories are.
package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/passwd"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/mounts"
)

// stage is where the new root is assembled. Every host has this directory, and it is the
// source of no bind mount, so covering it hides nothing that the build needs.
const stage = "/proc"

// Build replaces the root of the calling process, which must be alone in new
// mount, pid and UTS namespaces, and locked to its thread. files are the trees
// that the plan names.
func Build(plan rootplan.Plan, files ipc.Files) error {
	if err := enter(plan, files, readSystemAccounts(plan), func() error { return nil }); err != nil {
		return err
	}
	// After the pivot, so that no target can resolve to the host.
	return runSteps([]step{
		{"show the sandbox's cgroups", func() error { return showOwnCgroups(plan.Cgroups) }},
		{"attach mounts", func() error { return attachAll(plan, files) }},
	})
}

// enter builds and enters the root, except for the plan's mounts. It calls etcWritten while the
// generated files in /etc can still be opened for writing.
func enter(plan rootplan.Plan, files ipc.Files, system passwd.Accounts, etcWritten func() error) error {
	var host *exposer
	return runSteps([]step{
		{"make mounts private", makePrivate},
		// Read the mount table before the new root covers /proc.
		{"list the host's mounts", func() (err error) { host, err = newExposer(plan); return err }},
		{"take the workload's groups", func() error { return unix.Setgroups(plan.Account.GIDs()) }},
		{"mount the root", func() error { return mountRoot(plan, files) }},
		{"mount the host's directories", func() error { return mountHost(plan, host) }},
		{"make the services' directories", func() error { return makeServiceDirs(plan, system) }},
		{"mount /etc", func() error { return mountEtc(plan, system, etcWritten) }},
		{"mount the cgroup hierarchies", func() error { return mountHierarchies(plan.Cgroups) }},
		{"mount /dev", mountDev},
		{"mount " + tunDevice, func() error { return mountTun(plan) }},
		{"mount /proc", mountProc},
		{"enter the root", pivot},
		{"prepare for nested sandboxes", func() error { return mountUncovered(plan) }},
		{"leave out the credentials in the host's settings", func() error { return redactSettings(plan) }},
		{"set the host name", func() error { return unix.Sethostname([]byte(plan.Hostname)) }},
	})
}

// EnterEmpty is Build for a root that has only /dev, /proc and what its caller adds.
func EnterEmpty() error {
	return runSteps([]step{
		{"make mounts private", makePrivate},
		{"mount the root", func() error {
			err := unix.Mount("cordon", stage, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755,size=16m")
			if err != nil {
				return err
			}
			return errors.Join(os.MkdirAll(stage+"/dev/pts", 0o755), os.Mkdir(stage+"/proc", 0o555))
		}},
		{"mount /dev", mountDev},
		{"mount /proc", mountProc},
		{"enter the root", pivot},
	})
}

// makePrivate comes first, or every later mount would propagate to the host.
func makePrivate() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }

type step struct {
	name string
	do   func() error
}

func runSteps(steps []step) error {
	defer unix.Umask(unix.Umask(0))
	for _, step := range steps {
		if err := step.do(); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}
	return nil
}

func mountRoot(plan rootplan.Plan, files ipc.Files) error {
	options := "mode=755," + tmpfsOptions(plan.PrivateBytes)
	if err := unix.Mount("cordon", stage, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return err
	}
	if plan.Image != nil {
		return mountImage(plan, files)
	}
	return makeSkeleton(stage, plan.Account)
}

// sharedMode is the mode of a directory that every user may write.
const sharedMode = 0o777 | fs.ModeSticky

// makeSkeleton makes the directories and links that every sandbox has.
func makeSkeleton(root string, account rootplan.Account) error {
	for _, dir := range []struct {
		path string
		mode fs.FileMode
	}{
		{"/dev", 0o755}, {"/dev/pts", 0o755}, {"/dev/shm", sharedMode},
		{"/etc", 0o755}, {"/proc", 0o555}, {"/tmp", sharedMode},
		{"/var", 0o755}, {"/var/tmp", sharedMode},
		{"/run", sharedMode}, {rootplan.RunDir, 0o755},
	} {
		if err := os.Mkdir(root+dir.path, dir.mode); err != nil {
			return err
		}
	}
	for link, target := range map[string]string{
		"/var/run":    "/run",
		"/dev/ptmx":   "pts/ptmx",
		"/dev/fd":     "/proc/self/fd",
		"/dev/stdin":  "/proc/self/fd/0",
		"/dev/stdout": "/proc/self/fd/1",
		"/dev/stderr": "/proc/self/fd/2",
	} {
		if err := os.Symlink(target, root+link); err != nil {
			return err
		}
	}
	// A Base has no account yet.
	if account.Home == "" {
		return nil
	}
	return makeHome(root, account)
}

func makeHome(root string, account rootplan.Account) error {
	home := account.Home
	if err := errors.Join(os.MkdirAll(root+path.Dir(home), 0o755), os.Mkdir(root+home, 0o700)); err != nil {
		return err
	}
	return errors.Join(addHomeFiles(root+home, rootplan.Plan{Account: account}), os.Chown(root+home, account.UID, account.Groups[0].GID))
}

func mountHost(plan rootplan.Plan, host *exposer) error {
	binds := []string{rootplan.CPUDir}
	if plan.Image != nil {
		return mountSystemDir(binds[0])
	}
	// Show /opt through the exposer, not a plain bind mount: packages keep their servers'
	// sockets there, and a bind mount would let the workload connect to them.
	exposed := "/"
	if !plan.Full {
		binds, exposed = append(binds, rootplan.SystemDirs()...), rootplan.OptDir
	}
	for _, dir := range binds {
		if err := mountSystemDir(dir); err != nil {
			return fmt.Errorf("%s: %w", dir, err)
		}
	}
	return host.expose(exposed)
}

func mountSystemDir(dir string) error {
	target, err := os.Readlink(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	isLink := err == nil
	if err := os.MkdirAll(stage+path.Dir(dir), 0o755); err != nil {
		return err
	}
	if isLink {
		return os.Symlink(target, stage+dir)
	}
	if err := os.Mkdir(stage+dir, 0o755); err != nil {
		return err
	}
	return bind(dir, stage+dir, mounts.Restrictions(false))
}

func mountDev() error {
	for _, device := range rootplan.Devices() {
		if err := unix.Mknod(stage+device, unix.S_IFREG, 0); err != nil {
			return fmt.Errorf("%s: %w", device, err)
		}
		// Bind-mount the host's device, since a supervisor in a container may not make device nodes.
		if err := unix.Mount(device, stage+device, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("%s: %w", device, err)
		}
	}
	// Set max, since all devpts instances draw their terminals from one machine-wide pool.
	return unix.Mount("devpts", stage+"/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620,max=256")
}

func mountProc() error {
	if err := unix.Mount("proc", stage+"/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	// Mask /proc/keys, which would list the keys that the same uid holds on the host. The other
	// files that container runtimes mask are closed to an unprivileged user already.
	if err := unix.Mount(os.DevNull, stage+"/proc/keys", "", unix.MS_BIND, ""); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

// pivot makes the stage the root. It stacks the old root on the new one and detaches it, so
// no directory is needed for the old root.
func pivot() error {
	if err := unix.Chdir(stage); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("pivot_root (the supervisor cannot run in a chroot or an initramfs): %w", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return err
	}
	return unix.Chdir("/")
}

func bind(source, target string, attributes uint64) error {
	tree, err := mounts.Clone(unix.AT_FDCWD, source, attributes)
	if err != nil {
		return err
	}
	defer tree.Close()
	return unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
}
