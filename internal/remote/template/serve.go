package template

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/template/guest"
	"github.com/cordon/cordon/internal/remote/web"
)

// Register adds the calls for snapshots, names and tags to a mux.
func (c *Catalog) Register(mux *http.ServeMux) {
	for pattern, handler := range map[string]keys.Handler{
		"POST /sandboxes/{id}/snapshots": c.createSnapshot,
		"GET /snapshots":                 c.listSnapshots,
		"DELETE /templates/{id}":         c.deleteTemplate,
		"GET /templates/{id}/{item}":     c.describe,
		"POST /templates/tags":           c.assignTags,
		"DELETE /templates/tags":         c.removeTags,
	} {
		mux.Handle(pattern, c.Node.Keys.Require(handler))
	}
}

type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
	// CreatedAt orders a list that has several nodes' snapshots.
	CreatedAt time.Time `json:"createdAt"`
}

func (b *Build) info() snapshotInfo {
	tags := b.tagNames()
	info := snapshotInfo{SnapshotID: cmp.Or(b.Name, b.TemplateID) + ":" + append(tags, b.BuildID)[0], Names: []string{}, CreatedAt: b.Created}
	if b.Name != "" {
		info.Names = append(info.Names, qualified(b.Name, tags...)...)
	}
	return info
}

func (c *Catalog) createSnapshot(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	ctx := r.Context()
	sandbox, err := c.Node.Get(ctx, key, r.PathValue("id"))
	if err != nil {
		return err
	}
	var body struct {
		Name   string `json:"name"`
		Memory *bool  `json:"memory"`
	}
	if err := web.Decode(w, r, &body); err != nil {
		return err
	}
	if body.Memory != nil && *body.Memory && !sandbox.SavesMemory() {
		return web.Unsupported("memory: true", "on the host's kernel a snapshot has files alone; leave the mode out, or use a key with `isolation: gvisor`")
	}
	target := Target{ID: c.newID(), Tags: []string{DefaultTag}}
	if body.Name != "" {
		if target, err = c.NewTarget(key, body.Name, nil); err != nil {
			return err
		}
	}
	b, err := c.Save(ctx, key, sandbox, target, c.recordOf(key, sandbox), body.Memory != nil && !*body.Memory)
	if err != nil {
		return err
	}
	if err := c.Publish(ctx, key, b, target.Tags); err != nil {
		return err
	}
	return web.Reply(w, http.StatusCreated, b.info())
}

func (c *Catalog) newID() string { return keys.RandomHex(node.IDLength/2) + c.Node.Tag }

// recordOf returns what a sandbox's snapshot takes over from it.
func (c *Catalog) recordOf(key *keys.Key, sandbox *node.Sandbox) Record {
	record := Record{BuildID: c.newID(), SandboxID: sandbox.ID}
	record.Startup = *cmp.Or(sandbox.Record.Start, &guest.Startup{Shell: guest.Shell{User: sandbox.Record.User, Dir: sandbox.Record.Workdir}})
	limits := sandbox.Info.GetSpec().GetLimits()
	if limits.GetMemoryBytes() < uint64(key.Memory) {
		record.MemoryBytes = limits.GetMemoryBytes()
	}
	if limits.GetCpus() < key.CPUs {
		record.CPUs = limits.GetCpus()
	}
	return record
}

func (c *Catalog) listSnapshots(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	if err := web.OnlyParameters(r, "sandboxID", "name", "limit", "nextToken"); err != nil {
		return err
	}
	if c.Shared != nil {
		_ = c.Shared.Sweep(r.Context(), key.ID) // It has logged why, and the copies are still worth listing.
	}
	var id string
	sandboxID, wanted := r.URL.Query().Get("sandboxID"), parseRef(key, r.URL.Query().Get("name"))
	if wanted.name != "" {
		id = wanted.id(key)
	}
	builds, err := c.local(r.Context(), key, id)
	if err != nil {
		return err
	}
	var infos []snapshotInfo
	for _, b := range builds {
		if b.SandboxID != "" && (sandboxID == "" || b.SandboxID == sandboxID) && (wanted.tag == "" || holder(builds, wanted.tag) == b) {
			infos = append(infos, b.info())
		}
	}
	page, err := web.Page(w, r, infos, func(s snapshotInfo) string { return web.Position(s.CreatedAt, s.SnapshotID) })
	if err != nil {
		return err
	}
	return web.Reply(w, http.StatusOK, page)
}

func (c *Catalog) deleteTemplate(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	if name, isOperators := operatorsName(key, r.PathValue("id")); isOperators {
		return web.Errorf(http.StatusForbidden, "the template %s is the operator's", name)
	}
	if err := c.delete(context.WithoutCancel(r.Context()), key, r.PathValue("id")); err != nil {
		return err
	}
	return web.Reply(w, http.StatusNoContent, nil)
}

// describe serves /templates/aliases/{name} and /templates/{id}/tags, which overlap as patterns.
func (c *Catalog) describe(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	switch {
	case r.PathValue("id") == "aliases":
		return c.findAlias(w, r, key, r.PathValue("item"))
	case r.PathValue("item") == "tags":
		return c.listTags(w, r, key, r.PathValue("id"))
	}
	return web.Errorf(http.StatusNotImplemented, "GET %.200q is not a call that this server supports", r.URL.Path)
}

func (c *Catalog) findAlias(w http.ResponseWriter, r *http.Request, key *keys.Key, text string) error {
	id, isOperators := operatorsName(key, text)
	if !isOperators {
		wanted := parseRef(key, text)
		refs, err := c.refs(r.Context(), key, wanted.id(key))
		if err != nil {
			return err
		}
		if len(refs) == 0 || wanted.tag != "" && !slices.Contains(refs, wanted.tag) {
			return notFound(text)
		}
		id = wanted.id(key) + c.Node.Tag
	}
	return web.Reply(w, http.StatusOK, map[string]any{"templateID": id, "public": isOperators})
}

func (c *Catalog) listTags(w http.ResponseWriter, r *http.Request, key *keys.Key, name string) error {
	id := parseRef(key, name).id(key)
	refs, err := c.refs(r.Context(), key, id)
	if err != nil {
		return err
	} else if len(refs) == 0 {
		return notFound(name)
	}
	tags := []map[string]any{}
	for _, tag := range slices.DeleteFunc(refs, idForm.MatchString) {
		b, err := c.Find(r.Context(), key, id+":"+tag)
		if err != nil {
			return err
		}
		tags = append(tags, map[string]any{"tag": tag, "buildID": b.BuildID, "createdAt": cmp.Or(b.Tags[tag], b.Created)})
	}
	return web.Reply(w, http.StatusOK, tags)
}

func (c *Catalog) assignTags(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	var body struct {
		Target string   `json:"target"`
		Tags   []string `json:"tags"`
	}
	if err := web.Decode(w, r, &body); err != nil {
		return err
	}
	tags, err := cleanTags(body.Tags)
	if err != nil {
		return err
	}
	b, err := c.Find(r.Context(), key, body.Target)
	if err != nil {
		return err
	}
	if err := c.assign(context.WithoutCancel(r.Context()), key, b, tags); err != nil {
		return err
	}
	return web.Reply(w, http.StatusCreated, map[string]any{"buildID": b.BuildID, "tags": tags})
}

// removeTags keeps a build that loses its last tag. Its id still names it.
func (c *Catalog) removeTags(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	var body struct {
		Name string   `json:"name"`
		Tags []string `json:"tags"`
	}
	if err := web.Decode(w, r, &body); err != nil {
		return err
	}
	tags, err := cleanTags(body.Tags)
	if err != nil {
		return err
	}
	id := parseRef(key, body.Name).id(key)
	if refs, err := c.refs(r.Context(), key, id); err != nil || len(refs) == 0 {
		return cmp.Or(err, notFound(body.Name))
	}
	if _, err := c.untag(context.WithoutCancel(r.Context()), key, id, tags); err != nil {
		return err
	}
	return web.Reply(w, http.StatusNoContent, nil)
}
