// Package home fills an agent's lasting home with the user's own instructions, skills and settings,
// less their secrets, and keeps those up to date without undoing what the agent has saved.
//
// It runs with the user's rights. It only reads the originals, and reaches the home through a
// sandbox's file calls, so nothing that a workload has left there can lead it to a file of the host's.
package home

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/spec"
)

// The bounds on what is copied from the user's own files.
const (
	maxFiles      = 2000
	maxDepth      = 16
	maxFileBytes  = 4 << 20
	maxTotalBytes = 64 << 20
	// maxSettingsBytes leaves room for the histories that some agents keep among their settings.
	maxSettingsBytes = 32 << 20
)

// Content is what a home is to have. Its paths are those inside the sandbox.
type Content struct {
	// Dir is the home's path.
	Dir string
	// Fixed are a profile's files, which each start puts back. In a file of settings, only their own values are.
	Fixed map[string]string
	// Defaults are a profile's files that the user's own, and then the agent, may change. Text follows the user's own.
	Defaults map[string]string
	// Logins are files that each start writes whole, and that go when they are no longer wanted.
	Logins map[string]string
	// Originals are the user's own files and directories.
	Originals []Original
	// Secrets are left out of the copies, as is whatever looks like a secret.
	Secrets []string
	// Env tells which of the host's paths a workload could have written.
	Env *userenv.Env
}

// Original is a file or directory of the user's.
type Original struct {
	// Source is its path on the host, and Target its path inside.
	Source, Target string
	// Only, unless it is nil, and Omit choose among the values of a file of settings.
	Only, Omit []Field
	// Variables has patterns for the names that are copied from "env" at the top of a file of settings.
	Variables []string
}

// copied is a file among the originals that is copied as text, and not merged as settings.
type copied struct {
	source string
	info   fs.FileInfo
}

// stamp changes whenever the file does, or the text that is added to it.
func (c copied) stamp(addition string) string {
	stat := c.info.Sys().(*syscall.Stat_t)
	return fmt.Sprint(stat.Ino, stat.Size, stat.Ctim.Nano(), crc32.ChecksumIEEE([]byte(addition)))
}

// A lister finds the files to copy.
type lister struct {
	env *userenv.Env
	// files are by their paths inside.
	files   map[string]copied
	entries int
	bytes   int64
	notices []string
}

// add lists a file, or the files beneath a directory. The user's own links, at the top and one level
// down, may lead anywhere. Deeper ones came with a skill, and must stay within it, at root.
func (l *lister) add(source, target, root string, depth int) {
	resolved, err := filepath.EvalSymlinks(source)
	if err != nil {
		return
	}
	if depth <= 1 {
		root = resolved
	}
	info, err := os.Stat(resolved)
	switch l.entries++; {
	case err != nil || depth > maxDepth:
	case info.IsDir() && depth > 0 && spec.Within(resolved, realDir(source)):
		// It is a link to a directory above itself.
	case !l.env.Trusted(source):
		l.notices = append(l.notices, fmt.Sprintf("%s is left out of the agent's home: it %v", source, userenv.ErrUntrusted))
	case !spec.Within(root, resolved):
		l.notices = append(l.notices, fmt.Sprintf("%s is left out of the agent's home: it leads out of %s", source, root))
	case info.IsDir():
		l.addEntries(source, target, root, depth)
	case !info.Mode().IsRegular():
	case info.Size() > maxFileBytes:
		l.notices = append(l.notices, fmt.Sprintf("%s is left out of the agent's home: it has over %d MiB", source, maxFileBytes>>20))
	default:
		l.files[target], l.bytes = copied{resolved, info}, l.bytes+info.Size()
	}
}

func realDir(name string) string {
	dir, _ := userenv.FollowLinks("/", filepath.Dir(name))
	return dir
}

func (l *lister) addEntries(source, target, root string, depth int) {
	entries, _ := os.ReadDir(source) // The agent could not read it either.
	for _, entry := range entries {
		if l.isFull() {
			return
		}
		name := entry.Name()
		// Those are a version control's, a package manager's or the agent's own.
		if isSkipped := name[0] == '.' || name == "node_modules" || name == "__pycache__"; !isSkipped || entry.Type().IsRegular() {
			l.add(filepath.Join(source, name), path.Join(target, name), root, depth+1)
		}
	}
}

func (l *lister) isFull() bool {
	return len(l.files) >= maxFiles || l.entries >= 2*maxFiles || l.bytes >= maxTotalBytes
}

// ReadSettings reads a file of the user's settings. It returns nil if there is none.
func ReadSettings(env *userenv.Env, source string) (Settings, error) {
	text, err := ReadFile(env, source)
	if text == nil {
		return nil, err
	}
	return Parse(source, text)
}

// ReadFile reads a regular file of the user's, which no workload could have written. It returns nil if there is none.
func ReadFile(env *userenv.Env, source string) ([]byte, error) {
	// O_NONBLOCK keeps the open from waiting at a FIFO.
	file, err := os.OpenFile(source, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil, nil
	} else if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer file.Close()
	if !env.Trusted(source) {
		return nil, fmt.Errorf("it %w", userenv.ErrUntrusted)
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	return readBounded(file)
}

func readBounded(r io.Reader) ([]byte, error) {
	text, err := io.ReadAll(io.LimitReader(r, maxSettingsBytes+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxSettingsBytes {
		return nil, fmt.Errorf("it has over %d MiB", maxSettingsBytes>>20)
	}
	return text, nil
}

// relocate returns value with the paths of the originals replaced by those of their copies, so that
// a setting finds the script that it names.
func relocate(value any, paths *strings.Replacer) any {
	switch value := value.(type) {
	case string:
		return paths.Replace(value)
	case []any:
		for i, item := range value {
			value[i] = relocate(item, paths)
		}
	case Settings:
		for key, item := range value {
			value[key] = relocate(item, paths)
		}
	}
	return value
}
