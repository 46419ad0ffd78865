package profile

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// SystemDir holds the profiles of all of a machine's users.
const SystemDir = "/etc/cordon/profiles"

const shippedOrigin = "shipped"

//go:embed shipped/*.yaml
var shipped embed.FS

// Catalog is the profiles that a caller has: their own, then the machine's, then
// the shipped ones. A file is read only when its profile is needed, so a broken
// one stops nothing else.
type Catalog struct {
	// Notices say what was passed over.
	Notices []string

	// files has each name's paths, the one that counts first.
	files map[string][]string
	// parsed has the profiles that have been read.
	parsed map[string]*Profile
}

// NewCatalog lists the profiles.
func NewCatalog(env *userenv.Env) (*Catalog, error) { return newCatalog(env, SystemDir) }

func newCatalog(env *userenv.Env, systemDir string) (*Catalog, error) {
	c, dirs := &Catalog{files: map[string][]string{}, parsed: map[string]*Profile{}}, []string{systemDir}
	if config := env.Dir("XDG_CONFIG_HOME", ".config"); config != "" {
		dirs = slices.Insert(dirs, 0, filepath.Join(config, "cordon/profiles"))
	}
	for _, dir := range dirs {
		entries, err := os.ReadDir(dir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			// Under sudo -u, HOME may be another user's, and closed.
			if _, unreachable := os.Lstat(dir); unreachable == nil {
				return nil, fmt.Errorf("list the profiles: %w", err)
			}
		}
		for _, entry := range entries {
			switch file := filepath.Join(dir, entry.Name()); {
			case nameOf(file) == "":
			case !env.Trusted(file):
				c.Notices = append(c.Notices, file+" is ignored: it lies in the repository or where the sandbox can write")
			default:
				c.files[nameOf(file)] = append(c.files[nameOf(file)], file)
			}
		}
	}
	files, err := fs.Glob(shipped, "shipped/*")
	for _, file := range files {
		c.files[nameOf(file)] = append(c.files[nameOf(file)], file)
	}
	return c, err
}

// nameOf returns the name of the profile in a file, or "" if it can hold none.
func nameOf(file string) string {
	extension := filepath.Ext(file)
	name := strings.TrimSuffix(filepath.Base(file), extension)
	if !slices.Contains([]string{".yaml", ".yml", ".json"}, extension) || !isName(name) || name == Auto {
		return ""
	}
	return name
}

// Names returns every profile's name, sorted.
func (c *Catalog) Names() []string { return slices.Sorted(maps.Keys(c.files)) }

// Get reads a profile.
func (c *Catalog) Get(name string) (*Profile, error) {
	files := c.files[name]
	switch {
	case c.parsed[name] != nil:
		return c.parsed[name], nil
	case !isName(name) || nameOf(name) != "" && files == nil:
		return nil, fmt.Errorf("%q is not a profile's name; a profile is a file in ~/.config/cordon/profiles, and is chosen by its name alone", name)
	case files == nil:
		return nil, fmt.Errorf("there is no profile %q; the profiles are %s", name, strings.Join(c.Names(), ", "))
	case len(files) > 1 && filepath.Dir(files[0]) == filepath.Dir(files[1]):
		return nil, fmt.Errorf("%s and %s both define the profile %s; remove one", files[0], files[1], name)
	}
	data, origin, err := c.read(name)
	if err != nil {
		return nil, err
	}
	p, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", files[0], err)
	}
	p.Name, p.Origin, c.parsed[name] = name, origin, p
	return p, nil
}

// read returns the text of a profile that the catalog has.
func (c *Catalog) read(name string) (data []byte, origin string, err error) {
	if origin = c.files[name][0]; filepath.IsAbs(origin) {
		data, err = os.ReadFile(origin)
		return data, origin, err
	}
	data, err = shipped.ReadFile(origin)
	return data, shippedOrigin, err
}

// Expand returns the named profiles and those that they include, each once, and
// each before what it includes.
func (c *Catalog) Expand(names ...string) ([]*Profile, error) {
	var profiles []*Profile
	for queue := slices.Clone(names); len(queue) > 0; queue = queue[1:] {
		if slices.ContainsFunc(profiles, func(p *Profile) bool { return p.Name == queue[0] }) {
			continue
		}
		p, err := c.Get(queue[0])
		if err != nil {
			return nil, err
		}
		profiles, queue = append(profiles, p), append(queue, p.Include...)
	}
	return profiles, nil
}
