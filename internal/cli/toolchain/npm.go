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
)

func (q *query) npm(ctx context.Context) error {
	if err := q.requireTrusted(cmp.Or(q.env.Get("npm_config_userconfig"), q.env.Get("NPM_CONFIG_USERCONFIG"), path.Join(q.env.Home(), ".npmrc"))); err != nil {
		return err
	}
	out, err := q.env.Output(ctx, q.program, "config", "list", "--json", "--no-update-notifier", "--logs-max=0")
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
	if err := q.useCertificates("NODE_EXTRA_CA_CERTS", text("cafile"), q.env.Get("NODE_EXTRA_CA_CERTS")); err != nil {
		return err
	}
	// npm's output omits credentials and URLs that hold one, so read those from its files and
	// variables.
	private := q.npmrc(text("globalconfig"), text("userconfig"))
	for key := range config {
		if !strings.Contains(private[key], "@") {
			private[key] = text(key)
		}
	}

	var npmrc strings.Builder
	added := map[string]*registry{}
	// Backwards, so that the main registry comes before the scopes and names its route.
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
		}
		fmt.Fprintf(&npmrc, "%s=%s/\n", key, r.inside)
	}
	if len(q.Routes) > 0 {
		// A route's URL means nothing outside this sandbox, and a route refuses the POST that npm
		// audit sends.
		npmrc.WriteString("omit-lockfile-registry-resolved=true\naudit=false\n")
	}
	q.Env["NPM_CONFIG_USERCONFIG"] = q.file("npmrc", npmrc.String()+"update-notifier=false\n")
	return nil
}

func (q *query) npmDownloads(ctx context.Context, r *registry) {
	var manifest struct{ Dist struct{ Tarball string } }
	if got, err := q.fetch(ctx, r, http.MethodGet, r.url.JoinPath("npm/latest")); err == nil && json.Unmarshal([]byte(got.body), &manifest) == nil {
		q.follow(ctx, r, got, manifest.Dist.Tarball)
	}
}

// npmSettings are npm's keys and their values.
type npmSettings map[string]string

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
		}
		settings[key] = value
	}
	return settings
}

// credential returns the credential of the longest prefix of the URL that has one.
func (s npmSettings) credential(u *url.URL) Credential {
	decode := func(text string) string { plain, _ := base64.StdEncoding.DecodeString(text); return string(plain) }
	for dir := path.Join("/", u.EscapedPath()); ; dir = path.Dir(dir) {
		base := "//" + u.Host + strings.TrimSuffix(dir, "/")
		for _, prefix := range []string{base + "/:", base + ":"} {
			switch {
			case s[prefix+"_authToken"] != "":
				return Credential{"bearer", s[prefix+"_authToken"]}
			case s[prefix+"_auth"] != "":
				return Credential{"basic", decode(s[prefix+"_auth"])}
			case s[prefix+"_password"] != "":
				return Credential{"basic", s[prefix+"username"] + ":" + decode(s[prefix+"_password"])}
			}
		}
		if dir == "/" {
			return Credential{}
		}
	}
}
