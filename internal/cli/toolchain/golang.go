package toolchain

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"regexp"
	"strings"
)

func (q *query) golang(ctx context.Context) error {
	if err := q.requireTrusted(cmp.Or(q.env.Get("GOENV"), path.Join(q.env.Dir("XDG_CONFIG_HOME", ".config"), "go/env"))); err != nil {
		return err
	}
	// Without GOTOOLCHAIN=local, go may download another toolchain to answer.
	out, err := q.output(ctx, q.env.With(map[string]string{"GOTOOLCHAIN": "local", "GOWORK": "off"}), q.program, "env", "-json",
		"GOROOT", "GOVERSION", "GOHOSTARCH", "GOPROXY", "GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB")
	if err != nil {
		return err
	}
	var config map[string]string
	if err := json.Unmarshal([]byte(out), &config); err != nil {
		return fmt.Errorf("`%s env -json` did not print JSON", q.program)
	}
	q.Dirs = []string{config["GOROOT"]}
	q.read(path.Join(config["GOROOT"], "go.env"))
	if err := q.useCertificates([]string{"SSL_CERT_FILE"}, q.env.Get("SSL_CERT_FILE")); err != nil {
		return err
	}
	for _, name := range []string{"GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB"} {
		q.Env[name] = config[name]
	}

	// The Go toolchain is the sample module: public proxies have it, and it is large enough that
	// they redirect its download.
	version, _, _ := strings.Cut(config["GOVERSION"], " ")
	sample := fmt.Sprintf("golang.org/toolchain/@v/v0.0.1-%s.linux-%s.zip", version, config["GOHOSTARCH"])
	element, proxies := regexp.MustCompile(`[^,|\s]+`), map[string]*registry{}
	for _, proxy := range element.FindAllString(config["GOPROXY"], -1) {
		if proxy == "direct" || proxy == "off" || strings.HasPrefix(proxy, "file:") {
			continue
		}
		r, err := q.add(withScheme(proxy), q.netrc)
		if err != nil {
			return err
		}
		r.allowPaths("/**/v*.zip")
		_, _ = q.fetch(ctx, r, http.MethodHead, r.url.JoinPath(sample)) // fetch has added a notice for a failure.
		proxies[proxy] = r
	}
	if err := q.goChecksums(strings.Fields(config["GOSUMDB"])); err != nil {
		return err
	}
	q.Env["GOPROXY"] = element.ReplaceAllStringFunc(config["GOPROXY"], func(proxy string) string {
		if r := proxies[proxy]; r != nil {
			return q.urlInside(r)
		}
		return proxy
	})
	return nil
}

// goChecksums makes the checksum database reachable. The setting is "off" or NAME[+KEY]
// [URL].
func (q *query) goChecksums(database []string) error {
	if len(database) == 0 || database[0] == "off" {
		return nil
	}
	where, _, _ := strings.Cut(database[0], "+")
	if len(database) > 1 {
		where = database[1]
	}
	r, err := q.add(withScheme(where), q.netrc)
	if err == nil && (len(database) > 1 || r.secret != nil) {
		q.Env["GOSUMDB"] = database[0] + " " + q.urlInside(r)
	}
	return err
}

func withScheme(address string) string {
	if strings.Contains(address, "://") {
		return address
	}
	return "https://" + address
}
