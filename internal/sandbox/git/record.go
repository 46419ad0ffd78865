package git

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/state"
)

const (
	// recordVersion 1 differs only in that its directory never has a disk.
	recordVersion = 2
	ownerFile     = "owner.json"
	ownerVersion  = 1
)

// record says where a sandbox's commits are to go.
type record struct {
	Version int    `json:"version"`
	Name    string `json:"name,omitempty"`
	// InPlace says that the workload changed the host's files directly.
	InPlace bool `json:"in_place"`
	// CopyOnWrite says that the workload changed them in a change set.
	CopyOnWrite bool `json:"copy_on_write,omitempty"`
	// Sync says that the git directories are to be brought in step with the host's, and not only handed back.
	Sync bool `json:"sync,omitempty"`
	// Journal is the path of the sandbox's journal, if it has one.
	Journal string `json:"journal,omitempty"`
	// Run is Launch.Run.
	Run int `json:"run,omitempty"`
	// Repositories are in the order of their numbers in dirs/.
	Repositories []hostRepository `json:"repositories"`
}

// waits reports whether the sandbox's work in git arrives with its change set.
func (r record) waits() bool { return r.Sync && r.CopyOnWrite }

// hostRepository locates the host's side of one of a sandbox's repositories.
type hostRepository struct {
	Worktree   string      `json:"worktree"`
	Own        hostPath    `json:"git_dir"`
	Common     hostPath    `json:"common_dir"`
	Alternates []hostPath  `json:"alternates,omitempty"`
	LFS        lfsLocation `json:"lfs,omitzero"`
}

// hostPath is a host directory as it was named, and as its links resolved at the launch.
type hostPath struct {
	Named    string `json:"named"`
	Resolved string `json:"resolved"`
}

// lfsLocation is where the host keeps a repository's LFS objects. The zero value means git-lfs's default.
type lfsLocation struct {
	// Above is the nearest directory that existed at the launch, or empty for the common directory.
	Above hostPath `json:"above,omitzero"`
	// Objects is the path from Above, in which an export follows no link.
	Objects string `json:"objects,omitempty"`
}

// ownerRecord is stored beside a record. It lets the next supervisor tidy the host's
// repositories with the owner's rights, before the owner has called.
type ownerRecord struct {
	Version int      `json:"version"`
	UID     uint32   `json:"uid"`
	GID     uint32   `json:"gid"`
	Groups  []uint32 `json:"groups,omitempty"`
	Admin   bool     `json:"admin,omitempty"`
}

// readOwner returns nil and no error if dir has no ownerRecord of a version that is known.
func readOwner(dir string) (*caller.Identity, error) {
	var owner ownerRecord
	if err := readJSON(filepath.Join(dir, ownerFile), &owner); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil || owner.Version != ownerVersion {
		return nil, err
	}
	return &caller.Identity{UID: owner.UID, GID: owner.GID, Groups: owner.Groups, Admin: owner.Admin}, nil
}

// hasRecord reports whether dir has a record. An error counts as yes, since no leads to removal.
func hasRecord(dir string) bool {
	_, err := os.Lstat(filepath.Join(dir, state.WorkRecord))
	return !errors.Is(err, fs.ErrNotExist)
}

func readRecord(dir string) (r record, err error) {
	err = readJSON(filepath.Join(dir, state.WorkRecord), &r)
	if err == nil && (r.Version < 1 || r.Version > recordVersion) {
		err = fmt.Errorf("its record is of version %d, and this supervisor reads up to version %d", r.Version, recordVersion)
	}
	return r, err
}

func readJSON(name string, into any) error {
	text, err := os.ReadFile(name)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, into)
}
