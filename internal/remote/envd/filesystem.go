package envd

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	envdv1 "github.com/cordon/cordon/gen/envd/v1"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// metadataPrefix begins the names of the extended attributes that hold metadata, after "user.".
	metadataPrefix = "e2b."
	// maxListing bounds the entries of one ListDir, which are held until the last: about 100,000.
	maxListing = 16 << 20
)

func (s *Service) addFilesystem(prefix string) {
	unary(s, prefix+"Stat", (*call).stat)
	unary(s, prefix+"MakeDir", (*call).makeDir)
	unary(s, prefix+"Move", (*call).move)
	unary(s, prefix+"ListDir", (*call).listDir)
	unary(s, prefix+"Remove", (*call).remove)
	streaming(s, prefix+"WatchDir", (*call).watchDir)
	unary(s, prefix+"CreateWatcher", (*call).createWatcher)
	unary(s, prefix+"GetWatcherEvents", (*call).watcherEvents)
	unary(s, prefix+"RemoveWatcher", (*call).removeWatcher)
}

func metadataOf(info *cordonv1.FileInfo) map[string]string {
	var metadata map[string]string
	for name, value := range info.GetAttributes() {
		if key, ok := strings.CutPrefix(name, metadataPrefix); ok {
			if metadata == nil {
				metadata = map[string]string{}
			}
			metadata[key] = text(value)
		}
	}
	return metadata
}

// entry describes a file. A link has the type and the mode of what it leads to.
func (c *call) entry(ctx context.Context, info *cordonv1.FileInfo) *envdv1.Entry {
	name, mode := text(info.GetPath()), fs.FileMode(info.GetMode())
	e := &envdv1.Entry{
		Name: path.Base(name), Path: name, Size: int64(info.GetSizeBytes() + info.GetDirectoryBytes()), ModifiedTime: info.GetModifyTime(), //nolint:gosec // It is an off_t.
		Owner: cmp.Or(info.GetOwner(), strconv.Itoa(int(info.GetUid()))), Group: cmp.Or(info.GetGroup(), strconv.Itoa(int(info.GetGid()))),
	}
	switch info.GetType() {
	case cordonv1.FileType_FILE_TYPE_DIRECTORY:
		mode |= fs.ModeDir
	case cordonv1.FileType_FILE_TYPE_SYMLINK:
		mode |= fs.ModeSymlink
		target := text(info.GetLinkTarget())
		if !path.IsAbs(target) {
			target = path.Join(path.Dir(name), target)
		}
		e.IsSymlink, e.SymlinkTarget, e.Size = true, &target, int64(len(info.GetLinkTarget()))
		if followed, err := c.root.Stat(ctx, string(info.GetPath())); err == nil {
			info = followed
		}
	}
	e.Mode, e.Permissions, e.Metadata = info.GetMode(), mode.String(), metadataOf(info)
	if info.GetType() != cordonv1.FileType_FILE_TYPE_SPECIAL {
		e.Type = envdv1.FileType(info.GetType()) // The others have the same numbers.
	}
	return e
}

func (c *call) entryAt(ctx context.Context, name string) (*envdv1.EntryResponse, error) {
	info, err := c.root.Lstat(ctx, name)
	if err != nil {
		return nil, err
	}
	return &envdv1.EntryResponse{Entry: c.entry(ctx, info)}, nil
}

func (c *call) stat(ctx context.Context, req *envdv1.PathRequest) (*envdv1.EntryResponse, error) {
	name, err := c.resolve(ctx, req.GetPath())
	if err != nil {
		return nil, err
	}
	return c.entryAt(ctx, name)
}

// directory resolves a name, and checks that it leads to a directory.
func (c *call) directory(ctx context.Context, name string) (string, error) {
	name, err := c.resolve(ctx, name)
	if err != nil {
		return "", err
	}
	info, err := c.root.Stat(ctx, name)
	if err == nil && info.GetType() != cordonv1.FileType_FILE_TYPE_DIRECTORY {
		err = web.Invalid("%q is not a directory", name)
	}
	return name, err
}

func (c *call) makeDir(ctx context.Context, req *envdv1.PathRequest) (*envdv1.EntryResponse, error) {
	name, err := c.directory(ctx, req.GetPath())
	if err == nil {
		return nil, web.Errorf(http.StatusConflict, "the directory %q exists", name)
	} else if errors.Is(err, client.ErrPathNotFound) {
		err = c.root.Mkdir(ctx, name, client.Owner(c.user))
	}
	if err != nil {
		return nil, err
	}
	return c.entryAt(ctx, name)
}

func (c *call) move(ctx context.Context, req *envdv1.MoveRequest) (*envdv1.EntryResponse, error) {
	if req.GetSource() == "" || req.GetDestination() == "" {
		return nil, web.Invalid("a source and a destination are required")
	}
	from, fromErr := c.resolve(ctx, req.GetSource())
	to, err := c.resolve(ctx, req.GetDestination())
	if err = cmp.Or(fromErr, err); err == nil {
		_, err = c.root.Lstat(ctx, from)
	}
	if err != nil {
		return nil, err
	}
	if _, err = c.root.Rename(ctx, from, to); errors.Is(err, client.ErrPathNotFound) {
		if err = c.root.Mkdir(ctx, path.Dir(to), client.Owner(c.user)); err == nil {
			_, err = c.root.Rename(ctx, from, to)
		}
	}
	if failure, ok := errors.AsType[*client.Error](err); ok && errors.Is(err, client.ErrFileFailed) && failure.Field == "new_path" {
		err = c.moveAcrossMounts(ctx, from, to)
	}
	if err != nil {
		return nil, err
	}
	return c.entryAt(ctx, to)
}

// moveAcrossMounts copies and removes, with the sandbox's own mv.
func (c *call) moveAcrossMounts(ctx context.Context, from, to string) error {
	mv := c.sandbox.Box.Command(ctx, "/bin/mv", "-f", "-T", from, to)
	mv.Dir = "/"
	_, err := mv.Output()
	if exit, ok := errors.AsType[*client.ExitError](err); ok {
		return web.Invalid("cannot move %q to another mount: %.300q", from, cmp.Or(string(exit.Stderr), exit.Error()))
	}
	return err
}

func (c *call) listDir(ctx context.Context, req *envdv1.ListDirRequest) (*envdv1.ListDirResponse, error) {
	name, err := c.directory(ctx, req.GetPath())
	if err != nil {
		return nil, err
	}
	var infos []*cordonv1.FileInfo
	size := 0
	for info, err := range c.root.ListFiles(ctx, name, client.ListFilesOptions{AllTypes: true, Depth: max(req.GetDepth(), 1)}) {
		if err != nil {
			return nil, err
		} else if size += proto.Size(info); size > maxListing {
			return nil, web.Invalid("the listing of %q is over %d MiB; ask for less depth", name, maxListing>>20)
		}
		infos = append(infos, info)
	}
	// By name, and each directory just before what it holds.
	slices.SortFunc(infos, func(a, b *cordonv1.FileInfo) int { return comparePaths(a.GetPath(), b.GetPath()) })
	resp := &envdv1.ListDirResponse{}
	for _, info := range infos {
		resp.Entries = append(resp.Entries, c.entry(ctx, info))
	}
	return resp, ctx.Err()
}

// comparePaths orders paths as bytes, with the slash before any other.
func comparePaths(a, b []byte) int {
	rank := func(c byte) byte {
		if c == '/' {
			return 0
		}
		return c
	}
	return slices.CompareFunc(a, b, func(x, y byte) int { return cmp.Compare(rank(x), rank(y)) })
}

func (c *call) remove(ctx context.Context, req *envdv1.PathRequest) (*envdv1.Empty, error) {
	if req.GetPath() == "" {
		return nil, web.Invalid("a path is required")
	}
	name, err := c.resolve(ctx, req.GetPath())
	if err != nil {
		return nil, err
	}
	return &envdv1.Empty{}, c.root.RemoveAll(ctx, name)
}
