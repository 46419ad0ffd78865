package trust

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"syscall"

	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/process/atomicfile"
)

const version = 1

// A Request is what a spec file asks for beyond its repository.
type Request struct {
	// Repository is the top of the repository that holds the file, or empty if there is none.
	Repository string
	// Asks lists, as "key: value", the settings that need consent. It is empty if Repository is.
	Asks []string
	// Unnamed is set for a file that is used without being named, so that all of it needs consent.
	Unnamed bool

	path, digest string
}

// record is the stored form of the user's consent, for one spec file.
type record struct {
	Version int    `json:"version"`
	Path    string `json:"path"`
	SHA256  string `json:"sha256"`
	// Asks are stored besides the hash, since an unchanged file can ask for more if a symbolic link
	// in one of its paths is given a new target.
	Asks []string `json:"asks"`
}

// Examine lists what a spec file, loaded from path, asks for. Call it before any flag
// edits the spec.
func Examine(path string, file specfile.File) Request {
	r := Request{Repository: repositoryOf(path, accountHome), path: recordedPath(path), digest: fmt.Sprintf("%x", file.SHA256)}
	if r.Repository != "" {
		r.Asks = asks(file, r.Repository, rules())
	}
	return r
}

// ExamineUnnamed is Examine for a file that supctl finds by itself, in a repository or not. The user
// has not chosen it, so even a public host needs consent.
func ExamineUnnamed(path string, file specfile.File) Request {
	r := Examine(path, file)
	groups := rules()
	maps.DeleteFunc(groups, func(_ string, how rule) bool { return how != group })
	r.Repository, r.Unnamed = cmp.Or(r.Repository, filepath.Dir(r.path)), true
	r.Asks = asks(file, r.Repository, groups)
	return r
}

// recordedPath returns the absolute path under which a spec file is recorded. Links are resolved in
// the directory, but not in the last element.
func recordedPath(path string) string {
	dir, name := filepath.Split(path)
	dir, _ = userenv.FollowLinks(resolve(workingDir()), dir)
	return filepath.Join(dir, name)
}

// A Status says whether the user has consented to a Request.
type Status int

const (
	// Unknown is a file that has no record.
	Unknown Status = iota
	// Changed is a file whose record is for other content, lacks one of the asks, or is damaged.
	Changed
	// Trusted is a file that may be used.
	Trusted
)

// Status looks the request up. One that asks for nothing is Trusted.
func (r Request) Status() (Status, error) {
	if len(r.Asks) == 0 {
		return Trusted, nil
	}
	name, err := r.recordPath()
	if err != nil {
		return Unknown, err
	}
	text, err := os.ReadFile(name)
	if errors.Is(err, fs.ErrNotExist) {
		return Unknown, nil
	}
	if err != nil {
		return Unknown, err
	}
	var stored record
	// A damaged record is no consent, and the next one replaces it.
	if err := json.Unmarshal(text, &stored); err != nil {
		stored.SHA256 = ""
	}
	if stored.Version > version {
		return Unknown, fmt.Errorf("%s has version %d, and this supctl reads %d; use a newer one, or remove that file", name, stored.Version, version)
	}
	granted := map[string]bool{}
	for _, ask := range stored.Asks {
		granted[ask] = true
	}
	for _, ask := range r.Asks {
		if stored.SHA256 != r.digest || !granted[ask] {
			return Changed, nil
		}
	}
	return Trusted, nil
}

// Record stores the user's consent, replacing any earlier record for the same file.
func (r Request) Record() error {
	name, err := r.recordPath()
	if err != nil {
		return err
	}
	text, err := json.MarshalIndent(record{version, r.path, r.digest, r.Asks}, "", "  ")
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(name), 0o700)); err != nil {
		return err
	}
	return atomicfile.Write(name, append(text, '\n'))
}

// Revoke removes the record of the spec file at path, which need not exist any more.
// It reports whether there was one.
func Revoke(path string) (bool, error) {
	name, err := Request{path: recordedPath(path)}.recordPath()
	if err == nil {
		err = os.Remove(name)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// recordPath returns the path of the request's record. It fails if anybody but the user
// could have written there: a tool such as direnv lets a repository set the variables that
// choose the directory.
func (r Request) recordPath() (string, error) {
	var distrusted []string
	if r.Repository != "" {
		distrusted = []string{r.Repository}
	}
	env := userenv.New(os.Environ(), distrusted...)
	if env.Home() == "" {
		env = env.With(map[string]string{"HOME": accountHome()})
	}
	state := env.Dir("XDG_STATE_HOME", ".local/state")
	if state == "" {
		return "", errors.New("there is no place for the record of trusted files; set HOME or XDG_STATE_HOME to an absolute path")
	}
	dir := filepath.Join(state, "cordon", "trust")
	name := filepath.Join(dir, fmt.Sprintf("%x.json", sha256.Sum256([]byte(r.path))))
	if other := repositoryOf(name, env.Home); other != "" || !env.Trusted(name) {
		return "", fmt.Errorf("the record of trusted files would be %s, which the repository %s could have written; set XDG_STATE_HOME to a directory outside it",
			dir, cmp.Or(other, r.Repository, "here"))
	}
	// Under sudo -E, the nearest directory that exists is another user's.
	for at := dir; ; at = filepath.Dir(at) {
		info, err := os.Stat(at)
		if err != nil && at != "/" {
			continue
		}
		if err != nil {
			return "", err
		}
		owner := int(info.Sys().(*syscall.Stat_t).Uid)
		if owner != os.Geteuid() && (owner != 0 || at == dir) || at == dir && info.Mode()&0o022 != 0 {
			return "", fmt.Errorf("the record of trusted files would be %s, but another user can write %s; set XDG_STATE_HOME to a directory of your own", dir, at)
		}
		return name, nil
	}
}
