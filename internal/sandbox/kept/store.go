// Package kept stores sandboxes' own disks, the records of kept sandboxes, and snapshots. It runs
// in the supervisor, as root.
//
// A sandbox with a disk, or from a snapshot, has a directory, and so does each snapshot:
//
//	kept/v1/UID/ID/record.json   of a snapshot, or of a sandbox with a disk
//	kept/v1/UID/ID/disk.img      a sandbox's changes
//	kept/v1/UID/ID/layer-N.img   disks that never change again, from the lowest on
//	kept/v1/UID/ID/memory/       the processes of a snapshot or a stopped sandbox: see package memory
//
// A snapshot's top layer is a copy of a disk. Whatever is made from a snapshot has hard links to
// its layers, so a layer lasts for as long as anything needs it.
package kept

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/atomicfile"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/image"
	"github.com/cordon/cordon/internal/sandbox/memory"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/internal/sandbox/state"
)

const (
	// version covers the records, the layout of a disk, and the labels of a pushed snapshot.
	version = 1
	// snapshotPrefix begins the name of a snapshot's directory.
	snapshotPrefix = "snapshot-"
	// maxPerCaller bounds one caller's directories.
	maxPerCaller = 4096
)

// Host is what a Store needs from the supervisor.
type Host struct {
	Log    *slog.Logger
	Config func() *config.Config
	// Pool has the callers' other images, with which these share the room.
	Pool        *disk.Pool
	Images      *image.Store
	PlaceHelper image.PlaceHelper
	// Transient says that the state directory ends with the supervisor.
	Transient bool
}

// Store has every caller's disks and snapshots.
type Store struct {
	// Memory has what the checkpoints share.
	Memory   *memory.Store
	host     Host
	stateDir string
	// dirs has the *holder of each directory, by its path.
	dirs sync.Map
	// copies lets each owner copy one disk at a time, so that each copy sees what room is left.
	copies quota.Queue
	// updating orders the changes to snapshots' records with their removal. It comes before mu.
	updating sync.Mutex

	mu sync.Mutex
	// disks are by their sandboxes' ids. A name in snapshots has nil while its snapshot is being made.
	disks     map[string]*Disk
	snapshots map[snapshotKey]*Snapshot
}

// Base is what lies beneath a sandbox's changes.
type Base struct {
	// Image is the spec's, and is nil for a root that shows the host's directories.
	Image *spec.Image `json:"image,omitempty"`
	// Digest names the stored image beneath the layers, if there is one. Without Image, that holds private directories.
	Digest string `json:"digest,omitempty"`
	Layers int    `json:"layers,omitempty"`
	// GVisor says that the top layer was written under gVisor.
	GVisor bool `json:"gvisor,omitempty"`
}

// holder is whose room a directory takes.
type holder struct {
	owner  uint32
	tenant atomic.Value
}

func (h *holder) setTenant(labels map[string]string) { h.tenant.Store(labels[spec.TenantLabel]) }

func (h *holder) tenantName() string {
	name, _ := h.tenant.Load().(string) // It is nil until it is set.
	return name
}

// directory is one of the store's directories, with the lease on its image.
type directory struct {
	store *Store
	*holder
	path  string
	lease *image.Lease
	// imageBytes is the size of the image that is leased.
	imageBytes uint64
}

func root(stateDir string) string { return filepath.Join(stateDir, "kept", fmt.Sprint("v", version)) }

func (s *Store) ownerDir(owner uint32) string {
	return filepath.Join(root(s.stateDir), fmt.Sprint(owner))
}

func listDirs(stateDir string) []string {
	names, _ := fs.Glob(os.DirFS(root(stateDir)), "*/*") // fails only for a bad pattern
	for i, name := range names {
		names[i] = filepath.Join(root(stateDir), name)
	}
	return names
}

// Thaw ends each freeze that a crash has left. It must come before any wait for a sandbox's processes to die.
func Thaw(stateDir string) (err error) {
	for _, dir := range listDirs(stateDir) {
		mark := filepath.Join(dir, copyingMark)
		if _, markErr := os.Lstat(mark); markErr != nil {
			continue
		}
		if disk.HasImage(dir) && !disk.IsShrunk(dir) {
			if thawErr := disk.Lasting(dir).Thaw(); thawErr != nil {
				err = errors.Join(err, thawErr)
				continue
			}
		}
		err = errors.Join(err, os.Remove(mark))
	}
	return err
}

// Open takes over what earlier supervisors have left, and removes what was half made. Call Tidy after it.
func Open(stateDir string, host Host, isLive func(id string) bool) *Store {
	s := &Store{Memory: memory.Open(filepath.Dir(root(stateDir))), host: host, stateDir: stateDir, disks: map[string]*Disk{}, snapshots: map[snapshotKey]*Snapshot{}}
	host.Pool.Outside = append(host.Pool.Outside, s.held)
	for _, path := range listDirs(stateDir) {
		owner, _ := strconv.ParseUint(filepath.Base(filepath.Dir(path)), 10, 32) // The state directory has been checked.
		dir, id := directory{store: s, holder: &holder{owner: uint32(owner)}, path: path}, filepath.Base(path)
		s.dirs.Store(path, dir.holder)
		var err error
		switch {
		case isLive(id):
			err = s.loadDisk(dir, true)
		case state.Abandoned(path):
			err = dir.remove()
		case os.Remove(path) == nil:
			// It was empty.
		case strings.HasPrefix(id, snapshotPrefix):
			err = s.loadSnapshot(dir)
		default:
			err = s.loadDisk(dir, false)
		}
		if err != nil {
			host.Log.Error("cannot take over a disk or a snapshot; leaving it alone", "dir", path, "error", err)
		}
	}
	return s
}

// held yields the tenant of each of an owner's directories, and the bytes that its disk, layers and checkpoint take on the host.
func (s *Store) held(owner uint32) iter.Seq2[string, int64] {
	return func(yield func(string, int64) bool) {
		seen := map[uint64]bool{}
		for path, value := range s.dirs.Range {
			dir := directory{path: path.(string), holder: value.(*holder)}
			if dir.owner == owner && !yield(dir.tenantName(), dir.held(seen)) {
				return
			}
		}
	}
}

// held leaves out the inodes that have been seen, and adds its own to them.
func (d *directory) held(seen map[uint64]bool) int64 {
	_, total := disk.Lasting(d.path).Sizes()
	var stat unix.Stat_t
	for _, name := range memory.Files(d.path) {
		if unix.Lstat(name, &stat) == nil && !seen[stat.Ino] {
			seen[stat.Ino], total = true, total+stat.Blocks*512
		}
	}
	for n := 0; unix.Lstat(d.layer(n), &stat) == nil; n++ {
		if !seen[stat.Ino] {
			seen[stat.Ino], total = true, total+stat.Blocks*512
		}
	}
	return total
}

func (d *directory) caller() disk.Caller {
	return disk.CallerUnder(d.owner, d.tenantName(), d.store.host.Config)
}

func noRoom(field, what string, left int64) error {
	return errdefs.New(errdefs.QuotaExceeded, field, "there is no room for %s: you may take %s more of the supervisor's state directory; "+
		"stop or tear down some sandboxes, remove snapshots with %w, or ask the operator about disks.max_size_per_caller",
		what, disk.FormatSize(left), advice.Call("RemoveSnapshot", ""))
}

// begin makes a directory, which a crash removes until commit. After an error, call remove.
func (s *Store) begin(owner uint32, name string) (directory, error) {
	dir := directory{store: s, holder: &holder{owner: owner}, path: filepath.Join(s.ownerDir(owner), name)}
	if entries, _ := os.ReadDir(s.ownerDir(owner)); len(entries) >= maxPerCaller {
		return dir, errdefs.New(errdefs.QuotaExceeded, "", "you have %d sandboxes with disks and snapshots, which is the most; remove some", maxPerCaller)
	}
	s.dirs.Store(dir.path, dir.holder)
	return dir, state.BeginWork(dir.path)
}

func (d *directory) commit(record any) error {
	return errors.Join(state.CommitWork(d.path, record), atomicfile.SyncDir(d.store.stateDir))
}

// read fills in a record, which has the version at *versionField.
func (d *directory) read(record any, versionField *int) error {
	text, err := os.ReadFile(filepath.Join(d.path, state.WorkRecord))
	if err == nil {
		err = json.Unmarshal(text, record)
	}
	if err == nil && *versionField != version {
		err = fmt.Errorf("its record has version %d, and this supervisor knows only %d", *versionField, version)
	}
	return err
}

func (d *directory) layer(n int) string { return filepath.Join(d.path, fmt.Sprintf("layer-%d.img", n)) }

// share gives the directory its own hold on a base whose layers are in from.
func (d *directory) share(from *directory, base Base) error {
	for n := range base.Layers {
		if err := os.Link(from.layer(n), d.layer(n)); err != nil {
			return err
		}
	}
	return d.hold(base.Digest)
}

// hold keeps the image with a digest, if that is not empty, from being pruned.
func (d *directory) hold(digest string) error {
	if digest == "" || d.lease != nil {
		return nil
	}
	if d.lease = d.store.host.Images.Hold(d.owner, digest); d.lease == nil {
		return errdefs.New(errdefs.ImageUnavailable, "", "the image %.80s is not among yours; pull it", digest)
	}
	d.imageBytes = d.lease.Bytes
	return nil
}

// mountLayers returns a detached mount of each of the directory's first n layers, topmost first.
func (d *directory) mountLayers(n int) (mounts []*os.File, err error) {
	for n--; n >= 0 && err == nil; n-- {
		var mount *os.File
		if mount, err = disk.MountReadOnly(d.layer(n)); err == nil {
			mounts = append(mounts, mount)
		}
	}
	return mounts, err
}

func (d *directory) remove() error {
	if err := state.RemoveWork(d.path, os.RemoveAll); err != nil {
		return err
	}
	if d.store.dirs.Delete(d.path); d.lease != nil {
		d.lease.Release()
		d.lease = nil
	}
	return nil
}
