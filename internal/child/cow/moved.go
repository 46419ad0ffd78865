// Package cow has the old names of what is now in package changes.
package cow

import (
	"context"
	"os"

	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/sandbox/changes"
)

// Directory is changesmsg.Directory.
type Directory = changesmsg.Directory

// Identify is changes.Identify.
func Identify(dir *os.File) (Directory, error) { return changes.Identify(dir) }

// Remover says where the helper of RemoveTree runs. UID and Filter are ignored.
type Remover struct {
	UID    int
	Filter []byte
	Place  func() (dir *os.File, tasks []*os.File, remove func(), err error)
}

// RemoveTree is changes.RemoveTree.
func RemoveTree(ctx context.Context, path string, by Remover) error {
	return changes.RemoveTree(ctx, path, func() (group reexec.Cgroup, remove func(), err error) {
		group.Dir, group.Tasks, remove, err = by.Place()
		return group, remove, err
	})
}
