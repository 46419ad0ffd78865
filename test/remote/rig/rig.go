// Package rig runs cordon-api beside a supervisor in the test world, and E2B's SDK against it.
//
//	api := rig.Start(t)
//	api.TestSDKs("sandboxes.test.mjs")                  // at each version of the SDK
//	api.Call("GET", "/v2/sandboxes", "").Want(200, "[]") // without the SDK
package rig

import (
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// Domain is the one beneath which ports have host names. No name in it resolves.
const Domain = "sandboxes.test"

// supervisorConfig keeps the room that a test's disks reserve small.
const supervisorConfig = "disks: {max_size_per_caller: 2GiB, size: 256MiB}\n"

// API is a running cordon-api, as one of its keys sees it. The methods T and As return a changed copy.
type API struct {
	*Server
	Key string
	t   testing.TB
}

// Server is cordon-api, run by Alice, and its supervisor.
type Server struct {
	Supervisor *harness.Supervisor
	// URL stays the same through a restart.
	URL      string
	KeysFile string
	Process  *harness.Process
	flags    []string
}

// Start starts a supervisor, and cordon-api with one key, named team, and further flags.
func Start(t testing.TB, flags ...string) API {
	t.Helper()
	return StartOn(t, harness.Start(t, Options(t, "")...), flags...)
}

// Options returns the options of the supervisor that Start starts, with further lines of config.
func Options(t testing.TB, config string) []harness.Option {
	return []harness.Option{harness.Config(supervisorConfig + config), harness.Environment("SSL_CERT_FILE=" + harness.World(t).CAFile)}
}

// StartOn is Start with a supervisor of the test's making.
func StartOn(t testing.TB, s *harness.Supervisor, flags ...string) API {
	t.Helper()
	api := API{Server: &Server{Supervisor: s, KeysFile: filepath.Join(s.TempDir(), "keys.yaml"), flags: flags}, t: t}
	api.Key = api.AddKey("team", "").Key
	api.start("127.0.0.1:0")
	return api
}

var serving = regexp.MustCompile(`msg=serving address=(\S+) tls=(\w+)`)

func (a API) start(address string) {
	a.t.Helper()
	alice := a.Supervisor.T(a.t).Env("SSL_CERT_FILE=" + a.Supervisor.World.CAFile)
	args := append([]string{"serve", "--listen", address, "--keys", a.KeysFile, "--domain", Domain}, a.flags...)
	process := alice.Spawn(alice.Command(harness.Binary(a.t, "cordon-api"), args...))
	a.Process = process
	a.t.Cleanup(func() {
		process.Signal(syscall.SIGTERM)
		process.Wait()
		if log := process.Stderr(); a.t.Failed() {
			a.t.Logf("the end of cordon-api's log:\n%s", log[max(0, len(log)-6000):])
		}
	})
	process.AwaitErr(" tls=")
	found := serving.FindStringSubmatch(process.Stderr())
	a.URL = map[string]string{"false": "http://", "true": "https://"}[found[2]] + found[1]
}

// Kill kills cordon-api.
func (a API) Kill() {
	a.Process.Signal(syscall.SIGKILL)
	a.Process.Wait()
}

// Restart kills cordon-api if it runs, and starts it again.
func (a API) Restart() {
	a.t.Helper()
	a.Kill()
	_, address, _ := strings.Cut(a.URL, "://")
	a.start(address)
}

// T makes the API report failures to t, which is usually a subtest.
func (a API) T(t testing.TB) API {
	a.t = t
	return a
}

// As uses another key.
func (a API) As(key string) API {
	a.Key = key
	return a
}

// Keys runs `cordon-api keys` on the server's file.
func (a API) Keys(args ...string) harness.Result {
	a.t.Helper()
	return a.Supervisor.T(a.t).Host(harness.Binary(a.t, "cordon-api"), append(append([]string{"keys"}, args...), "--keys", a.KeysFile)...)
}

// AddKey makes a key with settings, which are lines of YAML, and returns the API as it sees it.
func (a API) AddKey(name, settings string) API {
	a.t.Helper()
	key := strings.TrimSpace(a.Keys("add", name).OK())
	text := harness.ReadFile(a.t, a.KeysFile)
	for line := range strings.Lines(settings) {
		text += "    " + strings.TrimSuffix(line, "\n") + "\n"
	}
	harness.WriteFile(a.t, harness.Alice, a.KeysFile, text)
	return a.As(key)
}

// Answer is the answer to a Call.
type Answer struct {
	Status int
	Header http.Header
	Body   string
	t      testing.TB
	call   string
}

// Call makes a request with the key, and further headers as name and value in turn.
func (a API) Call(method, path, body string, headers ...string) Answer {
	a.t.Helper()
	request, err := http.NewRequestWithContext(harness.Context(a.t), method, a.URL+path, strings.NewReader(body))
	harness.Check(a.t, err)
	request.Header.Set("X-Api-Key", a.Key)
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	transport := &http.Transport{DisableKeepAlives: true, TLSClientConfig: a.Supervisor.World.ClientTLS()}
	response, err := transport.RoundTrip(request)
	harness.Check(a.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	harness.Check(a.t, err)
	return Answer{response.StatusCode, response.Header, string(text), a.t, fmt.Sprintf("%s %s %.200s", method, path, body)}
}

// Want ends the test unless the answer has the status, and each of the texts in its body.
func (a Answer) Want(status int, texts ...string) Answer {
	a.t.Helper()
	ok := a.Status == status
	for _, text := range texts {
		ok = ok && strings.Contains(a.Body, text)
	}
	if !ok {
		a.t.Fatalf("%s: got %d %.1000s, want %d with %q", a.call, a.Status, a.Body, status, texts)
	}
	return a
}

// Field returns the first string in the body that has a name.
func (a Answer) Field(name string) string {
	a.t.Helper()
	found := regexp.MustCompile(`"` + name + `":"([^"]*)"`).FindStringSubmatch(a.Body)
	if found == nil {
		a.t.Fatalf("%s: no %s in %d %.1000s", a.call, name, a.Status, a.Body)
	}
	return found[1]
}
