package toolchain

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// registries answers requests by URL, in memory. A value that starts with "-> " is a redirect.
type registries struct {
	pages map[string]string
	// asked maps each requested URL to its Authorization header.
	asked map[string]string
}

func (r *registries) RoundTrip(request *http.Request) (*http.Response, error) {
	r.asked[request.URL.String()] = request.Header.Get("Authorization")
	w := httptest.NewRecorder()
	page, found := r.pages[request.URL.String()]
	if target, redirects := strings.CutPrefix(page, "-> "); redirects {
		http.Redirect(w, request, target, http.StatusFound)
	} else if found {
		_, _ = w.WriteString(page)
	} else {
		w.WriteHeader(http.StatusNotFound)
	}
	response := w.Result()
	response.Request = request
	return response, nil
}

// caller is a user with a home directory, a repository, and a tool that prints fixed text.
type caller struct {
	t                *testing.T
	home, repository string
	registries
}

func newCaller(t *testing.T, pages map[string]string) *caller {
	return &caller{t, t.TempDir(), t.TempDir(), registries{pages, map[string]string{}}}
}

func (c *caller) write(name, content string) string {
	c.t.Helper()
	path := filepath.Join(c.home, name)
	if err := os.WriteFile(path, []byte(content), 0o700); err != nil {
		c.t.Fatal(err)
	}
	return path
}

func (c *caller) try(kind, prints string, variables ...string) (*Answer, error) {
	c.t.Helper()
	program := c.write(kind, "#!/bin/sh\nprintf %s \"$PRINTS\"\n")
	env := userenv.New(append(variables, "HOME="+c.home, "PRINTS="+prints), c.repository)
	return ask(c.t.Context(), env, kind, program, &c.registries)
}

func (c *caller) ask(kind, prints string, variables ...string) *Answer {
	c.t.Helper()
	answer, err := c.try(kind, prints, variables...)
	if err != nil {
		c.t.Fatal(err)
	}
	return answer
}

func want(t *testing.T, what string, got, wanted any) {
	t.Helper()
	if !reflect.DeepEqual(got, wanted) {
		t.Errorf("%s: got %+v, want %+v", what, got, wanted)
	}
}

func wantNotInside(t *testing.T, answer *Answer, secret string) {
	t.Helper()
	if inside := fmt.Sprint(answer.Env, answer.Files, answer.Notices); strings.Contains(inside, secret) {
		t.Errorf("the secret is in %s", inside)
	}
}

func TestNpmTokenGoesToARouteAndOnlyToItsOwnRegistry(t *testing.T) {
	c := newCaller(t, map[string]string{"https://npm.test/team/npm/latest": `{"dist": {"tarball": "https://files.test/npm.tgz"}}`})
	npmrc := c.write(".npmrc", "//npm.test/team/:_authToken=${TOKEN}\n")
	answer := c.ask("npm", fmt.Sprintf(`{"registry": "https://npm.test/team/", "@a:registry": "https://open.test/", "userconfig": %q}`, npmrc), "TOKEN=s3cret")
	want(t, "routes", answer.Routes, []Route{{"npm", "https://npm.test", []string{"/team/**"}, Credential{"bearer", "s3cret"}}})
	want(t, "hosts", answer.Hosts, []string{"files.test:443", "open.test:443"})
	want(t, "hosts named by a registry", answer.NamedBy, map[string]string{"files.test:443": "npm.test"})
	want(t, "sensitive files", answer.Sensitive, []string{npmrc})
	want(t, "requests", c.asked, map[string]string{"https://npm.test/team/npm/latest": "Bearer s3cret", "https://open.test/npm/latest": ""})
	wantNotInside(t, answer, "s3cret")
	if inside := answer.Files[answer.Env["NPM_CONFIG_USERCONFIG"]]; !strings.HasPrefix(inside, "registry="+BrokerURL+"/npm/team/\n") {
		t.Errorf("the npmrc inside is %q", inside)
	}
}

func TestPipTakesItsLoginFromNetrcAndFindsTheHostOfItsFiles(t *testing.T) {
	c := newCaller(t, map[string]string{"https://pip.test/a/simple/pip/": `<a href="https://files.test/pip.whl">`})
	c.write(".netrc", "machine other.test login x password y\nmachine pip.test login me password s3cret\n")
	answer := c.ask("pip", "global.index-url='https://pip.test/a/simple'")
	want(t, "routes", answer.Routes, []Route{{"pip", "https://pip.test", []string{"/a/simple/**", "/a/**"}, Credential{"basic", "me:s3cret"}}})
	want(t, "hosts", answer.Hosts, []string{"files.test:443"})
	want(t, "index", answer.Env["PIP_INDEX_URL"], BrokerURL+"/pip/a/simple/")
	wantNotInside(t, answer, "s3cret")
}

func TestGoProxyListKeepsItsOrderAndLosesItsPasswords(t *testing.T) {
	answer := newCaller(t, nil).ask("go", `{"GOPROXY": "https://me:s3cret@own.test|proxy.test,direct", "GOSUMDB": "sum.test+key"}`)
	want(t, "GOPROXY", answer.Env["GOPROXY"], BrokerURL+"/go|https://proxy.test,direct")
	want(t, "hosts", answer.Hosts, []string{"proxy.test:443", "sum.test:443"})
	wantNotInside(t, answer, "s3cret")
}

func TestCargoReplacesCratesIOWithTheCallersRegistry(t *testing.T) {
	c := newCaller(t, map[string]string{"https://crates.test/index/config.json": `{"dl": "https://crates.test/files"}`})
	answer := c.ask("cargo", `{"registries": {"team": {"index": "sparse+https://crates.test/index/"}}, "source": {"crates-io": {"replace-with": "team"}}}`,
		"CARGO_REGISTRIES_TEAM_TOKEN=s3cret")
	want(t, "routes", answer.Routes, []Route{{"cargo", "https://crates.test", []string{"/index/**", "/files/**"}, Credential{"raw", "s3cret"}}})
	want(t, "hosts", answer.Hosts, []string(nil))
	wantNotInside(t, answer, "s3cret")
	if config := answer.Files[answer.Env["CARGO_HOME"]+"/config.toml"]; !strings.Contains(config, `replace-with = "team"`) {
		t.Errorf("the config inside is %q", config)
	}
}

func TestCredentialIsNotSentWithoutTLS(t *testing.T) {
	c := newCaller(t, nil)
	answer := c.ask("npm", `{"registry": "http://me:s3cret@npm.test"}`)
	want(t, "routes", answer.Routes, []Route(nil))
	want(t, "requests", c.asked, map[string]string{"http://npm.test/npm/latest": ""})
	wantNotInside(t, answer, "s3cret")
}

func TestRedirectToAnotherHostIsNeverFollowedAndAllowsOnlyAName(t *testing.T) {
	for target, hosts := range map[string][]string{
		"https://files.test/a": {"npm.test:443", "files.test:443"},
		"https://192.0.2.1/a":  {"npm.test:443"},
		"http://localhost:1/a": {"npm.test:443"},
	} {
		c := newCaller(t, map[string]string{"https://npm.test/npm/latest": "-> " + target})
		want(t, target, c.ask("npm", `{"registry": "https://npm.test"}`).Hosts, hosts)
		want(t, "requests", len(c.asked), 1)
	}
}

func TestSettingsThatLeadIntoTheRepositoryAreRefused(t *testing.T) {
	c := newCaller(t, nil)
	if err := os.Symlink(filepath.Join(c.repository, "npmrc"), filepath.Join(c.home, ".npmrc")); err != nil {
		t.Fatal(err)
	}
	if _, err := c.try("npm", "{}"); !errors.Is(err, userenv.ErrUntrusted) {
		t.Errorf("got %v", err)
	}
}

func TestBadRegistryURLIsNotQuoted(t *testing.T) {
	if _, err := newCaller(t, nil).try("npm", `{"registry": "ftp://me:s3cret@npm.test"}`); err == nil || strings.Contains(err.Error(), "s3cret") {
		t.Errorf("got %v", err)
	}
}
