package toolchain

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/scope"
)

// anyTarball is the pattern of a package's archive at any depth.
const anyTarball = "/**/*.tgz"

func (q *query) npm(ctx context.Context) error {
	if err := q.requireTrusted(cmp.Or(q.env.Get("npm_config_userconfig"), q.env.Get("NPM_CONFIG_USERCONFIG"), path.Join(q.env.Home(), ".npmrc"))); err != nil {
		return err
	}
	out, err := q.output(ctx, q.env, q.program, "config", "list", "--json", "--no-update-notifier", "--logs-max=0")
	if err != nil {
		return err
	}
	var config map[string]any
	if err := json.Unmarshal([]byte(out), &config); err != nil {
		return fmt.Errorf("`%s config list --json` did not print JSON", q.program)
	}
	text := func(key string) string { s, _ := config[key].(string); return s }
	if err := q.requireTrusted(text("globalconfig"), text("userconfig")); err != nil {
		return err
	}
	variables := []string{"NODE_EXTRA_CA_CERTS"}
	if text("cafile") != "" {
		// npm trusts only its cafile, which the global npmrc may name in the sandbox too.
		variables = append(variables, "npm_config_cafile")
	}
	if err := q.useCertificates(variables, text("cafile"), q.env.Get("NODE_EXTRA_CA_CERTS")); err != nil {
		return err
	}
	// npm's output omits credentials and URLs that hold one, so read those from its files and
	// variables.
	private := q.npmrc(text("globalconfig"), text("userconfig"))
	inside := npmSettings{"update-notifier": "false"}
	if store := q.options.PnpmStore; store != "" {
		// Left to itself, pnpm keeps its store on the project's filesystem, and so in the workspace.
		inside["store-dir"], q.Env["pnpm_config_store_dir"] = store, store
	}
	for _, key := range npmLockSettings() {
		if value, isSet := private[key]; isSet {
			inside[key] = value
		}
	}
	for key := range config {
		if !strings.Contains(private[key], "@") {
			private[key] = text(key)
		}
	}
	if err := q.npmRegistries(ctx, private, inside); err != nil {
		return err
	}
	q.npmLogins(private, inside)

	var npmrc strings.Builder
	for _, key := range slices.Sorted(maps.Keys(inside)) {
		fmt.Fprintf(&npmrc, "%s=%s\n", key, inside[key])
	}
	q.Env["NPM_CONFIG_USERCONFIG"] = q.file("npmrc", npmrc.String())
	return nil
}

// npmLockSettings returns the settings of npm and pnpm that change what they write to a project's
// files, and audit.
func npmLockSettings() []string {
	return []string{
		"audit", "before", "format-package-lock", "install-links", "install-strategy", "legacy-peer-deps", "lockfile-version",
		"omit-lockfile-registry-resolved", "package-lock", "prefer-dedupe", "replace-registry-host", "save-exact", "save-prefix",
		"auto-install-peers", "exclude-links-from-lockfile", "lockfile-include-tarball-url", "resolution-mode",
	}
}

// npmRegistries adds the registries in the caller's settings, and writes their URLs and
// placeholders to inside.
func (q *query) npmRegistries(ctx context.Context, private, inside npmSettings) (err error) {
	added := map[string]*registry{}
	// Backwards, so that the main registry comes before the scopes and names its secret.
	for _, key := range slices.Backward(slices.Sorted(maps.Keys(private))) {
		if key != "registry" && (!strings.HasPrefix(key, "@") || !strings.HasSuffix(key, ":registry")) {
			continue
		}
		r := added[private[key]]
		if r == nil {
			if r, err = q.add(private[key], private.credential); err != nil {
				return err
			}
			added[private[key]] = r
			q.npmDownloads(ctx, r)
			inside.setPlaceholder(r)
		}
		inside[key] = r.url.String()
	}
	for _, r := range q.registries {
		if r.secret == nil {
			continue
		}
		// GitHub's registry keeps its tarballs in /download, with no suffix.
		r.allowPaths(anyTarball, "/download/**")
		// An audit is a POST that changes nothing.
		audits := scope.Scope{Methods: []string{http.MethodPost}}
		for _, endpoint := range []string{"advisories/bulk", "audits", "audits/quick"} {
			audits.Paths = append(audits.Paths, path.Join(pathPattern(r.url), "-/npm/v1/security", endpoint))
		}
		r.secret.Hosts = append(r.secret.Hosts, audits.Entries([]string{HostPort(r.url)})...)
	}
	return nil
}

// npmLogins adds the credentials that the caller has for other paths of the registries' hosts, and
// for their download hosts. They fetch only tarballs.
func (q *query) npmLogins(private, inside npmSettings) {
	for _, key := range slices.Sorted(maps.Keys(private)) {
		prefix, _, isLogin := strings.Cut(key, ":_")
		u, err := url.Parse("https:" + prefix)
		if !isLogin || err != nil || !isWeb(u) || u.User != nil {
			continue
		}
		isKnown := slices.Contains(q.Hosts, HostPort(u)) || slices.ContainsFunc(q.registries, func(r *registry) bool { return r.serves(u) })
		if login := private.credential(u); isKnown && login.token != "" {
			r := q.record(u, login)
			if !slices.Contains(r.secret.GetPaths(), anyTarball) {
				r.allowPaths(path.Join(pathPattern(u), anyTarball))
			}
			inside.setPlaceholder(r)
		}
	}
}

func (q *query) npmDownloads(ctx context.Context, r *registry) {
	var manifest struct{ Dist struct{ Tarball string } }
	if got, err := q.fetch(ctx, r, http.MethodGet, r.url.JoinPath("npm/latest")); err == nil && json.Unmarshal([]byte(got.body), &manifest) == nil {
		q.follow(ctx, r, got, manifest.Dist.Tarball)
	}
}

// npmSettings are npm's keys and their values.
type npmSettings map[string]string

// setPlaceholder makes the placeholder of a registry's secret, if it has one, the credential for its URL.
func (s npmSettings) setPlaceholder(r *registry) {
	prefix := "//" + r.url.Host + strings.TrimSuffix(r.url.EscapedPath(), "/") + "/:"
	switch r.form {
	case formBasic:
		s[prefix+"_auth"] = base64.StdEncoding.EncodeToString([]byte(r.secret.GetPlaceholder()))
	case formBearer:
		s[prefix+"_authToken"] = r.secret.GetPlaceholder()
	default:
	}
}

// npmrc returns the settings in files and in the npm_config_ variables. Later files override
// earlier ones, and variables override files.
func (q *query) npmrc(files ...string) npmSettings {
	settings, variable := npmSettings{}, regexp.MustCompile(`\$\{[^${}]+\}`)
	expand := func(text string) string {
		return variable.ReplaceAllStringFunc(strings.Trim(text, " \t\r\n\"'\ufeff"), func(reference string) string {
			return q.env.Get(strings.Trim(reference, "${}?"))
		})
	}
	for _, file := range files {
		for line := range strings.Lines(q.read(file)) {
			if key, value, ok := strings.Cut(line, "="); ok {
				settings[expand(key)] = expand(value)
			}
		}
	}
	for name, value := range q.env.All() {
		const prefix = "npm_config_"
		if !strings.HasPrefix(strings.ToLower(name), prefix) {
			continue
		}
		key := name[len(prefix):]
		if !strings.HasPrefix(key, "//") {
			key = strings.ToLower(key)
			if !strings.HasPrefix(key, "@") {
				key = strings.ReplaceAll(key, "_", "-")
			}
		}
		settings[key] = value
	}
	return settings
}

// credential returns the credential of the longest prefix of the URL that has one.
func (s npmSettings) credential(u *url.URL) credential {
	decode := func(text string) string { plain, _ := base64.StdEncoding.DecodeString(text); return string(plain) }
	for dir := path.Join("/", u.EscapedPath()); ; dir = path.Dir(dir) {
		base := "//" + u.Host + strings.TrimSuffix(dir, "/")
		for _, prefix := range []string{base + "/:", base + ":"} {
			switch {
			case s[prefix+"_authToken"] != "":
				return credential{formBearer, s[prefix+"_authToken"]}
			case s[prefix+"_auth"] != "":
				return credential{formBasic, decode(s[prefix+"_auth"])}
			case s[prefix+"_password"] != "":
				return credential{formBasic, s[prefix+"username"] + ":" + decode(s[prefix+"_password"])}
			}
		}
		if dir == "/" {
			return credential{}
		}
	}
}
