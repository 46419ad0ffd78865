// Package template says what a key's template names stand for, and keeps its builds and snapshots. Each of
// those is one of the supervisor's snapshots, with its owner in a label and the rest in an annotation. It needs no privilege.
package template

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

// Shared is where the nodes of a fleet keep their builds. With it, a node's snapshots are a cache.
// key is a key's id, and a ref is a template's id without a node's tag, a colon, and a tag or a build's id.
type Shared interface {
	// Put stores the supervisor's snapshot, unless it has, and points each ref at it.
	Put(ctx context.Context, key string, refs []string, snapshot string) error
	// Get returns the name of the snapshot that ref points at, once this node has it, or fs.ErrNotExist.
	Get(ctx context.Context, key, ref string) (snapshot string, _ error)
	// List returns the refs that start with prefix.
	List(ctx context.Context, key, prefix string) ([]string, error)
	// Delete removes those of the refs that exist.
	Delete(ctx context.Context, key string, refs []string) error
	// Sweep drops this node's copies of the builds that any node has deleted or replaced.
	Sweep(ctx context.Context, key string) error
}

// Catalog is the templates of one node. Its exported fields are set before its first use.
type Catalog struct {
	Node *node.Node
	// BaseImage, unless empty, is base for the keys that name no other.
	BaseImage string
	// Dir and Private are as in base.Prepare.
	Dir     string
	Private []string
	// Shared is nil outside a fleet.
	Shared Shared

	baseMu   sync.Mutex
	baseSpec *cordonv1.Spec

	// mu is held while tags are read and changed, and guards saving.
	mu sync.Mutex
	// saving has the ids of the builds that are being saved, by key id.
	saving map[string][]string
}

func notFound(name string) error {
	return web.Errorf(http.StatusNotFound, "there is no template or snapshot %.200q", name)
}

// local returns the published builds that this node has of one of a key's templates, or with an empty id of all.
func (c *Catalog) local(ctx context.Context, key *keys.Key, id string) (builds []*Build, _ error) {
	labels := map[string]string{node.OwnerLabel: key.ID}
	if id != "" {
		labels[idLabel] = id
	}
	snapshots, err := c.Node.Client.Snapshots(ctx, &cordonv1.ListSnapshotsRequest{Labels: labels})
	for _, snapshot := range snapshots {
		if snapshot.GetLabels()[idLabel] == "" {
			continue
		}
		b, err := decode(snapshot)
		if err != nil {
			return nil, err
		}
		builds = append(builds, b)
	}
	return builds, err
}

// Find returns the build that a key means by a name or an id, with or without a tag.
func (c *Catalog) Find(ctx context.Context, key *keys.Key, name string) (*Build, error) {
	r := parseRef(key, name)
	id, tag := r.id(key), r.tagOrDefault()
	if c.Shared != nil {
		snapshot, err := c.Shared.Get(ctx, key.ID, id+":"+tag)
		if errors.Is(err, fs.ErrNotExist) {
			return nil, notFound(name)
		} else if err != nil {
			return nil, err
		}
		tag = strings.TrimPrefix(snapshot, snapshotPrefix)
	}
	builds, err := c.local(ctx, key, id)
	if found := holder(builds, tag); found != nil || err != nil {
		return found, err
	}
	return nil, notFound(name)
}

// refs returns the tags and the builds' ids that a template has.
func (c *Catalog) refs(ctx context.Context, key *keys.Key, id string) (refs []string, err error) {
	if c.Shared != nil {
		refs, err = c.Shared.List(ctx, key.ID, id+":")
		for i := range refs {
			refs[i] = strings.TrimPrefix(refs[i], id+":")
		}
	} else {
		var builds []*Build
		builds, err = c.local(ctx, key, id)
		for _, b := range builds {
			refs = append(append(refs, b.BuildID), b.tagNames()...)
		}
	}
	slices.Sort(refs)
	return slices.Compact(refs), err
}

func qualified(id string, tags ...string) (refs []string) {
	for _, tag := range tags {
		refs = append(refs, id+":"+tag)
	}
	return refs
}

// CheckRoom fails if the key's quota has no room for a build. One that replaces another always fits.
func (c *Catalog) CheckRoom(ctx context.Context, key *keys.Key, target Target) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.checkRoom(ctx, key, target)
}

func (c *Catalog) checkRoom(ctx context.Context, key *keys.Key, target Target) error {
	snapshots, err := c.Node.Client.Snapshots(ctx, &cordonv1.ListSnapshotsRequest{Labels: map[string]string{node.OwnerLabel: key.ID}})
	if err != nil {
		return err
	}
	used := len(c.saving[key.ID])
	for _, snapshot := range snapshots {
		b, err := decode(snapshot)
		if err != nil || !slices.Contains(c.saving[key.ID], b.BuildID) && !b.replacedBy(target) {
			used++
		}
	}
	if used >= key.Snapshots {
		return web.Errorf(http.StatusTooManyRequests, "this key may have %d snapshots and builds of templates (snapshots); delete one", key.Snapshots)
	}
	return nil
}

// replacedBy reports whether a new build would take all of b's tags.
func (b *Build) replacedBy(target Target) bool {
	kept := slices.DeleteFunc(b.tagNames(), func(tag string) bool { return slices.Contains(target.Tags, tag) })
	return b.snapshot.GetLabels()[idLabel] == target.ID[:node.IDLength] && len(b.Tags) > 0 && len(kept) == 0
}

// Save takes a snapshot of a sandbox, which no name leads to until it is published. record has
// the build's id, and what its sandboxes need. The caller calls Publish or Discard.
func (c *Catalog) Save(ctx context.Context, key *keys.Key, sandbox *node.Sandbox, target Target, record Record, filesOnly bool) (*Build, error) {
	release, err := c.reserve(ctx, key, target, record.BuildID)
	if err != nil {
		return nil, err
	}
	defer release()
	record.Version, record.TemplateID, record.Name, record.Created = recordVersion, target.ID, target.Name, time.Now()
	record.HostPrograms = len(sandbox.Info.GetSpec().GetMounts()) > 0
	// A call that was cut off could leave a snapshot that nobody discards.
	snapshot, err := sandbox.Box.SaveSnapshotWith(context.WithoutCancel(ctx), &cordonv1.SaveSnapshotRequest{
		Name: SnapshotName(record.BuildID), Annotations: record.annotations(), FilesOnly: filesOnly,
		Labels: map[string]string{node.OwnerLabel: key.ID, node.KeyLabel: key.Name, unfinishedLabel: "true"},
	})
	if err != nil {
		return nil, node.ExplainMemory(err, `createSnapshot({mode: "filesystem"})`)
	}
	return &Build{record, snapshot}, nil
}

func (c *Catalog) reserve(ctx context.Context, key *keys.Key, target Target, buildID string) (release func(), _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkRoom(ctx, key, target); err != nil {
		return nil, err
	}
	if c.saving == nil {
		c.saving = map[string][]string{}
	}
	c.saving[key.ID] = append(c.saving[key.ID], buildID)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.saving[key.ID] = slices.DeleteFunc(c.saving[key.ID], func(id string) bool { return id == buildID })
	}, nil
}

// Publish gives a saved build its tags. If it fails, the build is discarded, and the tags stay where they were.
func (c *Catalog) Publish(ctx context.Context, key *keys.Key, b *Build, tags []string) error {
	ctx, id := context.WithoutCancel(ctx), b.TemplateID[:node.IDLength]
	b.addTags(tags)
	_, err := c.Node.Client.UpdateSnapshot(ctx, b.snapshot.GetName(), &cordonv1.MetadataChange{
		Labels: map[string]string{idLabel: id}, RemoveLabels: []string{unfinishedLabel}, Annotations: b.annotations(),
	})
	if err == nil && c.Shared != nil {
		err = c.Shared.Put(ctx, key.ID, append(qualified(id, b.BuildID), qualified(id, tags...)...), b.snapshot.GetName())
	}
	if err != nil {
		return errors.Join(err, c.Discard(ctx, b))
	}
	c.dropReplaced(ctx, key, id)
	return nil
}

// Discard removes a build from this node. Its sandboxes are unharmed.
func (c *Catalog) Discard(ctx context.Context, b *Build) error { return c.remove(ctx, b.snapshot) }

func (c *Catalog) remove(ctx context.Context, snapshot *cordonv1.Snapshot) error {
	ctx = context.WithoutCancel(ctx)
	if err := c.Node.Client.RemoveSnapshot(ctx, &cordonv1.RemoveSnapshotRequest{Name: snapshot.GetName()}); err != nil {
		return err
	}
	c.ReleaseImage(ctx, snapshot.GetImage())
	return nil
}

// DiscardUnfinished removes what an earlier cordon-api saved and never published. Call it before serving.
func (c *Catalog) DiscardUnfinished(ctx context.Context) error {
	snapshots, err := c.Node.Client.Snapshots(ctx, &cordonv1.ListSnapshotsRequest{Labels: map[string]string{unfinishedLabel: "true"}})
	for _, snapshot := range snapshots {
		err = errors.Join(err, c.remove(ctx, snapshot))
	}
	return err
}
