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
	if err := q.useCertificates("CARGO_HTTP_CAINFO", q.env.Get("CARGO_HTTP_CAINFO"), config.HTTP.Cainfo, q.env.Get("SSL_CERT_FILE")); err != nil {
		return err
	}
	var toml strings.Builder
	inside := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(config.Registries)) {
		if config.Registries[name].Index == "" {
			continue
		}
		if inside[name], err = q.cargoIndex(ctx, config.Registries[name]); err != nil {
			return err
		}
		fmt.Fprintf(&toml, "[registries.%q]\nindex = %q\n", name, inside[name])
		if config.Registries[name].Token != "" {
			// Cargo does not contact a registry that needs a token unless it has one, so give it a
			// placeholder.
			toml.WriteString("token = \"cordon-placeholder\"\ncredential-provider = \"cargo:token\"\n")
		}
	}

	main := "crates-io"
	for range config.Source {
		main = cmp.Or(config.Source[main].ReplaceWith, main)
	}
	switch index := config.Source[main].Registry; {
	case main == "crates-io":
		_, err = q.cargoIndex(ctx, cargoRegistry{Index: cargoDefault})
	case inside[main] != "":
		fmt.Fprintf(&toml, "[source.crates-io]\nreplace-with = %q\n", main)
	case index != "":
		index, err = q.cargoIndex(ctx, cargoRegistry{Index: index})
		fmt.Fprintf(&toml, "[source.crates-io]\nreplace-with = %[1]q\n[source.%[1]q]\nregistry = %q\n", main, index)
	default:
		q.noticef("your cargo takes its crates from the source %q, which is no registry and is not set up inside", main)
	}
	q.Env["CARGO_HOME"] = path.Dir(q.file("config.toml", toml.String()))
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
	out, err := q.env.With(map[string]string{"RUSTC_BOOTSTRAP": "1"}).Output(ctx, q.program, args...)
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

// cargoIndex makes a registry reachable, and returns its index's URL inside the sandbox.
func (q *query) cargoIndex(ctx context.Context, entry cargoRegistry) (string, error) {
	index, sparse := strings.CutPrefix(entry.Index, "sparse+")
	if !sparse {
		u, err := url.Parse(index)
		if err != nil {
			return "", fmt.Errorf("one of %s's registries is not a URL; correct its settings", q.kind)
		}
		u.User = nil
		q.noticef("%s is a git index; only sparse ones are set up, so its hosts need --allow", u)
		return u.String(), nil
	}
	r, err := q.add(index, func(*url.URL) Credential { return Credential{"raw", entry.Token} })
	if err != nil {
		return "", err
	}
	var config struct{ DL string }
	if got, err := q.fetch(ctx, r, http.MethodGet, r.url.JoinPath("config.json")); err == nil && json.Unmarshal([]byte(got.body), &config) == nil {
		template := config.DL
		if !strings.Contains(template, "{") {
			template += "/{crate}/{version}/download"
		}
		base, _, _ := strings.Cut(template, "{")
		if u, err := url.Parse(base); err == nil && r.serves(u) {
			q.allowPaths(r, path.Dir(u.Path))
		}
		q.follow(ctx, r, got, strings.NewReplacer("{crate}", "cargo", "{version}", "0.66.0", "{prefix}", "ca/rg", "{lowerprefix}", "ca/rg").Replace(template))
	}
	return "sparse+" + r.inside + "/", nil
}
