package recipe

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strconv"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// parseMode reads COPY's mode. It returns nil for none.
func parseMode(text string) (*fs.FileMode, error) {
	if text == "" {
		return nil, nil
	}
	mode, err := strconv.ParseUint(text, 8, 32)
	if err != nil || mode > 0o777 {
		return nil, fmt.Errorf("the mode %.100q is not an octal number up to 0777; set further bits with chmod in a RUN step", text)
	}
	return new(fs.FileMode(mode)), nil
}

// placement says where an archive's entries go. Their names are relative to the build's context.
type placement struct {
	// source is a file, a directory or a pattern.
	source string
	dest   string
	// intoDir says that a single file goes into dest, and does not become it.
	intoDir bool
}

// target returns an entry's path in the sandbox. A directory's contents go into dest, and so do a
// pattern's matches, with what lies below the pattern's last fixed directory.
func (p placement) target(name string, isDir bool) string {
	name, source := path.Join("/", name), path.Join("/", p.source)
	for _, literal := range []string{source, strings.ReplaceAll(source, `\`, "")} {
		if name == literal && !isDir && p.intoDir {
			return path.Join(p.dest, path.Base(name))
		}
		if rest, ok := cutDir(name, literal); ok {
			return path.Join(p.dest, rest)
		}
	}
	fixed := path.Dir(source[:max(1, strings.IndexAny(source, "*?[{("))])
	rest, _ := cutDir(name, fixed)
	return path.Join(p.dest, rest)
}

// cutDir returns name relative to dir, or unchanged if it does not lie there.
func cutDir(name, dir string) (rest string, found bool) {
	return strings.CutPrefix(name+"/", strings.TrimSuffix(dir, "/")+"/")
}

// copy hands each entry of the step's archive to the sandbox, which resolves its path and writes it.
func (b *Builder) copy(ctx context.Context, step Step) error {
	archive, err := openArchive(b.Archive(step.FilesHash))
	if err != nil {
		return err
	}
	dest, err := b.absolute(ctx, step.arg(1))
	if err != nil {
		return err
	}
	place := placement{step.arg(0), dest, strings.HasSuffix(step.arg(1), "/") || b.isDir(ctx, dest)}
	mode, _ := parseMode(step.arg(3))
	owner := client.Owner(cmp.Or(step.arg(2), b.Shell.User))
	for {
		entry, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("reading the uploaded archive: %w", err)
		}
		perm := *cmp.Or(mode, new(entry.FileInfo().Mode().Perm()))
		if err := b.write(ctx, place, entry, archive, owner, client.FileMode(perm)); err != nil {
			return fmt.Errorf("%.200q: %w", entry.Name, err)
		}
	}
}

func openArchive(upload io.Reader) (*tar.Reader, error) {
	buffered := bufio.NewReader(upload)
	if magic, _ := buffered.Peek(2); !bytes.Equal(magic, []byte{0x1f, 0x8b}) {
		return tar.NewReader(buffered), nil
	}
	plain, err := gzip.NewReader(buffered)
	if err != nil {
		return nil, fmt.Errorf("reading the uploaded archive: %w", err)
	}
	return tar.NewReader(plain), nil
}

func (b *Builder) write(ctx context.Context, place placement, entry *tar.Header, content io.Reader, owner, mode client.WriteOption) error {
	root, target := b.Box.As("root"), place.target(entry.Name, entry.Typeflag == tar.TypeDir)
	switch entry.Typeflag {
	case tar.TypeDir:
		return b.ensureDir(ctx, target, owner, mode)
	case tar.TypeSymlink:
		return root.Symlink(ctx, entry.Linkname, target, owner)
	case tar.TypeLink:
		first, err := root.ReadFile(ctx, place.target(entry.Linkname, false))
		if err != nil {
			return err
		}
		defer first.Close()
		content = first
	case tar.TypeReg:
	default:
		return errors.New("only files, directories and links can be copied")
	}
	_, err := root.WriteFile(ctx, target, content, owner, mode)
	return err
}

func (b *Builder) isDir(ctx context.Context, name string) bool {
	info, _ := b.Box.As("root").Stat(ctx, name)
	return info.GetType() == cordonv1.FileType_FILE_TYPE_DIRECTORY
}
