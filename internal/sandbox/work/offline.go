package work

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cordon/cordon/internal/sandbox/changes"
	"github.com/cordon/cordon/internal/sandbox/git"
)

// KeptCommits returns the ids of the sandboxes that may have commits waiting in a
// state directory which no supervisor is using.
func KeptCommits(stateDir string) (ids []string) {
	places, _ := fs.Glob(os.DirFS(stateDir), "git/*/*") // fails only for a bad pattern
	for _, place := range places {
		if git.MayHoldCommits(filepath.Join(stateDir, place)) {
			ids = append(ids, filepath.Base(place))
		}
	}
	return ids
}

// KeptChanges returns the ids of the change sets in such a directory.
func KeptChanges(stateDir string) []string { return changes.Kept(stateDir) }

// RemoveState deletes a state directory which no supervisor is using.
func RemoveState(stateDir string) (err error) {
	// Only the git directories are a workload's. The rest stays root's, and keeps
	// its layout, so that a removal which is cut short is recognised and finished.
	trees, _ := fs.Glob(os.DirFS(stateDir), "git/*/*/*") // fails only for a bad pattern
	for _, tree := range trees {
		err = errors.Join(err, changes.RemoveTree(context.Background(), filepath.Join(stateDir, tree), nil))
	}
	if err != nil {
		return err
	}
	return os.RemoveAll(stateDir)
}
