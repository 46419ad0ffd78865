package mcpserver

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	// maxReplaced is the size of the largest file that write_file replaces. No model can read a larger one whole.
	maxReplaced = 8 << 20
	// maxLinks is the kernel's limit on the symbolic links in one path.
	maxLinks = 40
)

type digest = [sha256.Size]byte

// span is the bytes of a file from start up to end.
type span struct{ start, end uint64 }

// seenFile is the latest content of a file that the model has read or written, and the parts of it that the model got.
type seenFile struct {
	sum   digest
	spans []span
}

// seenFiles records what the model knows of each file, so that write_file destroys nothing that the
// model has not seen. It compares content, since an edit can leave a file's size and time as they were.
type seenFiles struct {
	// writing is held from the check of a write until the write is recorded.
	writing sync.Mutex

	mu sync.Mutex
	// files is keyed by real path.
	files map[string]seenFile
}

// add records that the model has seen a part of a file whose whole content has the given sum.
func (s *seenFiles) add(name string, sum digest, part span) {
	s.mu.Lock()
	defer s.mu.Unlock()
	spans := []span{part}
	if old := s.files[name]; old.sum == sum {
		spans = append(spans, old.spans...)
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.end, b.end)) })
	if s.files == nil {
		s.files = map[string]seenFile{}
	}
	s.files[name] = seenFile{sum, slices.Compact(spans)}
}

// check returns the reason why the file with this content may not be replaced, or nil.
func (s *seenFiles) check(name string, content []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	file, known := s.files[name]
	var read uint64
	for _, part := range file.spans {
		if part.start <= read {
			read = max(read, part.end)
		}
	}
	switch size, unchanged := uint64(len(content)), file.sum == sha256.Sum256(content); {
	case unchanged && read == size, !known && size == 0:
		return nil
	case !utf8.Valid(content) || slices.Contains(content, 0):
		return errors.New("exists, and is not text that you could read; to replace it, first remove it with a command")
	case !known:
		return fmt.Errorf("exists, and you have not read it; read it with %s first", toolReadFile)
	case !unchanged:
		return fmt.Errorf("has changed since you last read or wrote it; read it again with %s", toolReadFile)
	default:
		return fmt.Errorf("has %d bytes, and you have read only a part; go on with %s from offset %d", size, toolReadFile, read)
	}
}

// checkOverwrite refuses a write to a file that has content which the model has not seen.
func (s *server) checkOverwrite(ctx context.Context, name string) error {
	file, err := s.Sandbox.ReadFile(ctx, name)
	if errors.Is(err, client.ErrPathNotFound) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("not written: %w", err)
	}
	defer file.Close()
	if file.Info().GetSizeBytes() > maxReplaced {
		return fmt.Errorf("not written: %q exists, and is too large to read whole; change or remove it with a command", name)
	}
	content, err := io.ReadAll(file)
	if err != nil {
		return fmt.Errorf("not written: %w", err)
	}
	resolved, err := s.realPath(ctx, file.Info())
	if err != nil {
		return fmt.Errorf("not written: %w", err)
	}
	if err := s.seen.check(resolved, content); err != nil {
		return fmt.Errorf("not written: %q %w", name, err)
	}
	return nil
}

// realPath returns a file's path with no symbolic link in it, which is the same whichever way the model named the file.
func (s *server) realPath(ctx context.Context, file *cordonv1.FileInfo) (string, error) {
	resolved, rest := "/", strings.Split(string(file.GetPath()), "/")
	for links := 0; len(rest) > 0; {
		next := path.Join(resolved, rest[0])
		// The workspace's own path has no link in it.
		if rest = rest[1:]; spec.Within(next, resolved) || spec.Within(next, s.workspace()) {
			resolved = next
			continue
		}
		info, err := s.Sandbox.Lstat(ctx, next)
		if err != nil {
			return "", err
		}
		if info.GetType() != cordonv1.FileType_FILE_TYPE_SYMLINK {
			resolved = next
			continue
		}
		if links++; links > maxLinks {
			return "", fmt.Errorf("%q leads through too many symbolic links", file.GetPath())
		}
		target := string(info.GetLinkTarget())
		if rest = append(strings.Split(target, "/"), rest...); path.IsAbs(target) {
			resolved = "/"
		}
	}
	return resolved, nil
}
