// Package image keeps each caller's unpacked images. It runs in the supervisor,
// as root, and reads nothing that an image holds: that is the job of the helpers
// in packages unpack and layer, which it starts and does not trust.
//
//	v2/<uid>/<hex>/image.json   an image's record, which only root writes
//	v2/<uid>/layers/<hex>/      a layer, which the owner's images share
//	v2/tmp/                     what is being unpacked or removed
//	v1/<uid>/<hex>/             an image of the first format: its record, and its files in rootfs/
//
// An image arrives in its owner's directory, and leaves it, by one rename. Its
// layers arrive before it, and leave after it.
package image

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/atomicfile"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

const (
	format, firstFormat = "v2", "v1"
	recordFile          = "image.json"
	// maxNames bounds a record. The oldest name makes way for a new one.
	maxNames = 32
	// maxImages bounds one owner's records, which no limit on bytes does: an image may be empty.
	maxImages = 1024
)

var digestPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// Record is what is stored about an image.
type Record struct {
	Digest  string    `json:"digest"`
	Names   []Name    `json:"names"`
	Created time.Time `json:"created"`
	Bytes   uint64    `json:"bytes"`
	Entries uint64    `json:"entries"`
	// Notice says what was left out of the image, if anything that matters was.
	Notice string `json:"notice,omitempty"`
	// Layers are lowest first. An image of the first format has none.
	Layers []Layer `json:"layers,omitempty"`
	Config Config  `json:"config,omitzero"`
	// Plain says that the files all belong to the user who pulled the image, since the store could not be id-mapped.
	Plain bool `json:"plain,omitempty"`
}

// Config is the part of an image's config that is kept.
type Config = unpackmsg.Config

// Name is a reference or a path under which an image was last found.
type Name struct {
	Name string `json:"name"`
	// Stamp identifies the state of the archive at that path.
	Stamp string `json:"stamp,omitempty"`
}

// Image is a stored image at one moment.
type Image struct {
	Record
	Owner uint32
	// Used is when it was last pulled or launched.
	Used time.Time
	// Leases counts the leases on it.
	Leases int
	// isFirstFormat says that it lies in the directory firstFormat.
	isFirstFormat bool
}

// Store holds the images of all callers, each apart from the others'.
type Store struct {
	dir string
	// writeFile is atomicfile.Write, except in tests.
	writeFile func(path string, data []byte) error
	// helpers counts the running helpers of each owner.
	helpers quota.Counter
	// mapsIDs is set once the store is known to take id-mapped mounts.
	mapsIDs atomic.Bool

	// mu guards only the map.
	mu      sync.Mutex
	byOwner map[uint32]*ownerImages
}

// ownerImages are one owner's images.
type ownerImages struct {
	// unpacking is a lock that is held while an image is unpacked, so that no image is
	// unpacked twice and the owner's limit holds exactly.
	unpacking chan struct{}
	// mu is held while records are synced to disk, so it is not shared between owners.
	mu     sync.Mutex
	images map[string]*Image
	// pinned are the stored layers that the image being unpacked lies on.
	pinned []Layer
}

// Open reads the store in dir, and removes what a killed supervisor left half done.
func Open(dir string, log *slog.Logger) (*Store, error) {
	s := &Store{dir: dir, writeFile: atomicfile.Write, byOwner: map[uint32]*ownerImages{}}
	if err := errors.Join(os.RemoveAll(filepath.Join(dir, firstFormat, "tmp")), os.RemoveAll(s.tmp()), os.MkdirAll(s.tmp(), 0o700)); err != nil {
		return nil, err
	}
	if err := errors.Join(s.loadAll(firstFormat, log), s.loadAll(format, log)); err != nil {
		return nil, err
	}
	for owner := range s.byOwner {
		if err := s.removeUnusedLayers(owner); err != nil {
			log.Warn("cannot remove the layers that no image uses", "uid", owner, "error", err)
		}
	}
	return s, nil
}

// loadAll reads the records of one format.
func (s *Store) loadAll(version string, log *slog.Logger) error {
	owners, err := os.ReadDir(filepath.Join(s.dir, version))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, owner := range owners {
		uid, err := strconv.ParseUint(owner.Name(), 10, 32)
		if err != nil {
			continue
		}
		entries, err := os.ReadDir(filepath.Join(s.dir, version, owner.Name()))
		if err != nil {
			return err
		}
		own := s.of(uint32(uid))
		for _, entry := range entries {
			if entry.Name() == layersDir {
				continue
			}
			image := &Image{Owner: uint32(uid), Record: Record{Digest: "sha256:" + entry.Name()}, isFirstFormat: version == firstFormat}
			// Without its record it loses its names, but can be listed and pruned.
			if err := s.load(image); err != nil {
				log.Warn("cannot read the record of an image", "path", s.path(image), "error", err)
			}
			own.images[image.Digest] = image
		}
	}
	return nil
}

func (s *Store) tmp() string { return filepath.Join(s.dir, format, "tmp") }

func (s *Store) path(image *Image) string {
	version := format
	if image.isFirstFormat {
		version = firstFormat
	}
	return filepath.Join(s.dir, version, fmt.Sprint(image.Owner), strings.TrimPrefix(image.Digest, "sha256:"))
}

func (s *Store) of(owner uint32) *ownerImages {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byOwner[owner] == nil {
		s.byOwner[owner] = &ownerImages{unpacking: make(chan struct{}, 1), images: map[string]*Image{}}
	}
	return s.byOwner[owner]
}

func (s *Store) load(image *Image) error {
	dir, err := os.Stat(s.path(image))
	if err != nil {
		return err
	}
	image.Used = dir.ModTime()
	text, err := os.ReadFile(filepath.Join(s.path(image), recordFile))
	if err != nil {
		return err
	}
	var record Record
	if err := json.Unmarshal(text, &record); err != nil {
		return err
	}
	record.Digest = image.Digest
	image.Record = record
	return nil
}

func (s *Store) writeRecord(dir string, record Record) error {
	text, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return s.writeFile(filepath.Join(dir, recordFile), text)
}

// Lease keeps an image from being pruned until Release.
type Lease struct {
	Image
	store *Store
	// Release may be called more than once.
	Release func()
}

// lease takes a lease on an image, and marks it as used. The caller holds its owner's mu.
func (s *Store) lease(image *Image) *Lease {
	image.Leases++
	image.Used = time.Now()
	// If it fails, the image only seems older after a restart.
	_ = os.Chtimes(s.path(image), image.Used, image.Used)
	return &Lease{Image: *image, store: s, Release: sync.OnceFunc(func() {
		own := s.of(image.Owner)
		own.mu.Lock()
		defer own.mu.Unlock()
		image.Leases--
	})}
}

// Hold leases an image by its digest. It returns nil if the owner has no such image.
func (s *Store) Hold(owner uint32, digest string) *Lease {
	own := s.of(owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	if image := own.images[digest]; image != nil {
		return s.lease(image)
	}
	return nil
}

// byName leases the image that has name, if one does.
func (s *Store) byName(owner uint32, name Name) *Lease {
	own := s.of(owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	for _, image := range own.images {
		if slices.Contains(image.Names, name) {
			return s.lease(image)
		}
	}
	return nil
}

// byDigest moves name to the image that has digest and leases it, if one does.
func (s *Store) byDigest(owner uint32, digest string, name Name) (*Lease, error) {
	own := s.of(owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	image := own.images[digest]
	if image == nil {
		return nil, nil
	}
	return s.nameAndLease(image, name)
}

// nameAndLease gives an image a name, unless that is empty, and leases it. It takes the name from its
// old image first, so that a crash cannot leave it on two. The caller holds the owner's mu.
func (s *Store) nameAndLease(image *Image, name Name) (*Lease, error) {
	if name == (Name{}) || slices.Contains(image.Names, name) {
		return s.lease(image), nil
	}
	same := func(n Name) bool { return n.Name == name.Name }
	for _, other := range s.of(image.Owner).images {
		if slices.ContainsFunc(other.Names, same) {
			if err := s.rename(other, slices.DeleteFunc(slices.Clone(other.Names), same)); err != nil {
				return nil, err
			}
		}
	}
	kept := image.Names[max(0, len(image.Names)-maxNames+1):]
	if err := s.rename(image, append(slices.Clone(kept), name)); err != nil {
		return nil, err
	}
	return s.lease(image), nil
}

func (s *Store) rename(image *Image, names []Name) error {
	record := image.Record
	record.Names = names
	if err := s.writeRecord(s.path(image), record); err != nil {
		return err
	}
	image.Record = record
	return nil
}

type usage struct{ images, bytes uint64 }

// lockUnpacking waits until the owner unpacks nothing else, and returns what the owner
// stores. It calls waiting if it has to wait.
func (s *Store) lockUnpacking(ctx context.Context, owner uint32, waiting func()) (stored usage, unlock func(), err error) {
	own := s.of(owner)
	select {
	case own.unpacking <- struct{}{}:
	default:
		waiting()
		select {
		case own.unpacking <- struct{}{}:
		case <-ctx.Done():
			return usage{}, nil, context.Cause(ctx)
		}
	}
	own.mu.Lock()
	defer own.mu.Unlock()
	for _, image := range own.images {
		if stored.images++; image.isFirstFormat {
			stored.bytes += image.Bytes
		}
	}
	for _, layer := range own.layers() {
		stored.bytes += layer.Bytes + layer.CopiedBytes
	}
	return stored, func() { <-own.unpacking }, nil
}

// commit moves the directory staged into the store as an image, and leases it. Its layers must be there, and pinned.
func (s *Store) commit(staged string, image *Image, name Name) (*Lease, error) {
	if err := errors.Join(s.writeRecord(staged, image.Record), os.MkdirAll(filepath.Dir(s.path(image)), 0o700)); err != nil {
		return nil, err
	}
	own := s.of(image.Owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	if err := os.Rename(staged, s.path(image)); err != nil {
		return nil, err
	}
	own.images[image.Digest] = image
	return s.nameAndLease(image, name)
}

// List returns the images that viewer may see, oldest first.
func (s *Store) List(viewer caller.Identity) []Image {
	return s.list(func(owner uint32) bool { return viewer.Admin || owner == viewer.UID })
}

// list returns the images of the owners that inScope accepts, oldest first.
func (s *Store) list(inScope func(owner uint32) bool) []Image {
	s.mu.Lock()
	byOwner := maps.Clone(s.byOwner)
	s.mu.Unlock()
	var images []Image
	for owner, own := range byOwner {
		if !inScope(owner) {
			continue
		}
		own.mu.Lock()
		for _, image := range own.images {
			images = append(images, *image)
		}
		own.mu.Unlock()
	}
	slices.SortFunc(images, func(a, b Image) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.Digest, b.Digest)) })
	return images
}
