package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"path"
	"path/filepath"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// remoteTree is the sandbox's side of a copy.
type remoteTree struct {
	box *client.Sandbox
	top string
}

func remoteEntry(name string, info *cordonv1.FileInfo) copyEntry {
	e := copyEntry{name: name, mode: fs.FileMode(info.GetMode()).Perm(), size: info.GetSizeBytes(), link: string(info.GetLinkTarget())}
	switch info.GetType() {
	case cordonv1.FileType_FILE_TYPE_REGULAR:
	case cordonv1.FileType_FILE_TYPE_DIRECTORY:
		e.mode |= fs.ModeDir
	case cordonv1.FileType_FILE_TYPE_SYMLINK:
		e.mode |= fs.ModeSymlink
	default:
		e.mode |= fs.ModeIrregular
	}
	return e
}

// relative refuses a listed path that is not plainly beneath the top.
func (t remoteTree) relative(listed string) (string, error) {
	name, beneath := strings.CutPrefix(listed, strings.TrimSuffix(t.top, "/")+"/")
	if !beneath || name == "." || name != path.Clean(name) || !filepath.IsLocal(name) {
		return "", fmt.Errorf("the sandbox listed %q, which is not beneath %q", listed, t.top)
	}
	return name, nil
}

func (t remoteTree) walk(ctx context.Context) iter.Seq2[copyEntry, error] {
	return func(yield func(copyEntry, error) bool) {
		for info, err := range t.box.ListFiles(ctx, t.top, client.ListFilesOptions{AllTypes: true}) {
			var name string
			if err == nil {
				name, err = t.relative(string(info.GetPath()))
			}
			if !yield(remoteEntry(name, info), err) {
				return
			}
		}
	}
}

func (t remoteTree) open(ctx context.Context, name string) (io.ReadCloser, error) {
	return t.box.ReadFile(ctx, path.Join(t.top, name))
}

func (t remoteTree) mkdir(ctx context.Context, e copyEntry) (made bool, err error) {
	name := path.Join(t.top, e.name)
	switch info, err := t.box.Stat(ctx, name); {
	case info.GetType() == cordonv1.FileType_FILE_TYPE_DIRECTORY:
		return false, nil
	case err != nil && !errors.Is(err, client.ErrPathNotFound):
		return false, err
	}
	return true, t.box.Mkdir(ctx, name, client.FileMode(e.mode.Perm()|ownerAll))
}

func (t remoteTree) seal(ctx context.Context, e copyEntry) error {
	return t.box.Mkdir(ctx, path.Join(t.top, e.name), client.FileMode(e.mode.Perm()))
}

func (t remoteTree) symlink(ctx context.Context, e copyEntry) error {
	return t.box.Symlink(ctx, e.link, path.Join(t.top, e.name))
}

func (t remoteTree) write(ctx context.Context, e copyEntry, content io.Reader) error {
	_, err := t.box.WriteFile(ctx, path.Join(t.top, e.name), content, client.FileMode(e.mode.Perm()))
	return err
}
