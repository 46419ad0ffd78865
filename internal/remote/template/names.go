package template

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// Base names the template that every key has.
	Base = "base"
	// DefaultTag is the one that a name without a tag stands for.
	DefaultTag = "default"
	maxTags    = 64
)

var (
	nameForm = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,127}$`)
	// idForm matches the id of a template or a build, with or without a node's tag.
	idForm = regexp.MustCompile(`^[0-9a-f]{16}([0-9a-f]{12})?$`)
)

// ref is a template or one of its builds, as a client names it: [KEY/]NAME[:TAG], where an id may stand
// for the name, and a build's id for the tag.
type ref struct{ name, tag string }

func parseRef(key *keys.Key, text string) ref {
	name, tag, _ := strings.Cut(strings.ToLower(text), ":")
	return ref{strings.TrimPrefix(name, strings.ToLower(key.Name)+"/"), tag}
}

// id returns the template's id, without a node's tag. That of a name is the same on every node, and
// for every build. An id opens nothing to another key, since each lookup is among one key's snapshots.
func (r ref) id(key *keys.Key) string {
	if idForm.MatchString(r.name) {
		return r.name[:node.IDLength]
	}
	sum := sha256.Sum256([]byte(key.ID + "/" + r.name))
	return hex.EncodeToString(sum[:])[:node.IDLength]
}

func (r ref) tagOrDefault() string { return cmp.Or(r.tag, DefaultTag) }

// Target is what a new build or snapshot is to be called.
type Target struct {
	// Name is empty for a snapshot that has only an id.
	Name string
	// ID ends with this node's tag.
	ID   string
	Tags []string
}

// NewTarget checks a name, which may have a tag, and further tags.
func (c *Catalog) NewTarget(key *keys.Key, name string, tags []string) (Target, error) {
	r := parseRef(key, name)
	if err := checkName("name", r.name); err != nil {
		return Target{}, err
	}
	if _, taken := operatorsName(key, r.name); taken {
		return Target{}, web.Invalid("the name %q is that of one of the operator's templates; choose another", r.name)
	}
	if r.tag != "" || len(tags) == 0 {
		tags = append([]string{r.tagOrDefault()}, tags...)
	}
	tags, err := cleanTags(tags)
	return Target{Name: r.name, ID: r.id(key) + c.Node.Tag, Tags: tags}, err
}

func cleanTags(tags []string) (clean []string, _ error) {
	if len(tags) == 0 || len(tags) > maxTags {
		return nil, web.Invalid("give from 1 to %d tags", maxTags)
	}
	for _, tag := range tags {
		tag = strings.ToLower(tag)
		if err := checkName("tag", tag); err != nil {
			return nil, err
		}
		if !slices.Contains(clean, tag) {
			clean = append(clean, tag)
		}
	}
	return clean, nil
}

func checkName(kind, name string) error {
	switch {
	case !nameForm.MatchString(name):
		return web.Invalid("%.200q is not a %s: use at most 128 letters, digits, '.', '_' or '-', starting with a letter or digit", name, kind)
	case idForm.MatchString(name):
		return web.Invalid("the %s %q would be taken for an id; choose another", kind, name)
	}
	return nil
}

// operatorsName returns the spelling that the operator has given a template, if the key has such a one.
func operatorsName(key *keys.Key, text string) (name string, ok bool) {
	for _, name := range []string{text, strings.TrimSuffix(text, ":"+DefaultTag)} {
		if _, named := key.Templates[name]; named || name == Base {
			return name, true
		}
	}
	return "", false
}
