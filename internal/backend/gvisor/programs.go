package gvisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

// ErrNoRunsc says that the operator has not installed runsc.
var ErrNoRunsc = errors.New("gVisor's runsc is not installed")

// OpenRunsc opens the operator's runsc: the configured one, or else one in the usual directories.
func OpenRunsc(configured string) (*os.File, error) {
	paths := []string{"/usr/local/bin/runsc", "/usr/bin/runsc"}
	if configured != "" {
		paths = []string{configured}
	}
	for _, path := range paths {
		if file, err := openProgram(path); err == nil {
			return file, nil
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, errdefs.New(errdefs.HostUnsupported, spec.IsolationField, "gVisor's runsc cannot be used: %w", err)
		}
	}
	return nil, errdefs.New(errdefs.HostUnsupported, spec.IsolationField,
		"%w at %s; the operator can get it with `make install-runsc` in Cordon's source, or name its path in gvisor.runsc", ErrNoRunsc, paths[0])
}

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

// programMounts shows runsc in an enclosure, and the supervisor's program as the launcher and as the guest.
// A mount holds its file, so a sandbox keeps its programs when they are upgraded.
func (i *instance) programMounts(plan *backend.Plan) (mounts []backend.Mount, err error) {
	self, err := openSelf()
	if err != nil {
		return nil, errdefs.New(errdefs.HostUnsupported, spec.IsolationField, "the supervisor's program cannot run inside gVisor: %w", err)
	}
	defer self.Close()
	guest, err := i.prepareCheckpoints(plan, self)
	if err != nil {
		return nil, err
	}
	for n, target := range []string{runscmsg.Runsc, runscmsg.BinDir + "/" + runscmsg.Role, guestmsg.Binary} {
		tree, err := executableTree([]*os.File{i.launch.runsc, self, guest}[n])
		if err != nil {
			(&backend.Plan{Mounts: mounts}).Close()
			return nil, fmt.Errorf("%s: %w", target, err)
		}
		mounts = append(mounts, backend.Mount{Mount: rootplan.Mount{Kind: rootplan.Grant, Target: target, Field: spec.IsolationField}, File: tree})
	}
	return mounts, nil
}
