package config

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
	"github.com/cordon/cordon/internal/model/yamlfile"
)

// Routes are the operator's, by name. docs/broker.md describes them.
type Routes map[string]Route

// Route is a secret of the operator's, with the one upstream that may have it.
type Route struct {
	URL        string     `yaml:"url"`
	Header     string     `yaml:"header"`
	Form       route.Form `yaml:"form"`
	Username   string     `yaml:"username"`
	SecretFile string     `yaml:"secret_file"`
	CAFile     string     `yaml:"ca_file"`
	Methods    []string   `yaml:"methods"`
	Paths      []string   `yaml:"paths"`
	MaxTokens  uint64     `yaml:"max_tokens"`
	Users      []UID      `yaml:"users"`
	Groups     []GID      `yaml:"groups"`

	ready route.Route
}

// UnmarshalYAML implements yaml.Unmarshaler.
func (r *Route) UnmarshalYAML(node *yaml.Node) error {
	pairs, err := yamlfile.Pairs(node)
	if err != nil {
		return err
	}
	for _, pair := range pairs {
		// Commenting out a list's last entry must not lift the bound.
		empty := yamlfile.IsNull(pair.Value) || len(yamlfile.Items(pair.Value)) == 0
		if key := pair.Key.Value; empty && (key == "methods" || key == "paths") {
			return yamlfile.Errorf(pair.Key, "%s is empty; leave it out to permit all", key)
		}
	}
	type plain Route
	return yamlfile.Decode(node, (*plain)(r))
}

// Granted returns the route of that name, if there is one that this caller may use.
func (rs Routes) Granted(name string, uid uint32, gids []uint32) (route.Route, bool) {
	r := rs[name]
	member := func(gid GID) bool { return slices.Contains(gids, uint32(gid)) }
	if !slices.Contains(r.Users, UID(uid)) && !slices.ContainsFunc(r.Groups, member) {
		return route.Route{}, false
	}
	return r.ready, true
}

// complete checks the routes and reads their files. A change to a file therefore takes
// effect at the next reload.
func (rs Routes) complete(problems *errdefs.Problems) {
	for _, name := range slices.Sorted(maps.Keys(rs)) {
		r := rs[name]
		r.complete(problems, "routes."+name+".")
		rs[name] = r
	}
}

func (r *Route) complete(problems *errdefs.Problems, field string) {
	r.ready = route.Route{
		Upstream: route.Upstream{URL: r.URL, Header: r.Header, Form: r.Form, Username: r.Username},
		Scopes:   []scope.Scope{{Methods: r.Methods, Paths: r.Paths}}, MaxTokens: r.MaxTokens, Operator: true,
	}
	r.ready.Normalize(problems, field)
	r.ready.Scopes[0].Normalize(problems, field)

	text, err := readRouteFile(r.SecretFile, route.MaxSecretBytes, 0o007)
	if err == nil {
		r.ready.Secret, err = route.ParseSecret(string(text))
	}
	if err == nil {
		err = r.checkClosedToCallers()
	}
	if err != nil {
		problems.Addf(field+"secret_file", "%w", err)
	}
	if r.CAFile == "" {
		return
	}
	if r.ready.CA, err = readRouteFile(r.CAFile, route.MaxCABytes, 0o002); err == nil {
		err = route.CheckCA(r.ready.CA)
	}
	if err != nil {
		problems.Addf(field+"ca_file", "%w", err)
	}
}

// checkClosedToCallers refuses a secret file that the route's callers could read for
// themselves.
func (r *Route) checkClosedToCallers() error {
	var file unix.Stat_t
	switch err := unix.Stat(r.SecretFile, &file); {
	case err != nil:
		return fmt.Errorf("stat %s: %w", r.SecretFile, err)
	case file.Uid != 0 && slices.Contains(r.Users, UID(file.Uid)):
		return fmt.Errorf("%s belongs to uid %d, who may use the route and could read its secret; run chown root on it", r.SecretFile, file.Uid)
	case file.Mode&unix.S_IRGRP != 0 && slices.Contains(r.Groups, GID(file.Gid)):
		return fmt.Errorf("%s can be read by gid %d, which may use the route; run chmod g-rwx on it", r.SecretFile, file.Gid)
	}
	return nil
}

// readRouteFile reads one byte past limit, and refuses a file with any of the forbidden permissions.
func readRouteFile(path string, limit int64, forbidden os.FileMode) ([]byte, error) {
	if !filepath.IsAbs(path) {
		// Not quoted: it may be the secret itself.
		return nil, errors.New("give the absolute path of a file")
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	switch info, err := file.Stat(); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	case info.Mode()&forbidden != 0:
		return nil, fmt.Errorf("%s has the mode %#o, which leaves it open to every user; run chmod o-rwx on it", path, info.Mode().Perm())
	}
	return io.ReadAll(io.LimitReader(file, limit+1))
}
