// Package state describes the state directory, and records each sandbox there, so that
// the supervisor can clean up after a sandbox even if the keeper is lost. It runs as root.
// A record holds no secret, and nothing that adoption needs: that is in the keeper's memory.
//
//	sandboxes/ID.json     a sandbox that has yet to end
//	sandboxes/cgroup      where the supervisor's cgroups are
//	sandboxes/aside/      records that could not be read
//
// Each file appears whole, by a rename. None is synced, since a launch must not
// wait for the disk and no sandbox outlives a power failure.
package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// Version is the format of the records that this release writes.
const Version = 1

const (
	recordSuffix  = ".json"
	pendingSuffix = ".new"
	cgroupFile    = "cgroup"
	asideDir      = "aside"
)

// ErrVersion marks a record that a later release wrote.
var ErrVersion = errors.New("unknown version")

// Record describes a sandbox. It is written once.
type Record struct {
	Version  int               `json:"version"`
	ID       string            `json:"id"`
	Name     string            `json:"name,omitempty"`
	Labels   map[string]string `json:"labels,omitempty"`
	OwnerUID uint32            `json:"owner_uid"`
	Created  time.Time         `json:"create_time"`
	// BootID is the kernel's boot id at the launch.
	BootID string `json:"boot_id"`
	// Workspace is the workspace's path on the host.
	Workspace   string `json:"workspace,omitempty"`
	PrivateGit  bool   `json:"private_git,omitempty"`
	CopyOnWrite bool   `json:"copy_on_write,omitempty"`
}

// Store is the records in one state directory. A nil Store writes nothing.
type Store struct {
	dir    string
	bootID string
}

// Open creates the store's directory in stateDir if need be.
func Open(stateDir string) (*Store, error) {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	s := &Store{dir: filepath.Join(stateDir, "sandboxes"), bootID: strings.TrimSpace(string(bootID))}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	return s, os.Chmod(s.dir, 0o700) //nolint:gosec // It is a directory.
}

// Dir returns the store's directory, which only root can enter.
func (s *Store) Dir() string { return s.dir }

// Rebooted reports whether the host has been started again since r was written.
func (s *Store) Rebooted(r Record) bool { return r.BootID != s.bootID }

// Write adds a record, with this release's version and this boot's id.
func (s *Store) Write(r Record) error {
	if s == nil {
		return nil
	}
	r.Version, r.BootID = Version, s.bootID
	return s.write(r.ID+recordSuffix, r)
}

// write publishes a file by a rename, so that a kill cannot leave half of one. Unlike
// atomicfile.Write it does not sync: see the package comment.
func (s *Store) write(name string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	path := filepath.Join(s.dir, name)
	if err = os.WriteFile(path+pendingSuffix, append(text, '\n'), 0o600); err == nil {
		err = os.Rename(path+pendingSuffix, path)
	}
	if err != nil {
		_ = os.Remove(path + pendingSuffix) // If this fails, the next Load removes it.
	}
	return err
}

// Remove removes a record, if there is one.
func (s *Store) Remove(id string) error {
	if s == nil {
		return nil
	}
	if err := os.Remove(filepath.Join(s.dir, id+recordSuffix)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Unreadable is a record that Load has set aside.
type Unreadable struct {
	// ID is taken from the file's name.
	ID string
	// Path is where the file is now.
	Path string
	Err  error
}

// Load returns the records by id. It moves those that it cannot read out of the way.
func (s *Store) Load() (records map[string]Record, aside []Unreadable, err error) {
	if s == nil {
		return nil, nil, nil
	}
	entries, err := os.ReadDir(s.dir)
	records = map[string]Record{}
	for _, entry := range entries {
		path := filepath.Join(s.dir, entry.Name())
		if strings.HasSuffix(path, pendingSuffix) {
			_ = os.Remove(path) // It is never read.
		}
		id, isRecord := strings.CutSuffix(entry.Name(), recordSuffix)
		if !isRecord {
			continue
		}
		if r, err := read(path, id); err != nil {
			aside = append(aside, s.setAside(Unreadable{ID: id, Path: path, Err: err}))
		} else {
			records[id] = r
		}
	}
	return records, aside, err
}

func read(path, id string) (r Record, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	// The version is read first, since a later version may give any other field another type.
	var head struct{ Version int }
	if err := json.Unmarshal(text, &head); err != nil {
		return r, err
	}
	if head.Version > Version {
		return r, fmt.Errorf("%w %d; this supervisor reads version %d", ErrVersion, head.Version, Version)
	}
	if err = json.Unmarshal(text, &r); err == nil && (r.Version < 1 || r.ID != id || r.Created.IsZero()) {
		err = errors.New("its version, id or creation time is missing or wrong")
	}
	return r, err
}

func (s *Store) setAside(u Unreadable) Unreadable {
	dir := filepath.Join(s.dir, asideDir)
	to := filepath.Join(dir, filepath.Base(u.Path))
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		err = os.Rename(u.Path, to)
	}
	if err != nil {
		u.Err = fmt.Errorf("%w; and it cannot be moved: %w", u.Err, err)
	} else {
		u.Path = to
	}
	return u
}

// Cgroup names a cgroup by its directory in each hierarchy.
type Cgroup struct {
	Unified string `json:"unified"`
	Memory  string `json:"memory"`
	Pids    string `json:"pids"`
	CPU     string `json:"cpu"`
}

// Cgroup returns what SetCgroup was last given, or the zero value if nothing.
func (s *Store) Cgroup() (group Cgroup, err error) {
	if s == nil {
		return group, nil
	}
	text, err := os.ReadFile(filepath.Join(s.dir, cgroupFile))
	if errors.Is(err, fs.ErrNotExist) {
		return group, nil
	}
	if err == nil {
		err = json.Unmarshal(text, &group)
	}
	return group, err
}

// SetCgroup records the cgroup that holds the sandboxes, for a supervisor that starts in another.
func (s *Store) SetCgroup(group Cgroup) error {
	if s == nil {
		return nil
	}
	return s.write(cgroupFile, group)
}
