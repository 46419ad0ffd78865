package kept

import (
	"context"
	"fmt"
	"strings"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/image"
	"github.com/cordon/cordon/internal/sandbox/memory"
)

// In a registry, a snapshot is an image of one layer with these labels.
const (
	versionLabel = image.SnapshotLabel
	// rootLabel says what the layer holds, and has one of the values below.
	rootLabel = "cordon.snapshot.root"
	// These are followed by the key of one of the snapshot's own labels or annotations.
	labelPrefix, annotationPrefix = "cordon.snapshot.label.", "cordon.snapshot.annotation."

	privateDirs = "host"
	plainImage  = "image"
	rootImage   = "image-with-users"
)

// withTree calls use with all the snapshot's files, and the config that describes them.
func (s *Snapshot) withTree(use func(image.Tree) error) error {
	// The overlay does not keep the image's files from being pruned.
	held := directory{store: s.store, holder: &holder{owner: s.owner}}
	if err := held.hold(s.Base.Digest); err != nil {
		return err
	}
	var tree image.Tree
	if held.lease != nil {
		defer held.lease.Release()
		tree.Config = held.lease.Config
	}
	kind := privateDirs
	if s.Base.Image != nil {
		if kind = plainImage; s.Base.Image.Root {
			kind = rootImage
		}
	}
	tree.Config.Labels = map[string]string{versionLabel: fmt.Sprint(version), rootLabel: kind}
	for prefix, values := range map[string]map[string]string{labelPrefix: s.Metadata.Labels, annotationPrefix: s.Metadata.Annotations} {
		for key, value := range values {
			tree.Config.Labels[prefix+key] = value
		}
	}
	var err error
	if tree.Dir, err = s.tree(); err != nil {
		return err
	}
	defer tree.Dir.Close()
	return use(tree)
}

// Push writes the snapshot to a registry, and returns a reference to it by digest.
func (s *Snapshot) Push(ctx context.Context, owner caller.Identity, to image.Destination) (pushed string, err error) {
	host := s.store.host
	err = s.withTree(func(tree image.Tree) (err error) {
		tree.Field = "reference"
		pushed, err = host.Images.Push(ctx, host.Config(), owner, tree, to, host.PlaceHelper)
		return err
	})
	return pushed, err
}

// flatten returns a snapshot with the same files, all of which are in an image.
func (s *Snapshot) flatten(ctx context.Context, owner caller.Identity) (*Snapshot, error) {
	host := s.store.host
	return s.store.newSnapshot(s.owner, s.Source, func(flat *Snapshot) error {
		return s.withTree(func(tree image.Tree) (err error) {
			if flat.lease, err = host.Images.Import(ctx, host.Config(), owner, tree, host.PlaceHelper); err == nil {
				flat.Base, flat.imageBytes = Base{Image: s.Base.Image, Digest: flat.lease.Digest, GVisor: s.Base.GVisor}, flat.lease.Bytes
				err = memory.Share(s.path, flat.path)
			}
			return err
		})
	})
}

// Import makes a snapshot of one of the owner's images, which Push has made.
func (s *Store) Import(owner uint32, digest, name string, change spec.MetadataChange) (*Snapshot, error) {
	return s.name(owner, name, change, func() (*Snapshot, error) {
		return s.newSnapshot(owner, digest, func(snapshot *Snapshot) error {
			if digest == "" {
				return errdefs.New(errdefs.InvalidArgument, "digest", "give that of an image which %w has returned", advice.Call("PullImage", ""))
			} else if err := snapshot.hold(digest); err != nil {
				return err
			}
			if names := snapshot.lease.Names; len(names) > 0 {
				snapshot.Source = names[len(names)-1].Name
			}
			labels := snapshot.lease.Config.Labels
			snapshot.Base.Digest, snapshot.Metadata = digest, spec.Metadata{Labels: beneath(labels, labelPrefix), Annotations: beneath(labels, annotationPrefix)}
			switch kind := labels[rootLabel]; {
			case labels[versionLabel] == "":
				return errdefs.New(errdefs.InvalidArgument, "", "%s is an image, and no snapshot; launch from it with %w", snapshot.Source, advice.Field("image", ""))
			case labels[versionLabel] != fmt.Sprint(version) || kind != privateDirs && kind != plainImage && kind != rootImage:
				return errdefs.New(errdefs.HostUnsupported, "", "%s is a snapshot of version %.20q, and this supervisor knows only %d", snapshot.Source, labels[versionLabel], version)
			case kind != privateDirs:
				snapshot.Base.Image = &spec.Image{Reference: snapshot.Source, Root: kind == rootImage}
			}
			return nil
		})
	})
}

// beneath returns the labels whose keys begin with prefix, without it.
func beneath(labels map[string]string, prefix string) map[string]string {
	found := map[string]string{}
	for key, value := range labels {
		if rest, ok := strings.CutPrefix(key, prefix); ok {
			found[rest] = value
		}
	}
	return found
}
