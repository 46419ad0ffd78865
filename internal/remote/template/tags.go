package template

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

func (b *Build) addTags(tags []string) {
	if b.Tags == nil {
		b.Tags = map[string]time.Time{}
	}
	for _, tag := range tags {
		b.Tags[tag] = time.Now()
	}
}

func (c *Catalog) store(ctx context.Context, b *Build) error {
	_, err := c.Node.Client.UpdateSnapshot(ctx, b.snapshot.GetName(), &cordonv1.MetadataChange{Annotations: b.annotations()})
	return err
}

// assign moves tags to a published build.
func (c *Catalog) assign(ctx context.Context, key *keys.Key, target *Build, tags []string) error {
	id := target.TemplateID[:node.IDLength]
	if len(target.Tags)+len(tags) > 2*maxTags {
		return web.Invalid("a build can have %d tags", 2*maxTags)
	}
	if c.Shared != nil {
		if err := c.Shared.Put(ctx, key.ID, qualified(id, tags...), target.snapshot.GetName()); err != nil {
			return err
		}
	}
	if err := c.edit(ctx, key, id, func(builds []*Build) error {
		b := holder(builds, target.BuildID)
		if b == nil {
			return notFound(target.BuildID)
		}
		b.addTags(tags)
		return c.store(ctx, b)
	}); err != nil {
		return err
	}
	c.dropReplaced(ctx, key, id)
	return nil
}

// edit calls change with this node's builds of a template, which nothing else changes meanwhile.
func (c *Catalog) edit(ctx context.Context, key *keys.Key, id string, change func([]*Build) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	builds, err := c.local(ctx, key, id)
	if err != nil {
		return err
	}
	return change(builds)
}

// dropReplaced takes from each build of a template the tags that have moved on, and deletes one that so loses its last.
// A failure is only logged: the later assignment holds anyway, and the next one tries again.
func (c *Catalog) dropReplaced(ctx context.Context, key *keys.Key, id string) {
	bare, err := c.strip(ctx, key, id, func(builds []*Build, b *Build, tag string) bool { return holder(builds, tag) != b })
	for _, b := range bare {
		// In a fleet, another node may have given it a tag since. It can then be fetched again.
		err = errors.Join(err, c.Discard(ctx, b))
	}
	if err != nil {
		c.Node.Log.Warn("cannot remove a build that has been replaced", "key", key.Name, "template", id, "error", err)
	}
}

// strip removes from a template's builds the tags for which gone is true, and returns the builds that so lose their last.
func (c *Catalog) strip(ctx context.Context, key *keys.Key, id string, gone func(all []*Build, b *Build, tag string) bool) (bare []*Build, _ error) {
	err := c.edit(ctx, key, id, func(builds []*Build) error {
		// The oldest go first, so that a crash cannot give a tag back to a build that had lost it.
		slices.SortFunc(builds, func(a, b *Build) int { return a.Created.Compare(b.Created) })
		for _, b := range builds {
			had := len(b.Tags)
			maps.DeleteFunc(b.Tags, func(tag string, _ time.Time) bool { return gone(builds, b, tag) })
			if len(b.Tags) == had {
				continue
			}
			if err := c.store(ctx, b); err != nil {
				return err
			}
			if len(b.Tags) == 0 {
				bare = append(bare, b)
			}
		}
		return nil
	})
	return bare, err
}

// untag removes tags from a template, and returns the builds that so lose their last.
func (c *Catalog) untag(ctx context.Context, key *keys.Key, id string, tags []string) (bare []*Build, _ error) {
	if c.Shared != nil {
		if err := c.Shared.Delete(ctx, key.ID, qualified(id, tags...)); err != nil {
			return nil, err
		}
	}
	return c.strip(ctx, key, id, func(_ []*Build, _ *Build, tag string) bool { return slices.Contains(tags, tag) })
}

// delete removes a whole template, or with a tag that tag, and its build unless that has another.
func (c *Catalog) delete(ctx context.Context, key *keys.Key, name string) error {
	r := parseRef(key, name)
	id := r.id(key)
	refs, err := c.refs(ctx, key, id)
	if err != nil {
		return err
	}
	builds, err := c.local(ctx, key, id)
	if err != nil {
		return err
	}
	if r.tag != "" {
		refs = slices.DeleteFunc(refs, func(ref string) bool { return ref != r.tag })
		builds = slices.DeleteFunc(builds, func(b *Build) bool { return b.BuildID != r.tag })
	}
	tags := slices.Clone(refs)
	for _, b := range builds {
		tags = append(tags, b.tagNames()...)
	}
	if r.tag != "" && len(builds) == 0 {
		// The tag may be gone from a fleet's store already, and still be on this node's copy.
		builds, err = c.untag(ctx, key, id, []string{r.tag})
	} else if c.Shared != nil {
		err = c.Shared.Delete(ctx, key.ID, qualified(id, tags...))
	}
	for _, b := range builds {
		if c.Shared != nil && err == nil {
			err = c.Shared.Delete(ctx, key.ID, qualified(id, b.BuildID))
		}
		err = errors.Join(err, c.Discard(ctx, b))
	}
	if err == nil && len(refs) == 0 && len(builds) == 0 {
		return notFound(name)
	}
	return err
}
