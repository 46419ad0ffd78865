package store

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// The tags in a key's repository. The 1 is the format's version.
const (
	// snapshotTag is followed by a snapshot's name, and is that snapshot.
	snapshotTag = "snapshot1-"
	// deletedTag is followed by a snapshot's name, and tells the nodes to drop their copies.
	deletedTag = "deleted1-"
	// refTag is followed by hashes of a template's id and of a ref, and is a pointer.
	refTag = "ref1-"

	pointerAnnotation = "cordon-api/ref"
)

// pointer says what a ref stands for. It is an annotation on an image that has no files.
type pointer struct {
	Ref string `json:"ref,omitzero"`
	// Snapshot is empty once the ref is deleted. Digest is that of its manifest.
	Snapshot string `json:"snapshot,omitzero"`
	Digest   string `json:"digest,omitzero"`
}

// isBuildID reports whether the ref is the snapshot's own id, and so no tag.
func (p pointer) isBuildID() bool {
	_, tag, _ := strings.Cut(p.Ref, ":")
	return strings.HasSuffix(p.Snapshot, "-"+tag)
}

// repository is one key's.
type repository struct {
	name.Repository
	puller *remote.Puller
	pusher *remote.Pusher
}

// A ref may be longer than a registry's tag, so the tags have hashes.
func templatePrefix(ref string) string {
	template, _, _ := strings.Cut(ref, ":")
	return fmt.Sprintf("%s%.8x-", refTag, sha256.Sum256([]byte(template)))
}

func (r *repository) tagOf(ref string) name.Tag {
	return r.Tag(fmt.Sprintf("%s%.16x", templatePrefix(ref), sha256.Sum256([]byte(ref))))
}

func isAbsent(err error) bool {
	failure, ok := errors.AsType[*transport.Error](err)
	return ok && failure.StatusCode == http.StatusNotFound
}

// read returns the pointer at a tag, or fs.ErrNotExist.
func (r *repository) read(ctx context.Context, tag name.Tag) (p pointer, _ error) {
	found, err := r.puller.Get(ctx, tag)
	if isAbsent(err) {
		return p, fs.ErrNotExist
	} else if err != nil {
		return p, err
	}
	var manifest v1.Manifest
	if err = json.Unmarshal(found.Manifest, &manifest); err == nil {
		err = json.Unmarshal([]byte(manifest.Annotations[pointerAnnotation]), &p)
	}
	if err != nil {
		return p, fmt.Errorf("%s is not one of cordon-api's: %w", tag, err)
	} else if p.Snapshot == "" {
		return p, fs.ErrNotExist
	}
	return p, nil
}

// write puts a pointer at a tag, and returns its manifest's digest.
func (r *repository) write(ctx context.Context, tag name.Tag, p pointer) (name.Digest, error) {
	text, _ := json.Marshal(p) // It has only strings.
	// Some registries refuse an image with no layer, so it has an empty archive.
	const emptyArchive = 1024
	image, err := mutate.AppendLayers(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON),
		static.NewLayer(make([]byte, emptyArchive), types.OCIUncompressedLayer))
	if err != nil {
		return name.Digest{}, err
	}
	image = mutate.Annotations(image, map[string]string{pointerAnnotation: string(text)}).(v1.Image)
	digest, err := image.Digest()
	if err != nil {
		return name.Digest{}, err
	}
	return r.Digest(digest.String()), r.pusher.Push(ctx, tag, image)
}

// erase deletes a ref. Not every registry deletes anything, so it is first overwritten.
func (r *repository) erase(ctx context.Context, ref string) error {
	digest, err := r.write(ctx, r.tagOf(ref), pointer{Ref: ref})
	if err == nil {
		_ = r.pusher.Delete(ctx, digest)
	}
	return err
}

// tags returns what follows prefix in each tag that has it.
func (r *repository) tags(ctx context.Context, prefix string) (rests []string, _ error) {
	all, err := r.puller.List(ctx, r.Repository)
	if isAbsent(err) {
		return nil, nil
	}
	for _, tag := range all {
		if rest, ok := strings.CutPrefix(tag, prefix); ok {
			rests = append(rests, rest)
		}
	}
	return rests, err
}

// siblings returns the pointers of the template that a ref belongs to.
func (r *repository) siblings(ctx context.Context, ref string) (pointers []pointer, _ error) {
	prefix := templatePrefix(ref)
	hashes, err := r.tags(ctx, prefix)
	if err != nil {
		return nil, err
	}
	for _, hash := range hashes {
		if p, err := r.read(ctx, r.Tag(prefix+hash)); err == nil {
			pointers = append(pointers, p)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return pointers, nil
}

// collect deletes the snapshot that a pointer led to, with the refs that still do, unless keeps is true of one of those.
func (r *repository) collect(ctx context.Context, old pointer, keeps func(pointer) bool) error {
	siblings, err := r.siblings(ctx, old.Ref)
	if err != nil {
		return err
	}
	var left []string
	for _, p := range siblings {
		if p.Snapshot == old.Snapshot && keeps(p) {
			return nil
		} else if p.Snapshot == old.Snapshot {
			left = append(left, p.Ref)
		}
	}
	for _, ref := range left {
		if err := r.erase(ctx, ref); err != nil {
			return err
		}
	}
	if _, err := r.write(ctx, r.Tag(deletedTag+old.Snapshot), pointer{}); err != nil {
		return err
	}
	if err := r.pusher.Delete(ctx, r.Digest(old.Digest)); err != nil && !isAbsent(err) {
		return fmt.Errorf("%s stays in the registry: %w", r.Tag(snapshotTag+old.Snapshot), err)
	}
	return nil
}
