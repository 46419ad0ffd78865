package kept

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/memory"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/internal/sandbox/state"
)

const (
	// copyingMark is a file beside a disk that may be frozen.
	copyingMark = "copying"
	// maxLayers is how many a snapshot may have. One with more is flattened into an image.
	maxLayers = 16
	// copyOverhead is about what a copy takes beside the files: the journal, the bitmaps and the inodes.
	copyOverhead = 16 << 20
)

// A Snapshot is a sandbox's files at one instant. It never changes: UpdateSnapshot puts another value in its place.
type Snapshot struct {
	SnapshotRecord
	directory
}

// SnapshotRecord is what is stored of a snapshot beside its layers.
type SnapshotRecord struct {
	Version int       `json:"version"`
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	// Source is the name or the id of its sandbox, or the name of the image that it was pulled as.
	Source   string        `json:"source"`
	Base     Base          `json:"base"`
	Metadata spec.Metadata `json:"metadata,omitzero"`
}

type snapshotKey struct {
	owner uint32
	name  string
}

// Owner returns the caller that the snapshot belongs to.
func (s *Snapshot) Owner() uint32 { return s.owner }

// Bytes returns the room that the snapshot's memory and layers take, or with none its image. Others may share some of it.
func (s *Snapshot) Bytes() (total uint64) {
	total = uint64(memory.Bytes(s.path)) //nolint:gosec // It is not negative.
	if s.Base.Layers == 0 {
		return total + s.imageBytes
	}
	for n := range s.Base.Layers {
		if info, err := os.Lstat(s.layer(n)); err == nil {
			total += uint64(info.Sys().(*syscall.Stat_t).Blocks) * 512 //nolint:gosec // It is not negative.
		}
	}
	return total
}

// Resolve returns the snapshot that a spec starts from, or nil, and gives the spec its image.
func (s *Store) Resolve(owner uint32, sp *spec.Spec) (*Snapshot, error) {
	if sp.FromSnapshot == "" {
		return nil, nil
	}
	snapshot, err := s.Snapshot(owner, sp.FromSnapshot)
	if err != nil {
		return nil, err
	}
	switch asked, own := sp.Image, snapshot.Base.Image; {
	case asked == nil || own != nil && *asked == *own:
	case asked.Source != "" || asked.Reference != "":
		return nil, errdefs.New(errdefs.InvalidArgument, spec.ImageField, "a snapshot brings its own root filesystem; leave this out")
	case asked.Root && (own == nil || !own.Root):
		return nil, errdefs.New(errdefs.InvalidArgument, spec.ImageField+".root", "the snapshot %s is of a sandbox that did not have this; leave it out", snapshot.Name)
	}
	// What was kept from the host's kernel stays so, unless the spec says otherwise.
	if sp.Image = clone(snapshot.Base.Image); snapshot.Base.GVisor {
		sp.Isolation = cmp.Or(sp.Isolation, spec.GVisor)
	}
	return snapshot, nil
}

// Discard deletes a snapshot that has no name.
func (s *Snapshot) Discard() {
	if err := s.remove(); err != nil {
		s.store.host.Log.Error("cannot remove a snapshot's files; the next start tries again", "dir", s.path, "error", err)
	}
}

func (s *Store) loadSnapshot(dir directory) error {
	snapshot := &Snapshot{directory: dir}
	if err := dir.read(&snapshot.SnapshotRecord, &snapshot.Version); err != nil {
		return err
	}
	s.settle(snapshotKey{dir.owner, snapshot.Name}, snapshot)
	return snapshot.hold(snapshot.Base.Digest)
}

func notFound(name string) error {
	return errdefs.New(errdefs.SnapshotNotFound, "", "there is no snapshot %.80q; %w lists those that there are", name, advice.Call("ListSnapshots", ""))
}

// Snapshot returns one of an owner's snapshots.
func (s *Store) Snapshot(owner uint32, name string) (*Snapshot, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if snapshot := s.snapshots[snapshotKey{owner, name}]; snapshot != nil {
		return snapshot, nil
	}
	return nil, notFound(name)
}

// Snapshots returns one owner's snapshots, or with nil everybody's, by owner and name. Each has all of labels.
func (s *Store) Snapshots(owner *uint32, labels map[string]string) (list []*Snapshot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key, snapshot := range s.snapshots {
		if snapshot != nil && (owner == nil || key.owner == *owner) && spec.HasLabels(snapshot.Metadata.Labels, labels) {
			list = append(list, snapshot)
		}
	}
	slices.SortFunc(list, func(a, b *Snapshot) int { return cmp.Or(cmp.Compare(a.owner, b.owner), cmp.Compare(a.Name, b.Name)) })
	return list
}

// UpdateSnapshot changes a snapshot's labels and annotations.
func (s *Store) UpdateSnapshot(owner uint32, name string, change spec.MetadataChange) (*Snapshot, error) {
	s.updating.Lock()
	defer s.updating.Unlock()
	old, err := s.Snapshot(owner, name)
	if err != nil {
		return nil, err
	}
	next := *old
	if next.Metadata, err = change.Apply(old.Metadata, "metadata."); err != nil {
		return nil, err
	} else if err := state.CommitAgain(next.path, next.SnapshotRecord); err != nil {
		return nil, fmt.Errorf("save the record of snapshot %s: %w", name, err)
	}
	s.settle(snapshotKey{owner, name}, &next)
	return &next, nil
}

// RemoveSnapshot deletes a snapshot. What was made from it is unharmed.
func (s *Store) RemoveSnapshot(owner uint32, name string) error {
	s.updating.Lock()
	s.mu.Lock()
	key := snapshotKey{owner, name}
	snapshot := s.snapshots[key]
	if snapshot != nil {
		s.snapshots[key] = nil
	}
	s.mu.Unlock()
	s.updating.Unlock()
	if snapshot == nil {
		return notFound(name)
	}
	err := snapshot.remove()
	if err == nil {
		snapshot = nil
	}
	s.settle(key, snapshot)
	return err
}

// settle ends the making or the removal of a snapshot. With nil, its name is free again.
func (s *Store) settle(key snapshotKey, snapshot *Snapshot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.snapshots[key] = snapshot; snapshot == nil {
		delete(s.snapshots, key)
	} else {
		snapshot.setTenant(snapshot.Metadata.Labels)
	}
}

// name claims a name, calls build, and stores the snapshot that it returns under that name, with a change to its metadata.
func (s *Store) name(owner uint32, name string, change spec.MetadataChange, build func() (*Snapshot, error)) (snapshot *Snapshot, err error) {
	var problems errdefs.Problems
	if spec.CheckName(&problems, "name", name); len(problems) > 0 {
		return nil, problems
	} else if s.host.Transient {
		return nil, errdefs.New(errdefs.HostUnsupported, "", "a standalone supervisor keeps nothing after its run; use one that is installed")
	}
	key := snapshotKey{owner, name}
	s.mu.Lock()
	_, taken := s.snapshots[key]
	if !taken {
		s.snapshots[key] = nil
	}
	s.mu.Unlock()
	if taken {
		return nil, errdefs.New(errdefs.AlreadyExists, "name", "there is a snapshot %s already, and a snapshot never changes; choose another name, or remove it with %w", name, advice.Call("RemoveSnapshot", ""))
	}
	defer func() { s.settle(key, snapshot) }()
	if snapshot, err = build(); err != nil {
		return nil, err
	}
	snapshot.Name = name
	if snapshot.Metadata, err = change.Apply(snapshot.Metadata, "metadata."); err == nil {
		err = fault.Run("snapshot", []fault.Step{{Name: "write the record", Do: func() error {
			if err := memory.Sync(snapshot.path); err != nil {
				return err
			}
			return snapshot.commit(snapshot.SnapshotRecord)
		}}})
	}
	if err != nil {
		snapshot.Discard()
		return nil, err
	}
	return snapshot, nil
}

// newSnapshot returns a snapshot with no name, once fill has given it its base.
func (s *Store) newSnapshot(owner uint32, source string, fill func(*Snapshot) error) (*Snapshot, error) {
	dir, err := s.begin(owner, snapshotPrefix+rand.Text())
	snapshot := &Snapshot{SnapshotRecord{Version: version, Source: source, Created: time.Now().UTC()}, dir}
	if err == nil {
		err = fill(snapshot)
	}
	if err != nil {
		snapshot.Discard()
		return nil, err
	}
	return snapshot, nil
}

// Save is Copy for a snapshot that is stored under a name.
func (d *Disk) Save(ctx context.Context, owner caller.Identity, source, name string, metadata spec.Metadata, contents Contents) (*Snapshot, error) {
	var problems errdefs.Problems
	if metadata.Check(&problems, ""); len(problems) > 0 {
		return nil, problems
	}
	return d.store.name(d.owner, name, spec.MetadataChange{Metadata: metadata}, func() (*Snapshot, error) { return d.Copy(ctx, owner, source, contents) })
}

// Copy returns a snapshot of the sandbox's files, which has no name and needs Discard. source names the sandbox.
func (d *Disk) Copy(ctx context.Context, owner caller.Identity, source string, contents Contents) (*Snapshot, error) {
	slot, err := d.store.copies.Wait(ctx, quota.Request{UID: d.owner, Limit: 1})
	if err != nil {
		return nil, err
	}
	defer slot.Release()
	snapshot, err := d.store.newSnapshot(d.owner, source, func(s *Snapshot) error {
		s.tenant.Store(d.tenantName())
		return fault.Run("snapshot", []fault.Step{
			{Name: "copy the disk", Do: func() error { return d.copyTo(ctx, s, contents) }},
			{Name: "make the copy a layer", Do: func() error { return s.seal(ctx) }},
		})
	})
	if err != nil || snapshot.Base.Layers <= maxLayers {
		return snapshot, err
	}
	defer snapshot.Discard()
	return snapshot.flatten(ctx, owner)
}

// copyTo gives a snapshot the disk's base, and a copy of the disk as its top layer.
func (d *Disk) copyTo(ctx context.Context, s *Snapshot, contents Contents) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.removed {
		return errdefs.New(errdefs.SandboxNotRunning, "", "sandbox %s has ended, and its disk is gone", d.ID)
	}
	used, _ := d.Usage()
	if d.mount == nil {
		_, used = disk.Lasting(d.path).Sizes()
	}
	left, err := d.store.host.Pool.Room(d.path, d.caller(), used+used/4+copyOverhead)
	defer d.shared.Load().Copying()()
	if err == nil && d.mount == nil {
		err = d.close() // A crash may have left its journal to be replayed.
	}
	if err = cmp.Or(err, s.share(&d.directory, d.base)); err != nil {
		return err
	}
	mark := filepath.Join(d.path, copyingMark)
	if err := os.WriteFile(mark, nil, 0o600); err != nil {
		return err
	}
	defer os.Remove(mark)
	s.Base = d.base
	s.Base.Layers++
	r, _ := d.Record()
	s.Base.GVisor = r.Spec.Isolation == spec.GVisor
	atInstant := func() (taken int64, _ error) { return 0, nil }
	switch {
	case contents.FilesOnly:
	case d.mount == nil:
		if err := memory.Share(d.path, s.path); err != nil {
			return err
		}
	case contents.Running != nil:
		proceed := func() {}
		// Nothing more of the copy depends on the parent.
		defer func() { go proceed() }()
		atInstant = func() (int64, error) {
			goOn, err := s.saveMemory(ctx, d.ID, contents.Running)
			if errdefs.ReasonOf(err) == errdefs.MemoryUnusable {
				return 0, errdefs.New(errdefs.MemoryUnusable, "", "the sandbox's memory cannot be saved: %w; to copy its files alone, use %w", err, advice.Field("files_only", ""))
			} else if err != nil {
				return 0, err
			}
			proceed, err = goOn, memory.Commit(s.path)
			return memory.Bytes(s.path), err
		}
	}
	err = disk.Lasting(d.path).CopyTo(ctx, s.layer(d.base.Layers), d.mount, left, atInstant)
	if errors.Is(err, disk.ErrNoRoom) || errors.Is(err, unix.ENOSPC) {
		return noRoom("", fmt.Sprint("a copy of the disk of sandbox ", d.ID), left)
	}
	return err
}
