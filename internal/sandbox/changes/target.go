package changes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
)

// toField names the directory that a diff or an apply is given in place of the workspace.
const toField = "to"

// target is a host directory that a change set is compared with. The zero
// value stands for a workspace that has gone.
type target struct {
	path     string
	file     *os.File
	identity changesmsg.Directory
}

func (t target) close() {
	if t.file != nil {
		_ = t.file.Close()
	}
}

// isWorkspaceOf reports whether t is the very directory that the set's sandbox was
// given, under whatever name.
func (t target) isWorkspaceOf(s *set) bool {
	return t.file != nil && t.identity == s.Directory
}

// openTarget opens a directory with the rights that owner has now.
func (st *Store) openTarget(owner caller.Identity, s *set, path string) (target, error) {
	t := target{path: path}
	err := owner.WithOpener(st.host.SharedRoots(), func(opener *caller.Opener) (err error) {
		// An earlier apply may have put a link of the workload's there.
		if info, err := os.Stat(s.Workspace); err == nil && path != s.Workspace {
			opener.Distrust(info)
		}
		var info fs.FileInfo
		if t.file, info, err = opener.Open(path); err != nil {
			return err
		}
		if !info.IsDir() {
			return fmt.Errorf("%s: %w", path, unix.ENOTDIR)
		}
		t.identity, err = Identify(t.file)
		return err
	})
	if err != nil {
		t.close()
		return target{}, err
	}
	return t, nil
}

// chooseTarget opens the directory to, or if that is empty the workspace's path. Only
// a call that writes insists that the path still leads to the workspace.
func (st *Store) chooseTarget(owner caller.Identity, s *set, to string, writes bool) (target, error) {
	if to != "" {
		t, err := st.openTarget(owner, s, to)
		if err != nil {
			return t, hostpath.Error(toField, err)
		}
		return t, nil
	}
	t, err := st.openTarget(owner, s, s.Workspace)
	switch isGone := errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR); {
	case isGone && !writes:
		return target{}, nil
	case err != nil:
		return t, hostpath.Error(toField, fmt.Errorf("the changes are kept, but their workspace cannot be opened: %w; name a directory for them with %w",
			err, advice.CallWith("ApplyChanges", s.ID, toField)))
	case writes && !t.isWorkspaceOf(s):
		t.close()
		return target{}, errdefs.New(errdefs.Conflict, toField, "%s is no longer the directory that sandbox %s was given; to write its changes there or elsewhere, run %w",
			s.Workspace, s.ID, advice.CallWith("ApplyChanges", s.ID, toField))
	}
	return t, nil
}
