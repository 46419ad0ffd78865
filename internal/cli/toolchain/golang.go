package toolchain

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"strings"
)

func (q *query) golang(ctx context.Context) error {
	if err := q.requireTrusted(cmp.Or(q.env.Get("GOENV"), path.Join(q.env.Dir("XDG_CONFIG_HOME", ".config"), "go/env"))); err != nil {
		return err
	}
	// Without GOTOOLCHAIN=local, go may download another toolchain to answer.
	out, err := q.env.With(map[string]string{"GOTOOLCHAIN": "local", "GOWORK": "off"}).Output(ctx, q.program, "env", "-json",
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
	if err := q.useCertificates("SSL_CERT_FILE", q.env.Get("SSL_CERT_FILE")); err != nil {
		return err
	}
	for _, name := range []string{"GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB"} {
		q.Env[name] = config[name]
	}

	// The Go toolchain is the sample module: public proxies have it, and it is large enough that
	// they redirect its download.
	version, _, _ := strings.Cut(config["GOVERSION"], " ")
	sample := fmt.Sprintf("golang.org/toolchain/@v/v0.0.1-%s.linux-%s.zip", version, config["GOHOSTARCH"])
	q.Env["GOPROXY"] = regexp.MustCompile(`[^,|]+`).ReplaceAllStringFunc(config["GOPROXY"], func(proxy string) string {
		if proxy = strings.TrimSpace(proxy); proxy == "direct" || proxy == "off" || strings.HasPrefix(proxy, "file:") || err != nil {
			return proxy
		}
		var r *registry
		if r, err = q.add(withScheme(proxy), q.netrc); err != nil {
			return ""
		}
		_, _ = q.fetch(ctx, r, http.MethodHead, r.url.JoinPath(sample)) // fetch has added a notice for a failure.
		return r.inside
	})
	if err != nil {
		return err
	}
	return q.goChecksums(strings.Fields(config["GOSUMDB"]))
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
	r, err := q.add(withScheme(where), func(*url.URL) Credential { return Credential{} })
	if err == nil && len(database) > 1 {
		q.Env["GOSUMDB"] = database[0] + " " + r.inside
	}
	return err
}

func withScheme(address string) string {
	if strings.Contains(address, "://") {
		return address
	}
	return "https://" + address
}
