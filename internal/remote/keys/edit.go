package keys

import (
	"bytes"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/google/renameio/v2"
	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/model/yamlfile"
	"github.com/cordon/cordon/internal/process/flock"
)

// RandomHex returns n random bytes, in hexadecimal.
func RandomHex(n int) string {
	random := make([]byte, n)
	_, _ = rand.Read(random) // It never fails.
	return hex.EncodeToString(random)
}

// newSecret has the form that E2B's SDKs, and frameworks built on them, insist on.
func newSecret() string { return "e2b_" + RandomHex(20) }

// Add puts a new key in a file, which it makes if need be, and returns the key's secret.
func Add(path, name string) (string, error) {
	if err := checkName(name); err != nil {
		return "", err
	}
	secret := newSecret()
	return secret, edit(path, func(keys *yaml.Node) error {
		if index(keys, name) >= 0 {
			return fmt.Errorf("there is a key named %s already; `cordon-api keys rotate` gives it a new secret", name)
		}
		entry := &yaml.Node{Kind: yaml.MappingNode}
		member(entry, "id").SetString(RandomHex(8))
		member(entry, "hash").SetString(hashOf(secret))
		*member(keys, name) = *entry
		return nil
	})
}

// Rotate gives a key a new secret, which it returns. The key keeps all that it owns.
func Rotate(path, name string) (string, error) {
	secret := newSecret()
	return secret, edit(path, func(keys *yaml.Node) error {
		if index(keys, name) < 0 {
			return noSuchKey(name)
		}
		member(member(keys, name), "hash").SetString(hashOf(secret))
		return nil
	})
}

// Remove takes a key out of a file, and returns its id.
func Remove(path, name string) (id string, _ error) {
	err := edit(path, func(keys *yaml.Node) error {
		at := index(keys, name)
		if at < 0 {
			return noSuchKey(name)
		}
		id = member(keys.Content[at+1], "id").Value
		keys.Content = slices.Delete(keys.Content, at, at+2)
		return nil
	})
	return id, err
}

func noSuchKey(name string) error { return fmt.Errorf("there is no key named %s", name) }

// index returns where a mapping has a name, or -1.
func index(mapping *yaml.Node, name string) int {
	for at := 0; at < len(mapping.Content); at += 2 {
		if mapping.Content[at].Value == name {
			return at
		}
	}
	return -1
}

// member returns the value that a mapping has for a name, and adds one if there is none.
func member(mapping *yaml.Node, name string) *yaml.Node {
	if at := index(mapping, name); at >= 0 {
		return mapping.Content[at+1]
	}
	key, value := &yaml.Node{}, &yaml.Node{}
	key.SetString(name)
	mapping.Content = append(mapping.Content, key, value)
	return value
}

// edit changes a file's mapping of keys, and keeps its comments, owner and mode.
func edit(path string, change func(keys *yaml.Node) error) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	lock, err := flock.Dir(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer lock.Close()
	text, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if text, err = edited(text, change); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if err := replace(path, text); err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return lock.Sync()
}

func edited(text []byte, change func(keys *yaml.Node) error) ([]byte, error) {
	top, err := yamlfile.Parse(text)
	if err != nil {
		return nil, err
	}
	if top.Kind == yaml.MappingNode && len(top.Content) == 0 {
		*member(top, "version") = yaml.Node{Kind: yaml.ScalarNode, Value: strconv.Itoa(fileVersion)}
	} else if _, err := parse(text); err != nil {
		return nil, err
	}
	keys := member(top, "keys")
	if len(keys.Content) == 0 {
		keys.Kind, keys.Tag, keys.Value, keys.Style = yaml.MappingNode, "", "", 0
	}
	if err := change(keys); err != nil {
		return nil, err
	}
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(top), encoder.Close()); err != nil {
		return nil, err
	}
	// A key that is removed may have had an anchor that others refer to.
	if _, err := parse(out.Bytes()); err != nil {
		return nil, fmt.Errorf("the change would break the file: %w", err)
	}
	return out.Bytes(), nil
}

func replace(path string, text []byte) error {
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o600), renameio.WithExistingPermissions())
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // It does nothing after a success.
	if old, err := os.Stat(path); err == nil {
		owner := old.Sys().(*syscall.Stat_t)
		if err := file.Chown(int(owner.Uid), int(owner.Gid)); err != nil {
			return err
		}
	}
	if _, err := file.Write(text); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}
