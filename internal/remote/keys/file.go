// Package keys keeps cordon-api's API keys: the file that holds their hashes and
// limits, and the check of each request against it. It needs no privilege.
package keys

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"os"
	"regexp"
	"time"

	registry "github.com/google/go-containerregistry/pkg/name"
	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/yamlfile"
)

// fileVersion is the version of the keys file's format.
const fileVersion = 1

// Key is one tenant. It is not to be changed.
type Key struct {
	Name string `yaml:"-"`
	// ID marks what the key owns. It outlasts a rotation, and a later key of the same name has another.
	ID       string `yaml:"id"`
	Hash     string `yaml:"hash"`
	Settings `yaml:",inline"`
}

// Settings is what the operator gives a key. The counts are for one node.
type Settings struct {
	// Sandboxes counts paused ones too.
	Sandboxes int `yaml:"sandboxes"`
	Snapshots int `yaml:"snapshots"`
	Volumes   int `yaml:"volumes"`
	// Memory, CPUs and Disk are the most that one sandbox may have.
	Memory config.Size `yaml:"memory"`
	CPUs   float64     `yaml:"cpus"`
	Disk   config.Size `yaml:"disk"`
	// VolumeSize is that of each new volume.
	VolumeSize config.Size `yaml:"volume_size"`
	// Uploads is the most that its unfinished builds may have uploaded together.
	Uploads config.Size `yaml:"uploads"`
	// Images is the most that the images which its builds have pulled may take together.
	Images config.Size `yaml:"images"`
	// Registries are hosts that its builds may pull from, even at a private address or outside Network.
	Registries []string `yaml:"registries"`
	// MaxTimeout is how far ahead a sandbox's end may be set.
	MaxTimeout time.Duration `yaml:"max_timeout"`
	// Rate is the number of calls with the API key in a second.
	Rate int `yaml:"rate"`
	// Requests is the number in progress at once, streams and requests to ports included.
	Requests  int       `yaml:"requests"`
	Network   Ceiling   `yaml:"network"`
	Isolation Isolation `yaml:"isolation"`
	// Templates are those that the operator names. A key's own are added to the defaults.
	Templates map[string]Template `yaml:"templates"`
}

// Template is an image or a snapshot that the operator has given a name.
type Template struct {
	// Image is a registry's reference, or an absolute path on the supervisor's host.
	Image string `yaml:"image"`
	// Snapshot is one that cordon-api's user owns.
	Snapshot string `yaml:"snapshot"`
}

func builtInSettings() Settings {
	return Settings{
		Sandboxes: 1000, Snapshots: 1000, Volumes: 100, Memory: 4 << 30, CPUs: 2, Disk: 16 << 30,
		VolumeSize: 1 << 30, Uploads: 1 << 30, Images: 16 << 30, MaxTimeout: 24 * time.Hour, Rate: 500, Requests: 1024,
	}
}

var (
	nameForm = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)
	idForm   = regexp.MustCompile(`^[0-9a-f]{16}$`)
	hashForm = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)
)

// hashOf needs no salt or stretching, since a key is 160 random bits.
func hashOf(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return "sha256:" + hex.EncodeToString(sum[:])
}

// Load returns the keys in a file, in its order.
func Load(path string) ([]*Key, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	keys, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return keys, nil
}

func parse(text []byte) ([]*Key, error) {
	top, err := yamlfile.Parse(text)
	if err != nil {
		return nil, err
	}
	file := struct {
		Version  int       `yaml:"version"`
		Defaults Settings  `yaml:"defaults"`
		Keys     yaml.Node `yaml:"keys"`
	}{Defaults: builtInSettings()}
	if err := yamlfile.Decode(top, &file); err != nil {
		return nil, err
	}
	if file.Version != fileVersion {
		return nil, fmt.Errorf("this release reads a keys file that has `version: %d`", fileVersion)
	}
	if err := refuseEmptyCeiling(member(top, "defaults")); err != nil {
		return nil, err
	}
	if file.Keys.IsZero() || yamlfile.IsNull(&file.Keys) {
		return nil, nil
	}
	pairs, err := yamlfile.Pairs(&file.Keys)
	if err != nil {
		return nil, err
	}
	var keys []*Key
	owners := map[string]string{}
	for _, pair := range pairs {
		key, err := parseKey(pair, file.Defaults)
		if err != nil {
			return nil, err
		}
		for _, unique := range []string{key.ID, key.Hash} {
			if other, taken := owners[unique]; taken {
				return nil, yamlfile.Errorf(pair.Key, "%s has the id or the hash of %s; make each key with `cordon-api keys add`", key.Name, other)
			}
			owners[unique] = key.Name
		}
		keys = append(keys, key)
	}
	return keys, nil
}

func parseKey(pair yamlfile.Pair, defaults Settings) (*Key, error) {
	key := &Key{Name: pair.Key.Value, Settings: defaults}
	key.Templates = nil
	if err := yamlfile.Decode(pair.Value, key); err != nil {
		return nil, err
	}
	if err := refuseEmptyCeiling(pair.Value); err != nil {
		return nil, err
	}
	own := key.Templates
	key.Templates = map[string]Template{}
	maps.Copy(key.Templates, defaults.Templates)
	maps.Copy(key.Templates, own)
	if err := key.check(); err != nil {
		return nil, yamlfile.Errorf(pair.Key, "%s: %v", key.Name, err)
	}
	return key, nil
}

func checkName(name string) error {
	if !nameForm.MatchString(name) {
		return fmt.Errorf("%q is not a name: use at most 63 letters, digits, '.', '_' or '-', starting with a letter or digit", name)
	}
	return nil
}

func (k *Key) check() error {
	if err := checkName(k.Name); err != nil {
		return err
	}
	if !idForm.MatchString(k.ID) || !hashForm.MatchString(k.Hash) {
		return fmt.Errorf("a key needs the id and the hash that `cordon-api keys add` writes")
	}
	if min(k.Sandboxes, k.Snapshots, k.Volumes) < 0 {
		return fmt.Errorf("sandboxes, snapshots and volumes cannot be negative")
	}
	if min(k.Rate, k.Requests) < 1 || k.CPUs <= 0 || k.MaxTimeout < time.Second {
		return fmt.Errorf("rate, requests, cpus and max_timeout must be above zero")
	}
	if min(k.Memory, k.Disk, k.VolumeSize) < 8<<20 {
		return fmt.Errorf("memory, disk and volume_size must be at least 8MiB, and need a unit")
	}
	for _, host := range k.Registries {
		if _, err := registry.NewRegistry(host, registry.StrictValidation); err != nil {
			return fmt.Errorf("registries: %q is not HOST or HOST:PORT", host)
		}
	}
	for name, template := range k.Templates {
		if (template.Image == "") == (template.Snapshot == "") {
			return fmt.Errorf("the template %s needs either an image or a snapshot", name)
		}
	}
	return nil
}
