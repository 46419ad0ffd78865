package cp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// remoteTree is the sandbox's side of a copy.
type remoteTree struct {
	box *client.Sandbox
	top string
	// spec and real, which is top with no link, are set for a tree that is read.
	spec *cordonv1.Spec
	real string
}

// resolve returns an absolute path with the links in it followed, if the sandbox has anything to leave out.
func (t remoteTree) resolve(ctx context.Context, name string) (string, error) {
	const maxLinks = 40
	if len(t.spec.GetHide()) == 0 && t.spec.GetWorkspace().GetSource() == "" {
		return name, nil
	}
	resolved, rest := "/", strings.Split(name, "/")
	for links := 0; len(rest) > 0; {
		next := path.Join(resolved, rest[0])
		rest = rest[1:]
		// No link leads to the workspace's target.
		if strings.HasPrefix(t.spec.GetWorkspace().GetTarget()+"/", strings.TrimSuffix(next, "/")+"/") {
			resolved = next
			continue
		}
		info, err := t.box.Lstat(ctx, next)
		target := string(info.GetLinkTarget())
		switch {
		case err != nil:
			return "", err
		case target == "":
			resolved = string(info.GetPath()) // The supervisor takes /workspace for the workspace's target.
			continue
		case path.IsAbs(target):
			resolved = "/"
		}
		if links++; links > maxLinks {
			return "", fmt.Errorf("%s leads through too many links", name)
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return resolved, nil
}

func (t remoteTree) hides(name string) bool { return slices.Contains(t.spec.GetHide(), name) }

// whyLeftOut returns the reason to skip a path, or "". It skips the placeholders that the
// sandbox has for the host's files, which would overwrite those if copied back.
func (t remoteTree) whyLeftOut(name string) string {
	workspace := t.spec.GetWorkspace()
	switch {
	case t.hides(name):
		return "it is hidden from the sandbox"
	case path.Base(name) == ".git" && strings.HasPrefix(name, workspace.GetTarget()+"/") &&
		workspace.GetSource() != "" && workspace.GetGit() != cordonv1.GitMode_GIT_MODE_SHARED:
		return "it may stand in for the host's; name it as SRC to copy it"
	}
	return ""
}

func remoteEntry(name string, info *cordonv1.FileInfo) entry {
	e := entry{name: name, mode: fs.FileMode(info.GetMode()).Perm(), size: info.GetSizeBytes(), link: string(info.GetLinkTarget()), sparse: info.GetSparse()}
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

// relative returns a listed path relative to the top, and refuses one that is not plainly
// beneath it.
func (t remoteTree) relative(listed string) (string, error) {
	name, beneath := strings.CutPrefix(listed, strings.TrimSuffix(t.top, "/")+"/")
	if !beneath || name == "." || name != path.Clean(name) || !filepath.IsLocal(name) {
		return "", fmt.Errorf("the sandbox listed %q, which is not beneath %q", listed, t.top)
	}
	return name, nil
}

func (t remoteTree) walk(ctx context.Context) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) {
		// A listing gives all that a directory holds right after the directory.
		var leftOut string
		for info, err := range t.box.ListFiles(ctx, t.top, client.ListFilesOptions{AllTypes: true}) {
			var name string
			if err == nil {
				name, err = t.relative(string(info.GetPath()))
			}
			if leftOut != "" && strings.HasPrefix(name, leftOut) {
				continue
			}
			e := remoteEntry(name, info)
			if e.leftOut = t.whyLeftOut(path.Join(t.real, name)); e.leftOut != "" {
				leftOut = name + "/"
			}
			if !yield(e, err) {
				return
			}
		}
	}
}

func (t remoteTree) open(ctx context.Context, name string) (io.ReadCloser, error) {
	return t.box.ReadFile(ctx, path.Join(t.top, name))
}

func (t remoteTree) readAll(ctx context.Context, batch []loaded) (read []loaded) {
	var files []loaded
	var paths []string
	for _, e := range batch {
		if e.mode.IsRegular() {
			files, paths = append(files, e), append(paths, path.Join(t.top, e.name))
		} else {
			read = append(read, e)
		}
	}
	if len(files) == 0 {
		return read
	}
	contents, _ := t.box.ReadBatch(ctx, paths) // The call for each file gives the error.
	for i, e := range files {
		if content, ok := contents[uint32(i)]; ok { //nolint:gosec // A batch is small.
			read = append(read, loaded{e.entry, content})
		}
	}
	return read
}

func (t remoteTree) writeAll(ctx context.Context, batch []loaded) (written []loaded) {
	entries := make([]*cordonv1.BatchEntry, len(batch))
	for i, e := range batch {
		entries[i] = &cordonv1.BatchEntry{Path: []byte(path.Join(t.top, e.name)), Mode: new(uint32(e.mode.Perm())), Data: e.content}
		if e.mode.IsDir() {
			entries[i].Type = cordonv1.FileType_FILE_TYPE_DIRECTORY
		} else if !e.mode.IsRegular() {
			entries[i].Type, entries[i].Mode, entries[i].LinkTarget = cordonv1.FileType_FILE_TYPE_SYMLINK, nil, []byte(e.link)
		}
	}
	skipped, err := t.box.WriteBatch(ctx, entries)
	for i, e := range batch {
		// After an error, the call for each entry gives it.
		if err == nil && !slices.Contains(skipped, uint32(i)) { //nolint:gosec // A batch is small.
			written = append(written, e)
		}
	}
	return written
}

func (t remoteTree) mkdir(ctx context.Context, e entry) (made bool, err error) {
	name := path.Join(t.top, e.name)
	switch info, err := t.box.Stat(ctx, name); {
	case info.GetType() == cordonv1.FileType_FILE_TYPE_DIRECTORY:
		return false, nil
	case err != nil && !errors.Is(err, client.ErrPathNotFound):
		return false, err
	}
	return true, t.box.Mkdir(ctx, name, client.FileMode(e.mode.Perm()|ownerAll))
}

func (t remoteTree) restoreMode(ctx context.Context, e entry) error {
	return t.box.Mkdir(ctx, path.Join(t.top, e.name), client.FileMode(e.mode.Perm()))
}

func (t remoteTree) symlink(ctx context.Context, e entry) error {
	return t.box.Symlink(ctx, e.link, path.Join(t.top, e.name))
}

func (t remoteTree) write(ctx context.Context, e entry, content io.Reader) error {
	options := []client.WriteOption{client.FileMode(e.mode.Perm())}
	if e.sparse {
		options = append(options, client.Sparse())
	}
	_, err := t.box.WriteFile(ctx, path.Join(t.top, e.name), content, options...)
	return err
}
