package volumes

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/template/base"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// maxEntries bounds a listing, and maxPath a path.
	maxEntries = 100_000
	maxPath    = 4000
	// maxID is the largest uid or gid that a sandbox has.
	maxID = 65535
)

// call is a request about one path in a volume.
type call struct {
	w     http.ResponseWriter
	r     *http.Request
	query url.Values
	box   *client.Sandbox
	// name is the client's clean path, and file the helper's.
	name, file string
}

// operation is one of the calls. follow says whether it acts on what a link at the path leads to.
type operation struct {
	handle     func(context.Context, call) error
	follow     bool
	parameters []string
}

func (s *Service) registerContent(mux *http.ServeMux) {
	write := []string{"uid", "gid", "mode", "force"}
	for pattern, op := range map[string]operation{
		"GET /volumecontent/{id}/dir":     {listDir, true, []string{"depth"}},
		"POST /volumecontent/{id}/dir":    {makeDir, true, write},
		"GET /volumecontent/{id}/file":    {readFile, true, nil},
		"PUT /volumecontent/{id}/file":    {writeFile, true, write},
		"GET /volumecontent/{id}/path":    {stat, false, nil},
		"PATCH /volumecontent/{id}/path":  {change, true, nil},
		"DELETE /volumecontent/{id}/path": {remove, false, nil},
	} {
		mux.Handle(pattern, web.Handler(func(w http.ResponseWriter, r *http.Request) error { return s.serve(w, r, op) }))
	}
}

func (s *Service) serve(w http.ResponseWriter, r *http.Request, op operation) error {
	key, v, err := s.authenticate(r)
	if err != nil {
		return err
	}
	leave, err := s.Node.Keys.Enter(key)
	if err != nil {
		return err
	}
	defer leave()
	if err := web.OnlyParameters(r, append([]string{"path"}, op.parameters...)...); err != nil {
		return err
	}
	c := call{w: w, r: r, query: r.URL.Query()}
	if c.name = path.Join("/", c.query.Get("path")); c.query.Get("path") == "" || len(c.name) > maxPath {
		return web.Invalid("path is required, and can have %d bytes", maxPath)
	}
	if c.box, err = s.open(r.Context(), key, v); err != nil {
		return err
	}
	if c.file, err = resolve(r.Context(), c.box, c.name, op.follow); err == nil {
		err = op.handle(r.Context(), c)
	}
	if err != nil {
		failure := web.AsError(err)
		return web.Errorf(failure.Status, "%s", strings.ReplaceAll(failure.Message, mountPoint+"/", "/"))
	}
	return nil
}

// authenticate finds the volume whose token a request has. One that does not exist looks the same as a wrong token.
func (s *Service) authenticate(r *http.Request) (*keys.Key, volume, error) {
	token, id := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), r.PathValue("id")
	refusal := web.Errorf(http.StatusUnauthorized, "the volume's token is wrong, or the volume has been destroyed")
	if len(id) != node.IDLength+len(s.Node.Tag) || strings.Trim(id, "0123456789abcdef") != "" {
		return nil, volume{}, refusal
	}
	found, err := s.find(r.Context(), map[string]string{idLabel: id})
	for _, v := range found {
		if key := s.Node.Keys.ByID(v.GetLabels()[node.OwnerLabel]); key != nil && subtle.ConstantTimeCompare([]byte(token), []byte(v.token(key))) == 1 {
			web.NoteOf(r).Key = key.Name
			return key, v, nil
		}
	}
	return nil, volume{}, cmp.Or(err, refusal)
}

type entry struct {
	Name       string    `json:"name"`
	Path       string    `json:"path"`
	Type       string    `json:"type"`
	Size       uint64    `json:"size"`
	Mode       uint32    `json:"mode"`
	UID        uint32    `json:"uid"`
	GID        uint32    `json:"gid"`
	AccessTime time.Time `json:"atime"`
	ModifyTime time.Time `json:"mtime"`
	ChangeTime time.Time `json:"ctime"`
	Target     string    `json:"target,omitzero"`
}

// entryOf describes the call's file, or one beneath it, by way of the client's path.
func (c call) entryOf(info *cordonv1.FileInfo) entry {
	name := path.Join(c.name, strings.TrimPrefix(string(info.GetPath()), c.file))
	kind := map[cordonv1.FileType]string{
		cordonv1.FileType_FILE_TYPE_REGULAR: "file", cordonv1.FileType_FILE_TYPE_DIRECTORY: "directory", cordonv1.FileType_FILE_TYPE_SYMLINK: "symlink",
	}[info.GetType()]
	return entry{
		Name: path.Base(name), Path: name, Type: cmp.Or(kind, "unknown"), Target: string(info.GetLinkTarget()),
		Size: info.GetSizeBytes(), Mode: info.GetMode(), UID: info.GetUid(), GID: info.GetGid(),
		AccessTime: info.GetAccessTime().AsTime(), ModifyTime: info.GetModifyTime().AsTime(), ChangeTime: info.GetChangeTime().AsTime(),
	}
}

// describe answers with the call's file as it is now.
func (c call) describe(ctx context.Context, status int) error {
	info, err := c.box.Lstat(ctx, c.file)
	if err != nil {
		return err
	}
	return web.Reply(c.w, status, c.entryOf(info))
}

func stat(ctx context.Context, c call) error { return c.describe(ctx, http.StatusOK) }

// number returns a parameter from 0 to most, or fallback if the request lacks it.
func (c call) number(name string, fallback, most uint32) (uint32, error) {
	if !c.query.Has(name) {
		return fallback, nil
	}
	n, err := strconv.ParseUint(c.query.Get(name), 10, 32)
	if err != nil || uint32(n) > most {
		return 0, web.Invalid("%s must be from 0 to %d", name, most)
	}
	return uint32(n), nil
}

func listDir(ctx context.Context, c call) error {
	depth, err := c.number("depth", 1, 128)
	if err != nil || depth == 0 {
		return web.Invalid("depth must be from 1 to 128")
	}
	entries := []entry{}
	for info, err := range c.box.ListFiles(ctx, c.file, client.ListFilesOptions{AllTypes: true, Depth: depth}) {
		switch {
		case err != nil:
			return err
		case string(info.GetPath()) == c.file:
			return web.Invalid("%.200q is not a directory", c.name)
		case len(entries) == maxEntries:
			return web.Invalid("%.200q has more than %d entries; list it at a smaller depth", c.name, maxEntries)
		}
		entries = append(entries, c.entryOf(info))
	}
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.Path, b.Path) })
	return web.Reply(c.w, http.StatusOK, entries)
}

// prepareWrite returns the options for making the call's file. Without force, that must not exist, and its directory must.
// A file that is replaced keeps the owner and the mode that the request does not give.
func (c call) prepareWrite(ctx context.Context) ([]client.WriteOption, error) {
	force, err := strconv.ParseBool(cmp.Or(c.query.Get("force"), "false"))
	if err != nil {
		return nil, web.Invalid("force must be true or false")
	}
	old, err := c.box.Lstat(ctx, c.file)
	switch {
	case err == nil && !force:
		return nil, web.Errorf(http.StatusConflict, "%.200q exists; set force to write it anyway", c.name)
	case errors.Is(err, client.ErrPathNotFound):
		if old, err = (&cordonv1.FileInfo{Uid: base.UID, Gid: base.UID}), nil; !force {
			_, err = c.box.Stat(ctx, path.Dir(c.file))
		}
	}
	uid, badUID := c.number("uid", old.GetUid(), maxID)
	gid, badGID := c.number("gid", old.GetGid(), maxID)
	mode, badMode := c.number("mode", 0, 0o777)
	options := []client.WriteOption{client.Owner(fmt.Sprint(uid, ":", gid))}
	if c.query.Has("mode") {
		options = append(options, client.FileMode(fs.FileMode(mode)))
	}
	return options, cmp.Or(badUID, badGID, badMode, err)
}

func makeDir(ctx context.Context, c call) error {
	options, err := c.prepareWrite(ctx)
	if err == nil {
		err = c.box.Mkdir(ctx, c.file, options...)
	}
	if err != nil {
		return err
	}
	return c.describe(ctx, http.StatusCreated)
}

func writeFile(ctx context.Context, c call) error {
	options, err := c.prepareWrite(ctx)
	if err != nil {
		return err
	}
	info, err := c.box.WriteFile(ctx, c.file, c.r.Body, options...)
	if err != nil {
		return err
	}
	return web.Reply(c.w, http.StatusCreated, c.entryOf(info))
}

func readFile(ctx context.Context, c call) error {
	file, err := c.box.ReadFile(ctx, c.file)
	if err != nil {
		return err
	}
	defer file.Close()
	c.w.Header().Set("Content-Type", "application/octet-stream")
	c.w.Header().Set("X-Content-Type-Options", "nosniff")
	c.w.Header().Set("Content-Length", strconv.FormatUint(file.Info().GetSizeBytes(), 10))
	if _, err := io.Copy(c.w, file); err != nil {
		// The client sees that the answer is shorter than its length.
		web.NoteOf(c.r).Error = err.Error()
	}
	return nil
}

func change(ctx context.Context, c call) error {
	var body struct {
		UID  *uint16 `json:"uid"`
		GID  *uint16 `json:"gid"`
		Mode *uint32 `json:"mode"`
	}
	if err := web.Decode(c.w, c.r, &body); err != nil {
		return err
	}
	if body.Mode != nil && *body.Mode > 0o777 {
		return web.Invalid("mode must be from 0 to %d", 0o777)
	}
	old, err := c.box.Stat(ctx, c.file)
	if err == nil && (body.UID != nil || body.GID != nil) {
		uid, gid := cmp.Or(body.UID, new(uint16(old.GetUid()))), cmp.Or(body.GID, new(uint16(old.GetGid())))
		_, err = c.box.Chown(ctx, c.file, fmt.Sprint(*uid, ":", *gid))
	}
	if err == nil && body.Mode != nil {
		_, err = c.box.Chmod(ctx, c.file, fs.FileMode(*body.Mode))
	}
	if err != nil {
		return err
	}
	return stat(ctx, c)
}

func remove(ctx context.Context, c call) error {
	if c.file == mountPoint {
		return web.Invalid("the top of a volume cannot be removed; destroy the volume")
	}
	if _, err := c.box.Lstat(ctx, c.file); err != nil {
		return err
	}
	if err := c.box.RemoveAll(ctx, c.file); err != nil {
		return err
	}
	return web.Reply(c.w, http.StatusNoContent, nil)
}
