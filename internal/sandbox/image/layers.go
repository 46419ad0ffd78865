package image

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	layersDir = "layers"
	// maxLayers bounds an image's stored layers, of which the last takes in all that follow. A launch
	// passes up to two descriptors for each in one message, and a lookup may visit each.
	maxLayers = 32
)

// Layer is a directory that overlayfs can stack.
type Layer struct {
	// ID stands for its content and that of the layers below, on which the directory depends.
	ID      string `json:"id"`
	Bytes   uint64 `json:"bytes"`
	Entries uint64 `json:"entries"`
	// CopiedBytes is the size of its unpackmsg.PlainDir, and 0 if that is empty.
	CopiedBytes uint64 `json:"copied_bytes,omitempty"`
	// LostXattrs counts the extended attributes that the filesystem did not take.
	LostXattrs uint64 `json:"lost_xattrs,omitempty"`
}

// layerIDs returns the ids of the stored layers for tar streams that have these digests.
// Layers that start from different seeds are never shared.
func layerIDs(seed string, streams []string) (ids []string) {
	for n, digest := range streams {
		seed = fmt.Sprintf("%x", sha256.Sum256([]byte(seed+" "+digest)))
		if n < maxLayers-1 || n == len(streams)-1 {
			ids = append(ids, seed)
		}
	}
	return ids
}

func (s *Store) layerPath(owner uint32, id string) string {
	return filepath.Join(s.dir, format, fmt.Sprint(owner), layersDir, id)
}

// isDamaged reports whether the image's record could not be read, so that its layers are unknown.
func (i *Image) isDamaged() bool { return !i.isFirstFormat && len(i.Layers) == 0 }

// layers returns the layers in use, by id. The caller holds mu.
func (o *ownerImages) layers() map[string]Layer {
	used := map[string]Layer{}
	for _, layer := range o.pinned {
		used[layer.ID] = layer
	}
	for _, image := range o.images {
		for _, layer := range image.Layers {
			used[layer.ID] = layer
		}
	}
	return used
}

// pinStored returns the first of the layers with these ids, as far as the owner has them. They
// are not removed until unpin. The caller holds the owner's unpacking lock.
func (s *Store) pinStored(owner uint32, ids []string) (found []Layer) {
	own := s.of(owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	stored := own.layers()
	for _, id := range ids {
		if layer, ok := stored[id]; ok {
			found = append(found, layer)
		} else {
			break
		}
	}
	own.pinned = found
	return found[:len(found):len(found)]
}

// addLayer moves the directory staged into the store, and pins it.
func (s *Store) addLayer(owner uint32, staged string, layer Layer) error {
	own, path := s.of(owner), s.layerPath(owner, layer.ID)
	own.mu.Lock()
	defer own.mu.Unlock()
	own.pinned = append(own.pinned, layer)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	// If it is there, it is that of an image whose record is damaged, and has the same files.
	if err := os.Rename(staged, path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// unpin undoes pinStored and addLayer.
func (s *Store) unpin(owner uint32) error {
	own := s.of(owner)
	own.mu.Lock()
	own.pinned = nil
	own.mu.Unlock()
	return s.removeUnusedLayers(owner)
}

// removeUnusedLayers deletes those of an owner's layers that are in no image and not pinned.
func (s *Store) removeUnusedLayers(owner uint32) error {
	trash, err := s.moveOutLayers(owner)
	for _, dir := range trash {
		err = errors.Join(err, os.RemoveAll(dir))
	}
	return err
}

func (s *Store) moveOutLayers(owner uint32) (trash []string, _ error) {
	own, dir := s.of(owner), s.layerPath(owner, "")
	own.mu.Lock()
	defer own.mu.Unlock()
	for _, image := range own.images {
		// A running sandbox may be using its layers.
		if image.isDamaged() {
			return nil, nil
		}
	}
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	used := own.layers()
	for _, entry := range entries {
		if _, ok := used[entry.Name()]; !ok {
			trash = append(trash, filepath.Join(s.tmp(), rand.Text()))
			err = errors.Join(err, os.Rename(filepath.Join(dir, entry.Name()), trash[len(trash)-1]))
		}
	}
	if len(used) == 0 && err == nil {
		err = os.Remove(dir)
	}
	return trash, err
}
