package kept

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/atomicfile"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
	"github.com/cordon/cordon/internal/sandbox/memory"
)

// A Disk is one sandbox's directory: its changes unless those are in memory, the layers beneath them,
// and the record of a kept one. It lasts from the first launch to the teardown.
type Disk struct {
	ID string

	// mu is held while the image is mounted, copied or put away.
	mu sync.Mutex
	directory
	base Base
	// mount is the image's, while the sandbox runs. To change it takes mountMu too, which comes after mu.
	mount   *os.File
	mountMu sync.Mutex
	// shared is set with mount, unless the disk has a size.
	shared  atomic.Pointer[disk.Shared]
	removed bool
	// suspended says that the run's processes are saved, and have changed no file since.
	suspended bool

	// recordMu orders the writes of the record, which is nil until the first.
	recordMu sync.Mutex
	record   *Record
}

// Disk returns a sandbox's directory, or nil if it has none.
func (s *Store) Disk(id string) *Disk {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.disks[id]
}

// Disks returns every sandbox's directory.
func (s *Store) Disks() []*Disk {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.disks))
}

func (s *Store) add(d *Disk) *Disk {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.disks[d.ID] = d
	return d
}

func (s *Store) loadDisk(dir directory, live bool) error {
	d, r := &Disk{ID: filepath.Base(dir.path), directory: dir}, new(Record)
	if err := dir.read(r, &r.Version); err == nil {
		if d.record, d.base = r, r.Base; !live && !r.Spec.Keep {
			return dir.remove()
		}
		d.setTenant(r.Spec.Labels)
	} else if !live || !errors.Is(err, fs.ErrNotExist) {
		return err
	} else {
		layers, _ := fs.Glob(os.DirFS(dir.path), "layer-*") // fails only for a bad pattern
		d.base.Layers = len(layers)
	}
	err := s.add(d).hold(d.base.Digest)
	if live {
		err = errors.Join(err, d.remount())
	} else {
		err = errors.Join(err, memory.Abandon(d.path))
	}
	if d.mount != nil && d.record != nil && d.record.Spec.DiskBytes == 0 {
		d.shared.Store(s.host.Pool.Share(disk.Lasting(d.path), d.caller(), d.mount))
	}
	return err
}

// Tidy puts away the disks that were in use when their sandboxes were lost.
func (s *Store) Tidy() {
	for _, d := range s.Disks() {
		d.mu.Lock()
		if d.mount == nil && !d.removed {
			if err := d.close(); err != nil {
				s.host.Log.Warn("cannot put a disk away; its sandbox's next start tries again", "sandbox", d.ID, "error", err)
			}
		}
		d.mu.Unlock()
	}
}

// NewDisk makes a sandbox's directory, on top of a snapshot unless that is nil. Unless it
// returns nil, the Disk needs Remove even after an error.
func (s *Store) NewDisk(owner uint32, id string, sp *spec.Spec, from *Snapshot) (*Disk, error) {
	if s.host.Transient && sp.Keep {
		return nil, errdefs.New(errdefs.HostUnsupported, "spec.keep", "a standalone supervisor keeps nothing after its run; use one that is installed")
	}
	dir, err := s.begin(owner, id)
	dir.setTenant(sp.Labels)
	d := s.add(&Disk{ID: id, directory: dir})
	if err != nil || from == nil {
		return d, err
	}
	d.base = from.Base
	if err = d.share(&from.directory, from.Base); errors.Is(err, fs.ErrNotExist) {
		err = notFound(from.Name)
	}
	return d, err
}

// Digest returns that of the image beneath the sandbox's files, or "" if there is none or the launch is to choose it.
func (d *Disk) Digest() string {
	if d == nil {
		return ""
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.base.Digest
}

// SetImage records the spec's image, and the digest of the one in use. Either may be empty.
func (d *Disk) SetImage(image *spec.Image, digest string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.base.Image, d.base.Digest = image, digest
	return d.hold(digest)
}

// A Launch is a sandbox as the user of its Disk.
type Launch struct {
	Spec *spec.Spec
	// Siblings, unless 0, is how many forks are being made at once. They take no more than a share of the room each.
	Siblings int
	Trees    backend.Trees
	// Notice tells the owner of something that is not as asked.
	Notice func(format string, args ...any)
}

// AddTo mounts the layers, and the disk if the spec has one, and adds them to a plan. Call Close even if it fails.
func (d *Disk) AddTo(p *backend.Plan, l Launch) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if p.Snapshots, err = d.mountLayers(d.base.Layers); err == nil && l.Spec.HasDisk() {
		if err = d.open(l); err == nil {
			p.Disk, err = disk.Lasting(d.path).Remount()
		}
	}
	if errors.Is(err, disk.ErrUnsupported) {
		return errdefs.New(errdefs.HostUnsupported, "", "a sandbox cannot be kept, have a disk or start from a snapshot, since %w", err)
	} else if err != nil {
		return err
	}
	trees := p.Snapshots
	if p.Disk != nil {
		trees = append(slices.Clip(trees), p.Disk)
	}
	return l.Trees.MapStored(idmap.IDs{UID: account.StoredID, GID: account.StoredID}, trees...)
}

// open creates or grows the image, reserves its room and mounts it.
func (d *Disk) open(l Launch) error {
	cfg := d.store.host.Config().Disks
	if !cfg.Enabled {
		return fmt.Errorf("%w: the operator has turned them off", disk.ErrUnsupported)
	}
	// A crash may have kept the last run from closing it.
	if err := cmp.Or(disk.Available(), d.close()); err != nil {
		return err
	}
	asked, most, operators := ext4.Fit(int64(l.Spec.DiskBytes)), int64(l.Spec.MaxDiskBytes), int64(cfg.Size) //nolint:gosec // The spec and the config bound them.
	r := disk.Request{
		Caller: d.caller(), Shared: asked == 0, Fixed: asked != 0, Asked: asked, Ceiling: cmp.Or(min(most, operators), most, operators),
		Siblings: int64(l.Siblings), MayExceed: func() bool { return d.store.countOpen(d.owner) == 0 },
	}
	m, err := d.store.host.Pool.Mount(disk.Lasting(d.path), r)
	full, isFull := errors.AsType[*disk.NoRoomError](err)
	if size, _ := disk.Lasting(d.path).Sizes(); isFull && size > 0 && asked > size {
		r.Asked = 0 // It starts at the size that it has.
		m, err = d.store.host.Pool.Mount(disk.Lasting(d.path), r)
		full, isFull = errors.AsType[*disk.NoRoomError](err)
	}
	if isFull {
		return noRoom("spec.disk_bytes", "a disk of "+disk.FormatSize(full.Needed), full.Left)
	} else if err != nil {
		return err
	}
	d.setMount(m.Mount, m.Shared)
	if m.Size < asked || m.Short {
		l.Notice("the sandbox's disk has %s free for now, since room is short in the supervisor's state directory; it gets more when there is, or at a later start", disk.FormatSize(m.Free))
	}
	return prepare(d.mount)
}

// setMount replaces the mount, and returns the old one for the caller to close. The caller holds mu.
func (d *Disk) setMount(mount *os.File, shared *disk.Shared) (old *os.File) {
	d.shared.Swap(shared).Leave()
	d.mountMu.Lock()
	defer d.mountMu.Unlock()
	old, d.mount = d.mount, mount
	return old
}

// Use is [disk.Shared.Use]. It does nothing to a disk that has a size, and d may be nil.
func (d *Disk) Use() (done func()) {
	if d == nil {
		return func() {}
	}
	return d.shared.Load().Use()
}

// Usage is [disk.Usage] for a sandbox that runs. It returns zeros if that has no disk, and d may be nil.
func (d *Disk) Usage() (used, free int64) {
	if d == nil {
		return 0, 0
	}
	d.mountMu.Lock()
	defer d.mountMu.Unlock()
	if d.mount == nil {
		return 0, 0
	}
	return disk.Usage(d.mount)
}

// reserveDir takes up a few blocks and inodes of a disk while the workload runs. They are freed
// for the next mount of an overlay, which would fail on a disk that is full.
const reserveDir = "reserve"

// takeReserve fills reserveDir as far as there is room.
func takeReserve(mount *os.File) {
	const files, bytesEach = 16, 16 << 10
	err := os.Mkdir(disk.Within(mount, reserveDir), 0o700)
	for n := 0; n < files && err == nil; n++ {
		err = os.WriteFile(disk.Within(mount, fmt.Sprint(reserveDir, "/", n)), make([]byte, bytesEach), 0o600)
	}
}

// prepare readies the top of a disk for an overlay.
func prepare(mount *os.File) error {
	if err := os.RemoveAll(disk.Within(mount, reserveDir)); err != nil {
		return err
	}
	upper, work := disk.Within(mount, rootplan.UpperDir), disk.Within(mount, rootplan.WorkDir)
	// The last of these steps says that all are done.
	if _, err := os.Lstat(work); errors.Is(err, fs.ErrNotExist) {
		if err := errors.Join(os.MkdirAll(upper, 0o700), os.Chmod(upper, 0o755), os.Chown(upper, account.StoredID, account.StoredID)); err != nil { //nolint:gosec // It is the sandbox's root.
			return err
		}
		return os.Mkdir(work, 0o700)
	}
	// The kernel would insist on the layer that last lay beneath, which init makes afresh.
	if err := unix.Removexattr(upper, "trusted.overlay.origin"); !errors.Is(err, unix.ENODATA) {
		return os.NewSyscallError("removexattr", err)
	}
	return nil
}

// countOpen returns how many of an owner's disks have their room reserved.
func (s *Store) countOpen(owner uint32) (n int) {
	for _, d := range s.Disks() {
		if d.owner == owner && d.isOpen() {
			n++
		}
	}
	return n
}

func (d *Disk) isOpen() bool { return disk.HasImage(d.path) && !disk.IsShrunk(d.path) }

func (d *Disk) remount() error {
	if d.mount != nil || !d.isOpen() {
		return nil
	}
	mount, err := disk.Lasting(d.path).Remount()
	d.setMount(mount, nil)
	return err
}

// Close makes the sandbox's files durable, and gives back the room that they do not take. None of its processes may be left.
func (d *Disk) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	suspended := d.suspended
	d.suspended = false
	if err := d.close(); err != nil || !suspended {
		return errors.Join(err, memory.Abandon(d.path))
	}
	return errors.Join(memory.Commit(d.path), atomicfile.SyncDir(d.path))
}

func (d *Disk) close() error {
	if err := d.remount(); d.mount == nil {
		return err
	}
	return disk.Lasting(d.path).Shrink(d.setMount(nil, nil))
}

// Remove deletes the directory. It can be repeated, and d may be nil.
func (d *Disk) Remove() error {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.recordMu.Lock()
	defer d.recordMu.Unlock()
	_ = d.setMount(nil, nil).Close() // It may be nil.
	d.removed = true
	if err := d.remove(); err != nil {
		return err
	}
	d.record = nil
	d.store.mu.Lock()
	defer d.store.mu.Unlock()
	delete(d.store.disks, d.ID)
	return nil
}

// UsersOf returns the name, or else the id, of each of an owner's kept sandboxes that has a volume.
func (s *Store) UsersOf(owner uint32, volume string) (names []string) {
	for _, d := range s.Disks() {
		if r, _ := d.Record(); r.Spec.Keep && r.Owner == owner && slices.ContainsFunc(r.Spec.Volumes, func(v spec.VolumeMount) bool { return v.Name == volume }) {
			names = append(names, cmp.Or(r.Spec.Name, d.ID))
		}
	}
	return names
}
