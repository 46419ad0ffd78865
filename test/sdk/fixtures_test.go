//go:build sdk

package sdk

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/cgi"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

const (
	realToken   = "real-token-0123456789abcdefghij"
	gitPassword = "real-git-password-0123456789"
	// profile lends the token in API_TOKEN to api.example.
	profile = "secrets:\n  - {name: api, env: [API_TOKEN], hosts: [api.example]}\nenv: {FROM: profile, ALSO: profile}\nfiles: {~/.tracker: configured}\n"
)

// start starts a supervisor that trusts the fixtures' certificates.
func start(t *testing.T) *harness.Supervisor {
	t.Helper()
	return harness.Start(t, harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile))
}

// serveAPI answers at api.example with the first word of the request's token.
func serveAPI(w *world.World) {
	w.SetAddresses("api.example", world.ServerA)
	w.Handle("api.example", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		word, isReal := strings.CutSuffix(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), strings.TrimPrefix(realToken, "real"))
		if !isReal {
			word = "no"
		}
		fmt.Fprintf(w, "%s token\n", word) //nolint:gosec // No browser reads it.
	}))
}

// withFixtures gives the user what the tests of the agents' features need: a token in API_TOKEN, the profile
// "tracker", a repository at GIT_URL whose password is in the user's credential helper, a REGISTRY, an IMAGE
// with the user "app", and NOTATION.
func withFixtures(t *testing.T, user harness.Caller, home string) harness.Caller {
	t.Helper()
	w, root, host := harness.World(t), user.TempDir(), strings.ToLower(t.Name())+".example"
	user.In(root).Script(`git init -qb main seed; git -C seed -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m first
		git clone -q --bare seed app.git`).OK()
	script := filepath.Join(harness.TempDir(t, harness.Root), "backend")
	harness.Check(t, os.WriteFile(script, fmt.Appendf(nil, "#!/bin/sh\nexec setpriv --reuid %d --regid %d --clear-groups git http-backend\n", user.User.UID, user.User.GID), 0o700))
	backend := &cgi.Handler{Path: script, Dir: "/", Env: []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=me", "HOME=/none"}, Stderr: t.Output()}
	t.Cleanup(w.SetAddresses(host, world.ServerA))
	t.Cleanup(w.Handle(host, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != gitPassword {
			w.Header().Set("WWW-Authenticate", "Basic")
			http.Error(w, "who?", http.StatusUnauthorized)
			return
		}
		r.TransferEncoding = nil // Package cgi refuses a chunked body, though the backend reads one to its end.
		backend.ServeHTTP(w, r)
	})))
	for name, content := range map[string]string{
		".git-credentials":                     "https://me:" + gitPassword + "@" + host + "\n",
		".gitconfig":                           "[credential]\nhelper = store\n[http]\nsslCAInfo = " + w.CAFile + "\n[user]\nname = Alice\nemail = a@a.test\n",
		".config/cordon/profiles/tracker.yaml": profile,
	} {
		harness.WriteFile(t, user.User, filepath.Join(home, name), content)
	}
	image := user.TempDir()
	user.In(image).Script(`mkdir bin etc; cp ` + testenv.RequireTool(t, "busybox") + ` bin; printf '%s\n' root:x:0:0::/root: app:x:70:70::/: >etc/passwd`).OK()
	registry := harness.StartRegistry(t, strings.ToLower(t.Name())+".wild.test")
	return user.Env("IMAGE="+image, "REGISTRY="+registry, "API_TOKEN="+realToken, "GIT_HOST="+host, "GIT_URL=https://"+host+"/app.git", "NOTATION="+notation(t))
}

// notation returns JSON with the value that supctl reads from each of some sizes and durations, or "" where it refuses one.
func notation(t *testing.T) string {
	t.Helper()
	sizes, nanos := map[string]string{}, map[string]string{}
	for _, text := range []string{"512MiB", "512 mb", "1.5G", "2Ti", ".1k", "77", "77B", "", "1.5", "1,500", "-1k", "1PB", "1e3", "9999999TiB"} {
		if size, err := specfile.ParseSize(text); err == nil {
			sizes[text] = strconv.FormatUint(size, 10)
		} else {
			sizes[text] = ""
		}
	}
	for _, text := range []string{"90s", "1h 30m", "1.5h", "9m500ms1us1ns", "0", "", "30", "1d", "-1s", "1S", "1hx", "x1h", "9999999h"} {
		if duration, err := specfile.ParseDuration(text); err == nil {
			nanos[text] = strconv.FormatInt(duration.Nanoseconds(), 10)
		} else {
			nanos[text] = ""
		}
	}
	text, err := json.Marshal(map[string]any{"sizes": sizes, "nanos": nanos})
	harness.Check(t, err)
	return string(text)
}

func TestSupctlWritesAResolvedSpecOnlyToAPipe(t *testing.T) {
	user := harness.NewCaller(t, "")
	user = user.In(user.TempDir())
	user.Script("supctl sdk spec </dev/null | cat").WantOut("{}\n")
	user.Script("supctl sdk spec </dev/null >file").WantCode(125).WantErr("must be a pipe")
	user.Script("echo nonsense | supctl sdk spec | cat").WantCode(125).WantErr("read the request")
}
