package mcpserver

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/client/gate"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	maxRead = 64 << 10
	// maxListed is how many entries the model gets, and maxWalked how many are
	// looked at to find them.
	maxListed = 1000
	maxWalked = 500_000
)

type readInput struct {
	Path   string `json:"path" jsonschema:"absolute, or relative to the workspace"`
	Offset uint32 `json:"offset,omitempty" jsonschema:"the first byte to read; default: 0"`
}

type writeInput struct {
	Path    string `json:"path" jsonschema:"absolute, or relative to the workspace"`
	Content string `json:"content" jsonschema:"the whole of the file"`
}

type listInput struct {
	Path      string `json:"path,omitempty" jsonschema:"a directory; default: the workspace"`
	Recursive bool   `json:"recursive,omitempty" jsonschema:"also list what its directories hold, except .git"`
}

func (in readInput) subject() string  { return in.Path }
func (in writeInput) subject() string { return in.Path }
func (in listInput) subject() string  { return in.Path }

func (s *server) addFileTools() {
	add(s, gate.KindReadOnly, &mcp.Tool{
		Name:        toolReadFile,
		Description: fmt.Sprintf("Reads a UTF-8 text file in the sandbox, %d KiB at a time.", maxRead>>10),
	}, s.readFile)
	add(s, gate.KindFile, &mcp.Tool{
		Name: toolWriteFile,
		Description: "Creates or replaces a text file in the sandbox in one step, and makes its missing directories. " +
			"To replace a file, first read all of it with " + toolReadFile + ", and again if it has changed since.",
	}, s.writeFile)
	add(s, gate.KindReadOnly, &mcp.Tool{
		Name:        toolListFiles,
		Description: fmt.Sprintf("Lists a directory in the sandbox, with the sizes of its files. At most %d entries.", maxListed),
	}, s.listFiles)
}

func (s *server) readFile(ctx context.Context, in readInput) (*mcp.CallToolResult, error) {
	if err := cmdline.RefuseTilde(in.Path); err != nil {
		return nil, err
	}
	file, err := s.Sandbox.ReadFile(ctx, in.Path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size, offset := file.Info().GetSizeBytes(), uint64(in.Offset)
	if offset > size {
		return nil, fmt.Errorf("offset %d is past the end of %q, which has %d bytes", offset, in.Path, size)
	}
	data, sum := make([]byte, min(size-offset, maxRead)), sha256.New()
	if _, err := io.CopyN(sum, file, int64(offset)); err != nil {
		return nil, err
	}
	if _, err := io.ReadFull(io.TeeReader(file, sum), data); err != nil {
		return nil, err
	}
	more := offset+uint64(len(data)) < size
	// A character that the limit has cut belongs to the next part.
	if more {
		data = clip.TrimEnd(data)
	}
	// Invalid bytes are not replaced, since the model would corrupt the file by writing it
	// back.
	if !utf8.Valid(data) || slices.Contains(data, 0) {
		return nil, fmt.Errorf("%q (%d bytes) is not UTF-8 text from offset %d; look at it with a command such as od", in.Path, size, offset)
	}
	if size <= maxReplaced {
		if _, err := io.Copy(sum, file); err != nil {
			return nil, err
		}
		name, err := s.realPath(ctx, file.Info())
		if err != nil {
			return nil, err
		}
		s.seen.add(name, digest(sum.Sum(nil)), span{offset, offset + uint64(len(data))})
	}
	if more {
		return text(string(data), fmt.Sprintf("The file has %d bytes. Go on with offset %d.", size, offset+uint64(len(data)))), nil
	}
	return text(string(data)), nil
}

func (s *server) writeFile(ctx context.Context, in writeInput) (*mcp.CallToolResult, error) {
	if err := cmdline.RefuseTilde(in.Path); err != nil {
		return nil, err
	}
	s.seen.writing.Lock()
	defer s.seen.writing.Unlock()
	if err := s.checkOverwrite(ctx, in.Path); err != nil {
		return nil, err
	}
	info, err := s.Sandbox.WriteFile(ctx, in.Path, strings.NewReader(in.Content))
	if err != nil {
		return nil, err
	}
	lines := []string{fmt.Sprintf("wrote %d bytes to %s", info.GetSizeBytes(), oneLine(string(info.GetPath())))}
	// The write has succeeded even if the file has gone again by now.
	if name, err := s.realPath(ctx, info); err == nil {
		s.seen.add(name, sha256.Sum256([]byte(in.Content)), span{0, uint64(len(in.Content))})
		if slices.ContainsFunc(s.heldPaths(ctx), func(held string) bool { return spec.Within(held, name) }) {
			lines = append(lines, s.describeHeld([]string{name}))
		}
	}
	return text(strings.Join(lines, "\n")), nil
}

func (s *server) listFiles(ctx context.Context, in listInput) (*mcp.CallToolResult, error) {
	if err := cmdline.RefuseTilde(in.Path); err != nil {
		return nil, err
	}
	// To ListFiles a missing directory is an empty one.
	top, err := s.Sandbox.Stat(ctx, cmp.Or(in.Path, "."))
	if err != nil {
		return nil, err
	}
	if top.GetType() != cordonv1.FileType_FILE_TYPE_DIRECTORY {
		return text(describe(in.Path, top)), nil
	}
	prefix := strings.TrimSuffix(string(top.GetPath()), "/") + "/"
	entries, walked := map[string]*cordonv1.FileInfo{}, 0
	var notes []string
	for info, err := range s.Sandbox.ListFiles(ctx, string(top.GetPath()), client.ListFilesOptions{AllTypes: true, Shallow: !in.Recursive}) {
		if err != nil {
			if walked == 0 {
				return nil, err
			}
			notes = append(notes, "The list may be incomplete: "+err.Error())
			break
		}
		if walked++; walked > maxWalked {
			notes = append(notes, "The list may be incomplete: there are too many files beneath this directory.")
			break
		}
		name := strings.TrimPrefix(string(info.GetPath()), prefix)
		if !strings.Contains("/"+name, "/.git/") {
			entries[name] = info
		}
	}

	// If the list is too long, the deepest entries are left out.
	names := slices.SortedFunc(maps.Keys(entries), func(a, b string) int {
		return cmp.Or(strings.Count(a, "/")-strings.Count(b, "/"), strings.Compare(a, b))
	})
	if len(names) > maxListed {
		notes = append(notes, fmt.Sprintf("%d more entries are left out.", len(names)-maxListed))
		names = names[:maxListed]
	}
	slices.Sort(names)
	for i, name := range names {
		names[i] = describe(name, entries[name])
	}
	return text(append([]string{cmp.Or(strings.Join(names, "\n"), "The directory is empty.")}, notes...)...), nil
}

func describe(name string, info *cordonv1.FileInfo) string {
	switch name = oneLine(name); info.GetType() {
	case cordonv1.FileType_FILE_TYPE_DIRECTORY:
		return name + "/"
	case cordonv1.FileType_FILE_TYPE_SYMLINK:
		return name + " -> " + oneLine(string(info.GetLinkTarget()))
	case cordonv1.FileType_FILE_TYPE_REGULAR:
		return fmt.Sprintf("%s (%d bytes)", name, info.GetSizeBytes())
	default:
		return name + " (special)"
	}
}

// oneLine quotes a name that would not read as itself.
func oneLine(name string) string {
	if quoted := strconv.Quote(name); quoted[1:len(quoted)-1] != name {
		return quoted
	}
	return name
}
