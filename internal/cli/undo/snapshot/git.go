package snapshot

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/cli/undo/coprocess"
)

// gitPatience bounds the wait for one answer from git.
const gitPatience = time.Minute

// scratchRepository is a git directory of the store's own, in which git reads saved copies of a project's files.
type scratchRepository struct {
	store *Store
	dir   string
}

// newScratch makes a repository whose objects have sums of this length. files gives the saved files to put in it, by name.
func (s *Store) newScratch(length int, files map[string]*Entry) (*scratchRepository, error) {
	if s.Git == "" {
		return nil, errors.New("git is not on your PATH")
	}
	dir, err := os.MkdirTemp(s.path(scratchDir), "")
	if err != nil {
		return nil, err
	}
	config := "[core]\nrepositoryformatversion = 1\nfsmonitor = false\nhooksPath = /dev/null\n"
	if length == sha256.Size {
		config += "[extensions]\nobjectFormat = sha256\n"
	}
	err = errors.Join(os.Mkdir(dir+"/refs", 0o700), os.Mkdir(dir+"/objects", 0o700), os.Mkdir(dir+"/info", 0o700),
		os.WriteFile(dir+"/HEAD", []byte("ref: refs/heads/main\n"), 0o600), os.WriteFile(dir+"/config", []byte(config), 0o600))
	for name, e := range files {
		if e.copied() {
			err = errors.Join(err, os.Symlink(s.contentPath(e.Sum), filepath.Join(dir, name)))
		}
	}
	return &scratchRepository{s, dir}, err
}

// command prepares git to run in the scratch repository. It reads objects from the given directories.
func (r *scratchRepository) command(ctx context.Context, objects []string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, r.store.Git, args...)
	var quoted []string
	for _, dir := range objects {
		quoted = append(quoted, `"`+strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(dir)+`"`)
	}
	cmd.Env = slices.DeleteFunc(slices.Clone(r.store.Env), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return strings.HasPrefix(name, "GIT_") && !slices.Contains([]string{"GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"}, name)
	})
	cmd.Env = append(cmd.Env, "GIT_DIR="+r.dir, "GIT_ALTERNATE_OBJECT_DIRECTORIES="+strings.Join(quoted, ":"), "GIT_ALLOW_PROTOCOL=", "GIT_FLUSH=1")
	cmd.Dir = r.dir
	return cmd
}

// listIndex returns the entries of a saved index, as `git ls-files --stage -v -z` prints them.
// files has the index and its shared indexes, and objects is needed for a sparse one.
func (s *Store) listIndex(ctx context.Context, length int, files map[string]*Entry, objects []string) (string, error) {
	scratch, err := s.newScratch(length, files)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, gitPatience)
	defer cancel()
	cmd := scratch.command(ctx, objects, "ls-files", "--stage", "-v", "-z")
	cmd.Env = append(cmd.Env, "GIT_FLUSH=0")
	out, err := cmd.Output()
	return string(out), err
}

// blobSize returns the size of an object, or -1 if git does not say.
func (s *Store) blobSize(ctx context.Context, objects []string, name string) int64 {
	scratch, err := s.newScratch(len(name)/2, nil)
	if err != nil {
		return -1
	}
	ctx, cancel := context.WithTimeout(ctx, gitPatience)
	defer cancel()
	out, _ := scratch.command(ctx, objects, "cat-file", "-s", name).Output()
	size, err := strconv.ParseInt(strings.TrimSpace(string(out)), 10, 64)
	if err != nil {
		return -1
	}
	return size
}

// isIndexFile reports whether a name in a git directory is the index or a part of it.
func isIndexFile(name string) bool { return name == "index" || strings.HasPrefix(name, "sharedindex.") }

// parseIndex maps each path in listIndex's output to the hexadecimal name of its object, and
// each directory above one to "". The paths are joined to top.
func parseIndex(listing, top string) map[string]string {
	tracked := make(map[string]string, len(listing)/64)
	for line := range strings.SplitSeq(listing, "\x00") {
		// A line is "H 100644 OBJECT 0\tPATH".
		const beforeObject, afterObject = len("H 100644 "), len(" 0")
		head, name, _ := strings.Cut(line, "\t")
		if len(head) < beforeObject+afterObject {
			continue
		}
		name = join(top, strings.TrimSuffix(name, "/"))
		tracked[name] = head[beforeObject : len(head)-afterObject]
		for parent := range parents(name) {
			if _, known := tracked[parent]; known {
				break
			}
			tracked[parent] = ""
		}
	}
	return tracked
}

// isHexOf reports whether text is sum in hexadecimal.
func isHexOf(text, sum string) bool {
	var buffer [2 * sha256.Size]byte
	return text != "" && text == string(hex.AppendEncode(buffer[:0], []byte(sum)))
}

// ignoreRules asks git which paths of a working tree are ignored. Git starts at the first question.
type ignoreRules struct {
	store *Store
	// top is the working tree's path as in an Entry, and onHost is its real path.
	top, onHost string
	exclude     *Entry

	mu     sync.Mutex
	git    *coprocess.Process
	failed bool
}

// ignored returns the paths that git ignores. If git fails, none are, so that more is saved.
func (r *ignoreRules) ignored(ctx context.Context, names []string) map[string]bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.git == nil && !r.failed {
		r.failed = r.start(ctx) != nil
	}
	if r.failed {
		return nil
	}
	var request bytes.Buffer
	for _, name := range names {
		// With "./", a leading colon is no pathspec magic.
		rest, _ := beneath(r.top, name)
		request.WriteString("./" + rest + "\x00")
	}
	ignored := map[string]bool{}
	r.failed = r.git.Ask(request.Bytes(), gitPatience, func(out *bufio.Reader) (err error) {
		for _, name := range names {
			var fields [4]string // The source, its line, the pattern and the path.
			for i := range fields {
				if fields[i], err = out.ReadString(0); err != nil {
					return err
				}
			}
			ignored[name] = fields[2] != "\x00" && fields[2][0] != '!'
		}
		return nil
	}) != nil
	return ignored
}

func (r *ignoreRules) start(ctx context.Context) error {
	scratch, err := r.store.newScratch(0, map[string]*Entry{"info/exclude": r.exclude})
	if err != nil {
		return err
	}
	cmd := scratch.command(ctx, nil, "--work-tree", r.onHost, "check-ignore", "--no-index", "--stdin", "-z", "--verbose", "--non-matching")
	cmd.Dir = r.onHost
	r.git, err = coprocess.Start(cmd)
	return err
}

// objectDirs returns the directories in which to look for a git directory's objects: the store's
// links and, if some objects were not saved, the repository's own.
func (s *Store) objectDirs(root, gitDir string, complete bool) []string {
	if complete {
		return []string{s.objectsPath(gitDir)}
	}
	return []string{s.objectsPath(gitDir), realPath(root, path.Join(gitDir, "objects"))}
}

// realPath returns the host's path for an Entry's.
func realPath(root, name string) string {
	if path.IsAbs(name) {
		return name
	}
	return path.Join(root, name)
}

// extract copies the files' contents from a repository's objects into the store.
func (s *Store) extract(ctx context.Context, objects []string, files []*Entry) error {
	scratch, err := s.newScratch(len(files[0].Sum), nil)
	if err != nil {
		return err
	}
	git, err := coprocess.Start(scratch.command(ctx, objects, "cat-file", "--batch=%(objectsize)"))
	if err != nil {
		return err
	}
	defer git.Stop()
	for _, e := range files {
		err := git.Ask(fmt.Appendf(nil, "%x\n", e.Sum), gitPatience, func(out *bufio.Reader) error {
			if size, _ := out.ReadString('\n'); size != strconv.FormatInt(e.Stamp.Size, 10)+"\n" {
				return fmt.Errorf("git no longer has the object %x", e.Sum)
			}
			_, err := s.addContent(out, e.Stamp.Size, len(e.Sum))
			_, _ = out.ReadByte() // A newline follows the content.
			return err
		})
		if err != nil {
			return fmt.Errorf("%s cannot be restored: %w", e.Path, err)
		}
	}
	return nil
}
