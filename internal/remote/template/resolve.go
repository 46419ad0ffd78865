package template

import (
	"cmp"
	"context"
	"net/http"
	"os"
	"path"
	"slices"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/template/base"
	"github.com/cordon/cordon/internal/remote/template/guest"
	"github.com/cordon/cordon/internal/remote/web"
)

// Resolve returns what a key means by a template's name: one of the operator's, base, or one of its own.
func (c *Catalog) Resolve(ctx context.Context, key *keys.Key, text string) (*node.Template, error) {
	name, isOperators := operatorsName(key, text)
	if !isOperators {
		b, err := c.Find(ctx, key, text)
		if err != nil {
			return nil, err
		}
		return c.fromBuild(b)
	}
	template, err := c.fromOperator(ctx, cmp.Or(key.Templates[name], keys.Template{Image: c.BaseImage}))
	if err != nil {
		return nil, err
	}
	template.ID, template.Alias = name, name
	return template, nil
}

func (c *Catalog) fromOperator(ctx context.Context, named keys.Template) (*node.Template, error) {
	switch {
	case path.IsAbs(named.Image):
		return FromImage(&cordonv1.Image{Source: named.Image}), nil
	case named.Image != "":
		return FromImage(&cordonv1.Image{Reference: named.Image}), nil
	case named.Snapshot != "":
		return c.fromSnapshot(ctx, named.Snapshot)
	}
	spec, err := c.base(ctx)
	return &node.Template{Spec: spec, User: base.User}, err
}

// FromImage returns a template that is an image, and the account that commands run as.
func FromImage(image *cordonv1.Image) *node.Template {
	image.Root = true
	return withUser(&cordonv1.Spec{Image: image})
}

func withUser(spec *cordonv1.Spec) *node.Template {
	return &node.Template{Spec: spec, User: base.User, Setup: func(ctx context.Context, sandbox *node.Sandbox) error {
		return guest.AddUser(ctx, sandbox.Box, base.User)
	}}
}

// fromSnapshot takes one that the operator has saved, or a build of any key's.
func (c *Catalog) fromSnapshot(ctx context.Context, name string) (*node.Template, error) {
	snapshots, err := c.Node.Client.Snapshots(ctx, nil)
	if err != nil {
		return nil, err
	}
	at := slices.IndexFunc(snapshots, func(s *cordonv1.Snapshot) bool { return s.GetName() == name })
	if at < 0 || !snapshots[at].GetRoot() {
		return nil, web.Errorf(http.StatusServiceUnavailable, "the operator's template needs the snapshot %s, made with --root, and this node lacks it", name)
	}
	if snapshots[at].GetAnnotations()[recordAnnotation] == "" {
		return withUser(&cordonv1.Spec{FromSnapshot: name}), nil
	}
	b, err := decode(snapshots[at])
	if err != nil {
		return nil, err
	}
	return c.fromBuild(b)
}

func (c *Catalog) fromBuild(b *Build) (*node.Template, error) {
	spec := &cordonv1.Spec{FromSnapshot: b.snapshot.GetName(), Limits: &cordonv1.Limits{MemoryBytes: b.MemoryBytes, Cpus: b.CPUs}}
	if b.HostPrograms {
		var err error
		if spec.Mounts, err = base.HostPrograms(c.Private...); err != nil {
			return nil, c.noBase(err)
		}
	}
	return &node.Template{ID: b.TemplateID, Alias: b.Name, Spec: spec, User: b.Startup.User, Workdir: b.Startup.Dir, Start: &b.Startup}, nil
}

// PrepareBase makes base ahead of its first use, if a key has no other. A failure is logged, and costs only that template.
func (c *Catalog) PrepareBase(ctx context.Context) {
	if c.BaseImage == "" && slices.ContainsFunc(c.Node.Keys.All(), func(key *keys.Key) bool { return key.Templates[Base] == keys.Template{} }) {
		_, _ = c.base(ctx)
	}
}

// base returns the template that is made of the host's programs. It is not to be changed.
func (c *Catalog) base(ctx context.Context) (*cordonv1.Spec, error) {
	c.baseMu.Lock()
	defer c.baseMu.Unlock()
	// A cleaner of temporary files may have taken the image.
	if _, err := os.Stat(c.baseSpec.GetImage().GetSource()); err != nil {
		if c.baseSpec, err = base.Prepare(ctx, c.Node.Client, c.Dir, c.Private...); err != nil {
			return nil, c.noBase(err)
		}
	}
	return c.baseSpec, nil
}

// noBase logs why the host's programs cannot be used. The cause names the host's paths, so the client is not told.
func (c *Catalog) noBase(cause error) error {
	c.Node.Log.Error("the template base cannot be made of the host's programs; name an image as templates.base in the keys file", "error", cause)
	return web.Errorf(http.StatusServiceUnavailable, "this node cannot make the template base; its log says why")
}
