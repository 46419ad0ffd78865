// Package volume keeps callers' volumes: named directories that outlast the sandboxes which mount
// them. Each is an image in the state directory, or on a host without disks a plain directory.
// The package runs in the supervisor, as root, and reads no file that a workload wrote.
package volume

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/atomicfile"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/disk"
)

const (
	version    = 1
	recordName = "volume.json"
	// filesName is the directory that sandboxes are shown.
	filesName = "files"
	// maxPerCaller bounds the number of one caller's volumes.
	maxPerCaller = 1024
)

// record is the content of recordName. The file is written last and removed first, so a directory
// without it holds nothing of value. Its modification time is that of the volume's last use.
type record struct {
	Version int       `json:"version"`
	Created time.Time `json:"created"`
	// UID and GID stand for the workload's user on the disk.
	UID    int               `json:"uid"`
	GID    int               `json:"gid"`
	Fixed  bool              `json:"fixed_size,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
	// MountPoints are the paths in the volume at or above which there may be placeholders.
	MountPoints []string `json:"mount_points,omitempty"`
}

// Key names a volume.
type Key struct {
	Owner uint32
	Name  string
}

type volume struct {
	Key
	dir string
	// To change tenant takes both mu and the Store's.
	tenant string

	mu sync.Mutex
	// record has the Version 0 if the volume does not exist.
	record
	// unreadable is why the record could not be read. Such a volume can only be listed and removed.
	unreadable error
	// dropped says that the Store no longer has this value.
	dropped bool
	// users are the sandboxes that use the volume, by id.
	users map[string]*user
	// mount is the image's, from the first user to the last.
	mount *os.File
	// inUse has the MountPoints that have been needed since the first user came.
	inUse []string
	// isNew says that only the launch which made the volume has used it.
	isNew bool
}

// Host is what a Store needs from the supervisor.
type Host struct {
	Log    *slog.Logger
	Config func() *config.Config
	// Pool has the callers' other images, with which volumes share the room.
	Pool *disk.Pool
	// RemoveTree deletes a directory that a workload wrote.
	RemoveTree func(path string) error
	// KeptUsers names the kept sandboxes that have a volume, the stopped ones too.
	KeptUsers func(owner uint32, volume string) []string
	// Transient says that the state directory ends with the supervisor.
	Transient bool
}

// Store has every caller's volumes.
type Store struct {
	host Host
	dir  string

	mu      sync.Mutex
	volumes map[Key]*volume
}

// Open reads the volumes in a state directory. Call Hold for each sandbox that still runs, and then Tidy.
func Open(stateDir string, host Host) *Store {
	s := &Store{host: host, dir: filepath.Join(stateDir, "volumes", "v1"), volumes: map[Key]*volume{}}
	host.Pool.Outside = append(host.Pool.Outside, s.held)
	found, _ := fs.Glob(os.DirFS(s.dir), "*/*") // fails only for a bad pattern
	for _, path := range found {
		owner, _ := strconv.ParseUint(filepath.Dir(path), 10, 32) // The state directory has been checked.
		v := s.lock(Key{uint32(owner), filepath.Base(path)})
		text, err := os.ReadFile(filepath.Join(v.dir, recordName))
		if err == nil {
			err = json.Unmarshal(text, &v.record)
		}
		if err == nil && v.Version != version {
			err = fmt.Errorf("it has version %d, and this supervisor knows only %d", v.Version, version)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			v.Version, v.unreadable = version, errdefs.New(errdefs.HostUnsupported, "", "the record of the volume %s cannot be read: %w", v.Name, err)
			host.Log.Error("cannot read a volume's record", "dir", v.dir, "error", err)
		}
		s.setTenant(v, v.Labels)
		v.mu.Unlock() // One with no record stays in the Store, for Tidy.
	}
	return s
}

// Tidy finishes what a crash has interrupted: it deletes volumes that were half made or half
// removed, and shrinks those that were in use.
func (s *Store) Tidy() {
	for _, key := range s.keys(nil) {
		v := s.lock(key)
		if v.Version == 0 {
			s.warn(v, s.remove(v))
		} else if v.unreadable == nil && len(v.users) == 0 {
			s.warn(v, v.close())
		}
		s.unlock(v)
	}
}

func (s *Store) warn(v *volume, err error) {
	if err != nil {
		s.host.Log.Warn("cannot put a volume in order; its next use or the next start tries again", "dir", v.dir, "error", err)
	}
}

// lock returns a key's volume, locked, whether or not it exists.
func (s *Store) lock(key Key) *volume {
	for {
		s.mu.Lock()
		v := s.volumes[key]
		if v == nil {
			v = &volume{Key: key, dir: filepath.Join(s.dir, fmt.Sprint(key.Owner), key.Name), users: map[string]*user{}}
			s.volumes[key] = v
		}
		s.mu.Unlock()
		if v.mu.Lock(); !v.dropped {
			return v
		}
		v.mu.Unlock()
	}
}

func (s *Store) unlock(v *volume) {
	if v.dropped = v.Version == 0; v.dropped {
		s.mu.Lock()
		delete(s.volumes, v.Key)
		s.mu.Unlock()
	}
	v.mu.Unlock()
}

// keys returns the keys of one owner's volumes, or with nil everybody's, in order.
func (s *Store) keys(owner *uint32) []Key {
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := slices.DeleteFunc(slices.Collect(maps.Keys(s.volumes)), func(k Key) bool { return owner != nil && k.Owner != *owner })
	slices.SortFunc(keys, func(a, b Key) int { return cmp.Or(cmp.Compare(a.Owner, b.Owner), cmp.Compare(a.Name, b.Name)) })
	return keys
}

// held yields the tenant of each of an owner's images, and the bytes that it takes on the host.
func (s *Store) held(owner uint32) iter.Seq2[string, int64] {
	tenants := map[string]string{}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, v := range s.volumes {
		if v.Owner == owner {
			tenants[v.dir] = v.tenant
		}
	}
	return func(yield func(string, int64) bool) {
		for dir, tenant := range tenants {
			if _, held := disk.Lasting(dir).Sizes(); !yield(tenant, held) {
				return
			}
		}
	}
}

// setTenant takes a volume's tenant from its labels. The caller holds v.mu.
func (s *Store) setTenant(v *volume, labels map[string]string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v.tenant = labels[spec.TenantLabel]
}

// countOpen returns how many of an owner's images have their room reserved.
func (s *Store) countOpen(owner uint32) (n int) {
	for _, key := range s.keys(&owner) {
		if dir := filepath.Join(s.dir, fmt.Sprint(owner), key.Name); disk.HasImage(dir) && !disk.IsShrunk(dir) {
			n++
		}
	}
	return n
}

// save makes r the volume's record.
func (v *volume) save(r record) error {
	text, err := json.Marshal(r)
	if err == nil {
		err = atomicfile.Write(filepath.Join(v.dir, recordName), text)
	}
	if err == nil {
		v.record = r
	}
	return err
}

// Info describes a volume.
type Info struct {
	Key
	Labels          map[string]string
	Size, UsedBytes uint64
	Fixed           bool
	Created, Used   time.Time
	// Sandboxes has the name, or else the id, of each that uses the volume.
	Sandboxes []string
}

func (v *volume) info() Info {
	size, held := disk.Lasting(v.dir).Sizes()
	info := Info{Key: v.Key, Labels: v.Labels, Fixed: v.Fixed, Created: v.Created, Size: uint64(size), UsedBytes: uint64(held)} //nolint:gosec // They are not negative.
	if v.mount != nil {
		used, _ := disk.Usage(v.mount)
		info.UsedBytes = uint64(used) //nolint:gosec // It is not negative.
	}
	if file, err := os.Stat(filepath.Join(v.dir, recordName)); err == nil {
		info.Used = file.ModTime()
	}
	for _, u := range v.users {
		info.Sandboxes = append(info.Sandboxes, u.name)
	}
	slices.Sort(info.Sandboxes)
	return info
}

func (v *volume) statfs() (stat unix.Statfs_t, ok bool) {
	ok = v.mount != nil && unix.Fstatfs(int(v.mount.Fd()), &stat) == nil
	return stat, ok
}

// List describes one owner's volumes, or with nil everybody's, by owner and name. Each has all of labels.
func (s *Store) List(owner *uint32, labels map[string]string) (list []Info) {
	for _, key := range s.keys(owner) {
		v := s.lock(key)
		if v.Version != 0 && spec.HasLabels(v.Labels, labels) {
			info := v.info()
			info.Sandboxes = slices.Compact(slices.Sorted(slices.Values(append(info.Sandboxes, s.host.KeptUsers(key.Owner, key.Name)...))))
			list = append(list, info)
		}
		s.unlock(v)
	}
	return list
}

// whileUnused runs fn with a volume, locked, that exists and that no sandbox uses.
func (s *Store) whileUnused(key Key, fn func(*volume) error) error {
	var problems errdefs.Problems
	if spec.CheckName(&problems, "name", key.Name); len(problems) > 0 {
		return problems
	}
	v := s.lock(key)
	defer s.unlock(v)
	switch {
	case v.Version == 0:
		return errdefs.New(errdefs.VolumeNotFound, "", "there is no volume %s; %w lists those that there are", key.Name, advice.Call("ListVolumes", ""))
	case len(v.users) > 0:
		names := v.info().Sandboxes
		return errdefs.New(errdefs.VolumeInUse, "", "the volume %s is in use; first end its sandboxes: %.1000s", key.Name, strings.Join(names, ", "))
	}
	return fn(v)
}

// Create makes an empty volume for a caller. A size of 0 lets it grow.
func (s *Store) Create(who caller.Identity, name string, size uint64, labels map[string]string) (Info, error) {
	var problems errdefs.Problems
	spec.CheckName(&problems, "name", name)
	if spec.CheckLabels(&problems, "labels", labels); size != 0 {
		spec.CheckVolumeSize(&problems, "size_bytes", size)
	}
	if len(problems) > 0 {
		return Info{}, problems
	} else if s.host.Transient {
		return Info{}, errdefs.New(errdefs.HostUnsupported, "", "a standalone supervisor keeps nothing after its run; use one that is installed")
	}
	v := s.lock(Key{who.UID, name})
	defer s.unlock(v)
	if v.Version != 0 {
		return Info{}, errdefs.New(errdefs.AlreadyExists, "name", "there is a volume %s already", name)
	}
	// With the ids that the caller's workloads have by default, their mounts need no mapping.
	owner := account.User{UID: cmp.Or(int(who.UID), account.StoredID), GID: cmp.Or(int(who.GID), account.StoredID)}
	if err := s.create(v, spec.VolumeMount{SizeBytes: size, Labels: labels}, owner, func(string, ...any) {}); err != nil {
		s.warn(v, s.remove(v))
		return Info{}, err
	}
	s.warn(v, v.close())
	return v.info(), nil
}

// Remove deletes a volume with its files.
func (s *Store) Remove(key Key) error {
	return s.whileUnused(key, func(v *volume) error {
		if names := s.host.KeptUsers(key.Owner, key.Name); len(names) > 0 {
			return errdefs.New(errdefs.VolumeInUse, "", "the volume %s is in use; first tear down its stopped sandboxes: %.1000s", key.Name, strings.Join(names, ", "))
		}
		return s.remove(v)
	})
}

func (s *Store) remove(v *volume) error {
	if v.Version != 0 {
		if err := os.Remove(filepath.Join(v.dir, recordName)); err != nil {
			return err
		}
		v.record, v.unreadable = record{}, nil
		if err := atomicfile.SyncDir(v.dir); err != nil {
			return err
		}
	}
	_ = v.mount.Close() // It may be nil.
	v.mount = nil
	if err := s.host.RemoveTree(filepath.Join(v.dir, filesName)); err != nil {
		return err
	}
	return os.RemoveAll(v.dir)
}

// Resize enlarges a volume, which from then on does not grow by itself.
func (s *Store) Resize(key Key, size uint64) (info Info, err error) {
	var problems errdefs.Problems
	if spec.CheckVolumeSize(&problems, "size_bytes", size); len(problems) > 0 {
		return info, problems
	}
	err = s.whileUnused(key, func(v *volume) error {
		if now := v.info().Size; size < now {
			return errdefs.New(errdefs.InvalidArgument, "size_bytes", "the volume %s has %s, and cannot shrink; copy its files to a smaller one", key.Name, disk.FormatSize(now))
		}
		err := s.open(v, size, func(string, ...any) {})
		if err == nil && v.info().Size < fit(size) {
			err = errdefs.New(errdefs.VolumeInUse, "", "the volume %s is still mounted; try again", key.Name)
		}
		if err == nil {
			err = v.update(spec.VolumeMount{SizeBytes: size})
		}
		if v.unreadable == nil {
			s.warn(v, v.close())
		}
		info = v.info()
		return err
	})
	return info, err
}
