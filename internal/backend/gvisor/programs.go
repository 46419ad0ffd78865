package gvisor

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// ErrNoRunsc says that the operator has not installed runsc.
var ErrNoRunsc = errors.New("gVisor's runsc is not installed")

// installation has the operator's programs, by their paths in an enclosure.
type installation map[string]*os.File

// openInstallation opens the configured runsc, or else one in the usual directories, and the programs that come with it.
func openInstallation(configured string) (_ installation, err error) {
	paths := []string{"/usr/local/bin/runsc", "/usr/bin/runsc"}
	if configured != "" {
		paths = []string{configured}
	}
	at := slices.IndexFunc(paths, func(path string) bool {
		_, err := os.Stat(path)
		return !errors.Is(err, fs.ErrNotExist)
	})
	if at < 0 {
		return nil, errdefs.New(errdefs.HostUnsupported, spec.IsolationField,
			"%w at %s; the operator can get it with `make install-runsc` in Cordon's source, or name its path in gvisor.runsc", ErrNoRunsc, paths[0])
	}
	programs := installation{}
	runsc, err := filepath.EvalSymlinks(paths[at])
	if err == nil {
		programs[runscmsg.Runsc], err = openProgram(runsc)
	}
	for _, name := range runscmsg.Sidecars() {
		if name = filepath.Join(runscmsg.SidecarDir, name); err == nil {
			programs[filepath.Join(runscmsg.BinDir, name)], err = openProgram(filepath.Join(filepath.Dir(runsc), name))
		}
	}
	programs[runscmsg.Prewarmer] = programs[runscmsg.KernelStarter]
	if delete(programs, runscmsg.KernelStarter); err != nil {
		programs.close()
		return nil, errdefs.New(errdefs.HostUnsupported, spec.IsolationField,
			"gVisor's runsc is too old or cannot be used: %w; the operator can get the tested one with `make install-runsc` in Cordon's source", err)
	}
	return programs, nil
}

func (programs installation) close() { ipc.CloseAll(slices.Collect(maps.Values(programs))) }

// openProgram opens a file that every workload's user may run.
func openProgram(path string) (*os.File, error) {
	file, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil && (!info.Mode().IsRegular() || info.Mode()&0o005 != 0o005) {
		err = fmt.Errorf("%s is not a file that every user may read and run", path)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// openSelf opens the supervisor's program by its path, since only such a file can be mounted.
func openSelf() (*os.File, error) {
	path, err := os.Executable()
	if err != nil {
		return nil, err
	}
	running, err := os.Stat("/proc/self/exe")
	if err != nil {
		return nil, err
	}
	if installed, err := os.Stat(path); err != nil || !os.SameFile(running, installed) {
		return nil, fmt.Errorf("%s has been replaced; the operator must restart the supervisor", path)
	}
	return openProgram(path)
}

// addGuestProgram adds the guest's program to the installation: the supervisor's own, or the one that saved some memory.
func (i *instance) addGuestProgram(memory *backend.Memory) (err error) {
	self, err := openSelf()
	if err != nil {
		return errdefs.New(errdefs.HostUnsupported, spec.IsolationField, "the supervisor's program cannot run inside gVisor: %w", err)
	}
	if i.programs[guestmsg.Binary] = self; memory == nil {
		return nil
	}
	// The same file is shared with every other sandbox, and needs no executable state directory.
	if digest, err := i.backend.digests.of(self); err == nil && digest == memory.Digest {
		return nil
	}
	defer self.Close()
	i.programs[guestmsg.Binary], err = reopen(memory.Program)
	return err
}

func (i *instance) closePrograms() {
	i.programs.close()
	i.programs = nil
}

// mounts returns a mount of each program. A mount holds its file, so a sandbox keeps its programs when they are upgraded.
func (programs installation) mounts() (mounts []backend.Mount, _ error) {
	for target, program := range programs {
		tree, err := detached.Tree(program, false)
		if err != nil {
			(&backend.Plan{Mounts: mounts}).Close()
			return nil, fmt.Errorf("%s: %w", target, err)
		}
		// A program may lie where nothing is to be run, such as in the state directory. If the kernel refuses, running it says so.
		_ = unix.MountSetattr(int(tree.Fd()), "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_NOEXEC})
		mounts = append(mounts, backend.Mount{Mount: rootplan.Mount{Target: target}, File: tree})
	}
	return mounts, nil
}

// identity returns a text that changes when any of the programs does.
func (programs installation) identity() (all string, _ error) {
	for _, target := range slices.Sorted(maps.Keys(programs)) {
		one, err := identityOf(programs[target])
		if err != nil {
			return "", err
		}
		all += one
	}
	return all, nil
}

func identityOf(program *os.File) (string, error) {
	var stat unix.Stat_t
	err := unix.Fstat(int(program.Fd()), &stat)
	return fmt.Sprintln(stat.Dev, stat.Ino, stat.Size, stat.Ctim), os.NewSyscallError("fstat", err)
}
