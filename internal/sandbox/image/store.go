// Package image keeps each caller's unpacked images. It runs in the supervisor,
// as root, and reads nothing that an image holds: that is the job of the helper
// in package unpack, which it starts and does not trust.
//
//	v1/<uid>/<hex>/rootfs/      an image's files, as the helper wrote them
//	v1/<uid>/<hex>/image.json   its record, which only root writes
//	v1/tmp/                     what is being unpacked or removed
//
// An image arrives in its owner's directory, and leaves it, by one rename.
package image

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	format     = "v1"
	recordFile = "image.json"
	filesDir   = "rootfs"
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
}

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
	// Leases counts the holds on it.
	Leases int
}

// Store holds the images of all callers, each apart from the others'.
type Store struct {
	dir string

	// mu guards only the map.
	mu      sync.Mutex
	shelves map[uint32]*shelf
}

// shelf is one owner's images.
type shelf struct {
	// turn is held while an image is unpacked. One at a time, no image is
	// unpacked twice and the owner's limit holds exactly.
	turn chan struct{}
	// mu is held while records are synced to disk, so it is not shared between owners.
	mu     sync.Mutex
	images map[string]*Image
}

// Open reads the store in dir, and removes what a killed supervisor left half done.
func Open(dir string, log *slog.Logger) (*Store, error) {
	s := &Store{dir: filepath.Join(dir, format), shelves: map[uint32]*shelf{}}
	if err := errors.Join(os.RemoveAll(s.tmp()), os.MkdirAll(s.tmp(), 0o700)); err != nil {
		return nil, err
	}
	owners, err := os.ReadDir(s.dir)
	if err != nil {
		return nil, err
	}
	for _, owner := range owners {
		uid, err := strconv.ParseUint(owner.Name(), 10, 32)
		if err != nil {
			continue
		}
		entries, err := os.ReadDir(filepath.Join(s.dir, owner.Name()))
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			image := &Image{Owner: uint32(uid), Record: Record{Digest: "sha256:" + entry.Name()}}
			// Without its record it loses its names, but can be listed and pruned.
			if err := s.load(image); err != nil {
				log.Warn("cannot read the record of an image", "path", s.path(image), "error", err)
			}
			s.shelf(image.Owner).images[image.Digest] = image
		}
	}
	return s, nil
}

func (s *Store) tmp() string { return filepath.Join(s.dir, "tmp") }

func (s *Store) path(image *Image) string {
	return filepath.Join(s.dir, fmt.Sprint(image.Owner), strings.TrimPrefix(image.Digest, "sha256:"))
}

func (s *Store) shelf(owner uint32) *shelf {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shelves[owner] == nil {
		s.shelves[owner] = &shelf{turn: make(chan struct{}, 1), images: map[string]*Image{}}
	}
	return s.shelves[owner]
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

func writeRecord(dir string, record Record) error {
	text, err := json.Marshal(record)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(filepath.Join(dir, recordFile+".new"), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), filepath.Join(dir, recordFile))
}

// Lease keeps an image from being pruned until Release.
type Lease struct {
	Image
	// Dir holds the image's files.
	Dir string
	// Release may be called more than once.
	Release func()
}

// lease needs the shelf's mu held.
func (s *Store) lease(image *Image) *Lease {
	image.Leases++
	image.Used = time.Now()
	// If it fails, the image only seems older after a restart.
	_ = os.Chtimes(s.path(image), image.Used, image.Used)
	return &Lease{Image: *image, Dir: filepath.Join(s.path(image), filesDir), Release: sync.OnceFunc(func() {
		own := s.shelf(image.Owner)
		own.mu.Lock()
		defer own.mu.Unlock()
		image.Leases--
	})}
}

// byName leases the image that has name, if one does.
func (s *Store) byName(owner uint32, name Name) *Lease {
	own := s.shelf(owner)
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
	own := s.shelf(owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	image := own.images[digest]
	if image == nil {
		return nil, nil
	}
	return s.nameAndLease(image, name)
}

// nameAndLease needs the shelf's mu held. The name is taken from its old image
// first, so that a crash cannot leave it on two.
func (s *Store) nameAndLease(image *Image, name Name) (*Lease, error) {
	if slices.Contains(image.Names, name) {
		return s.lease(image), nil
	}
	same := func(n Name) bool { return n.Name == name.Name }
	for _, other := range s.shelf(image.Owner).images {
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
	if err := writeRecord(s.path(image), record); err != nil {
		return err
	}
	image.Record = record
	return nil
}

type usage struct{ images, bytes uint64 }

// takeTurn waits until the owner unpacks nothing else, and returns what it
// stores. waiting is called if that is not at once.
func (s *Store) takeTurn(ctx context.Context, owner uint32, waiting func()) (stored usage, done func(), err error) {
	own := s.shelf(owner)
	select {
	case own.turn <- struct{}{}:
	default:
		waiting()
		select {
		case own.turn <- struct{}{}:
		case <-ctx.Done():
			return usage{}, nil, context.Cause(ctx)
		}
	}
	own.mu.Lock()
	defer own.mu.Unlock()
	for _, image := range own.images {
		stored.images++
		stored.bytes += image.Bytes
	}
	return stored, func() { <-own.turn }, nil
}

// commit makes the directory staged an image.
func (s *Store) commit(staged string, image *Image, name Name) (*Lease, error) {
	if err := errors.Join(writeRecord(staged, image.Record), os.MkdirAll(filepath.Dir(s.path(image)), 0o700)); err != nil {
		return nil, err
	}
	own := s.shelf(image.Owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	if err := os.Rename(staged, s.path(image)); err != nil {
		return nil, err
	}
	own.images[image.Digest] = image
	return s.nameAndLease(image, name)
}

// List returns the images of the owners that inScope accepts, oldest first.
func (s *Store) List(inScope func(owner uint32) bool) []Image {
	s.mu.Lock()
	shelves := maps.Clone(s.shelves)
	s.mu.Unlock()
	var images []Image
	for owner, own := range shelves {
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

// Prune removes those of the listed images that nobody holds, and returns them.
func (s *Store) Prune(listed []Image) (removed []Image, err error) {
	for _, image := range listed {
		trash := filepath.Join(s.tmp(), rand.Text())
		taken, err := s.withdraw(image, trash)
		if taken {
			removed, err = append(removed, image), os.RemoveAll(trash)
		}
		if err != nil {
			return removed, fmt.Errorf("remove %s: %w", image.Digest, err)
		}
	}
	return removed, nil
}

func (s *Store) withdraw(listed Image, trash string) (bool, error) {
	own := s.shelf(listed.Owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	if image := own.images[listed.Digest]; image == nil || image.Leases > 0 {
		return false, nil
	}
	if err := os.Rename(s.path(&listed), trash); err != nil {
		return false, err
	}
	delete(own.images, listed.Digest)
	return true, nil
}
