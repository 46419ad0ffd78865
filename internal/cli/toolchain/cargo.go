package toolchain

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/scope"
)

// cargoDefault is the index that cargo is built with. No cargo command prints it.
const cargoDefault = "sparse+https://index.crates.io/"

type cargoRegistry struct{ Index, Token string }

type cargoConfig struct {
	HTTP       struct{ Cainfo string }
	Registries map[string]cargoRegistry
	Source     map[string]struct {
		Registry    string
		ReplaceWith string `json:"replace-with"`
	}
}

func (q *query) cargo(ctx context.Context) error {
	config, err := q.cargoConfig(ctx)
	if err != nil {
		return err
	}
	if err := q.useCertificates([]string{"CARGO_HTTP_CAINFO"}, q.env.Get("CARGO_HTTP_CAINFO"), config.HTTP.Cainfo, q.env.Get("SSL_CERT_FILE")); err != nil {
		return err
	}
	var toml strings.Builder
	// inside maps the URL of each index that has been added to its URL in the sandbox.
	inside := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(config.Registries)) {
		entry := config.Registries[name]
		if entry.Index == "" {
			continue
		}
		index, token, err := q.cargoIndex(ctx, entry)
		if err != nil {
			return err
		}
		inside[entry.Index] = index
		fmt.Fprintf(&toml, "[registries.%q]\nindex = %q\n", name, index)
		if entry.Token != "" {
			// Cargo does not contact a registry that needs a token unless it has one.
			fmt.Fprintf(&toml, "token = %q\ncredential-provider = \"cargo:token\"\n", cmp.Or(token, Placeholder("unused")))
		}
	}

	main := "crates-io"
	for range config.Source {
		main = cmp.Or(config.Source[main].ReplaceWith, main)
	}
	switch index := config.Source[main].Registry; {
	case main == "crates-io":
		_, _, err = q.cargoIndex(ctx, cargoRegistry{Index: cargoDefault})
	case config.Registries[main].Index != "":
		fmt.Fprintf(&toml, "[source.crates-io]\nreplace-with = %q\n", main)
	case index != "":
		if inside[index] == "" {
			inside[index], _, err = q.cargoIndex(ctx, cargoRegistry{Index: index})
		}
		fmt.Fprintf(&toml, "[source.crates-io]\nreplace-with = %[1]q\n[source.%[1]q]\nregistry = %q\n", main, inside[index])
	default:
		q.noticef("your cargo takes its crates from the source %q, which is no registry and is not set up inside", main)
	}
	home := cmp.Or(q.options.CargoHome, path.Join(Dir, q.kind))
	q.Env["CARGO_HOME"], q.Files[path.Join(home, "config.toml")] = home, toml.String()
	return err
}

func (q *query) cargoConfig(ctx context.Context) (cargoConfig, error) {
	config := cargoConfig{Registries: map[string]cargoRegistry{}}
	args := []string{"-Zunstable-options", "config", "get", "--format=json"}
	home := q.env.Dir("CARGO_HOME", ".cargo")
	if err := q.requireTrusted(path.Join(home, "config"), path.Join(home, "config.toml"), path.Join(home, "credentials.toml")); err != nil {
		return config, err
	}
	if _, err := os.Stat(path.Join(home, "credentials.toml")); err == nil && home != "" {
		args = append(args, "--config", path.Join(home, "credentials.toml"))
	}
	// `cargo config` is not stable yet, and RUSTC_BOOTSTRAP enables it on a stable toolchain.
	out, err := q.output(ctx, q.env.With(map[string]string{"RUSTC_BOOTSTRAP": "1"}), q.program, args...)
	if err != nil {
		return config, err
	}
	if err := json.Unmarshal([]byte(out), &config); err != nil {
		return config, fmt.Errorf("`%s config get` did not print the JSON that was expected", q.program)
	}
	// `cargo config get` leaves out the registries that variables define.
	for variable, value := range q.env.All() {
		rest, ok := strings.CutPrefix(variable, "CARGO_REGISTRIES_")
		cut := strings.LastIndex(rest, "_")
		if !ok || cut < 0 {
			continue
		}
		name := strings.ToLower(strings.ReplaceAll(rest[:cut], "_", "-"))
		for known := range config.Registries {
			if strings.EqualFold(strings.ReplaceAll(known, "_", "-"), name) {
				name = known
			}
		}
		entry := config.Registries[name]
		switch rest[cut:] {
		case "_INDEX":
			entry.Index = value
		case "_TOKEN":
			entry.Token = value
		}
		config.Registries[name] = entry
	}
	return config, nil
}

// cargoIndex makes a registry reachable. It returns the index's URL inside the sandbox, and the
// placeholder of its token if it has one.
func (q *query) cargoIndex(ctx context.Context, entry cargoRegistry) (inside, placeholder string, err error) {
	index, sparse := strings.CutPrefix(entry.Index, "sparse+")
	if !sparse {
		u, err := url.Parse(index)
		if err != nil {
			return "", "", fmt.Errorf("one of %s's registries is not a URL; correct its settings", q.kind)
		}
		u.User = nil
		q.noticef("%s is a git index; only sparse ones are set up, so its hosts need --allow", u)
		return u.String(), "", nil
	}
	r, err := q.add(index, func(*url.URL) credential { return credential{formRaw, entry.Token} })
	if err != nil {
		return "", "", err
	}
	q.cargoDownloads(ctx, r)
	return "sparse+" + q.urlInside(r), r.secret.GetPlaceholder(), nil
}

// cargoDownloads allows the place that an index names for its crates. On another host, that gets
// the token only if cargo would send it there: if the index sets auth-required.
func (q *query) cargoDownloads(ctx context.Context, r *registry) {
	var config struct {
		DL           string
		AuthRequired bool `json:"auth-required"`
	}
	got, err := q.fetch(ctx, &registry{url: r.url}, http.MethodGet, r.url.JoinPath("config.json"))
	isOpen := got.body != ""
	if err == nil && !isOpen && r.secret != nil {
		got, err = q.fetch(ctx, r, http.MethodGet, r.url.JoinPath("config.json"))
	}
	if err != nil || json.Unmarshal([]byte(got.body), &config) != nil {
		return
	}
	r.public = isOpen && !config.AuthRequired
	template := config.DL
	if !strings.Contains(template, "{") {
		template += "/{crate}/{version}/download"
	}
	q.follow(ctx, r, got, strings.NewReplacer("{crate}", "cargo", "{version}", "0.66.0", "{prefix}", "ca/rg", "{lowerprefix}", "ca/rg").Replace(template))

	base, _, _ := strings.Cut(template, "{")
	u, err := url.Parse(base)
	if err != nil || r.secret == nil {
		return
	}
	crates := path.Join(pathPattern(u.ResolveReference(&url.URL{Path: "."})), "**")
	if r.serves(u) {
		r.allowPaths(crates)
	} else if config.AuthRequired && u.Scheme == "https" && slices.Contains(q.Hosts, HostPort(u)) {
		r.secret.Hosts = append(r.secret.Hosts, scope.Scope{Paths: []string{crates}}.Entries([]string{HostPort(u)})...)
	}
}
