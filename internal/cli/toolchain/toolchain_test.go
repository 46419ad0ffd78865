package toolchain

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/scope"
	"github.com/cordon/cordon/internal/model/spec"
)

// registries answers requests by URL, in memory. A value that starts with "-> " is a redirect, and
// one that starts with "401 " is refused to a request with no credential.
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
	} else if page, private := strings.CutPrefix(page, "401 "); private && request.Header.Get("Authorization") == "" {
		w.WriteHeader(http.StatusUnauthorized)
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
	options          Options
	t                *testing.T
	home, repository string
	registries
}

func newCaller(t *testing.T, pages map[string]string) *caller {
	return &caller{Options{}, t, t.TempDir(), t.TempDir(), registries{pages, map[string]string{}}}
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
	program := filepath.Join(c.home, kind)
	if _, err := os.Stat(program); err != nil {
		c.write(kind, "#!/bin/sh\nprintf %s \"$PRINTS\"\n")
	}
	env := userenv.New(append(variables, "HOME="+c.home, "PRINTS="+prints), c.repository)
	return ask(c.t.Context(), env, kind, program, c.options, &c.registries)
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
	if inside := fmt.Sprint(answer.Env, answer.Files, answer.GitConfig, answer.Notices); strings.Contains(inside, secret) {
		t.Errorf("the secret is in %s", inside)
	}
}

// wantSecrets compares the secrets, each as "NAME TOKEN", followed by its form if it sets a header.
func wantSecrets(t *testing.T, answer *Answer, wanted ...string) {
	t.Helper()
	var got []string
	for _, s := range answer.Secrets {
		text := s.GetName() + " " + s.GetSecret().GetValue()
		if s.GetHeader() != "" {
			text += " " + strings.TrimPrefix(s.GetForm().String(), "SECRET_FORM_")
		}
		got = append(got, text)
	}
	want(t, "secrets", got, wanted)
}

// wantScope checks which requests, each "METHOD https://HOST/PATH", get a secret.
func wantScope(t *testing.T, s *cordonv1.HostSecret, requests map[string]bool) {
	t.Helper()
	var problems errdefs.Problems
	r := spec.Route{
		Name: s.GetName(), Hosts: s.GetHosts(), Scope: scope.Scope{Methods: s.GetMethods(), Paths: s.GetPaths()},
		Placeholder: s.GetPlaceholder(), Variable: s.GetVariable(), Secret: spec.Secret{Value: "any"},
	}
	if r.NormalizeSecret(&problems, "secret"); problems.Err() != nil {
		t.Fatal(problems.Err())
	}
	for request, wanted := range requests {
		method, origin, path := scope.Split(request)
		target := policy.Target{Name: strings.TrimPrefix(origin, "https://"), Protocol: policy.TCP, Port: 443}
		want(t, request, slices.ContainsFunc(r.Rules, func(rule policy.Rule) bool { return rule.Reaches(target) && rule.Requests().Match(method, path) }), wanted)
	}
}

func (c *caller) askNpm(npmrc, registries string, variables ...string) (answer *Answer, inside string) {
	c.t.Helper()
	answer = c.ask("npm", fmt.Sprintf(`{%s, "userconfig": %q}`, registries, c.write(".npmrc", npmrc)), variables...)
	return answer, answer.Files[answer.Env["NPM_CONFIG_USERCONFIG"]]
}

func TestRegistrysPathKeepsItsEncodedSlashes(t *testing.T) {
	const registry = "npm.test/projects/group%2Fmy%20app/npm/"
	answer, _ := newCaller(t, nil).askNpm("//"+registry+":_authToken=s3cret\n", `"registry": "https://`+registry+`"`)
	wantScope(t, answer.Secrets[0], map[string]bool{
		"GET https://" + registry + "@a%2fb":                     true,
		"POST https://" + registry + "-/npm/v1/security/audits":  true,
		"GET https://npm.test/projects/group%2Fother/npm/@a%2fb": false,
	})
}

func TestNpmTokenReadsItsOwnRegistryAndTarballsAndNothingElse(t *testing.T) {
	c := newCaller(t, map[string]string{"https://npm.test/team/npm/latest": `{"dist": {"tarball": "https://files.test/npm.tgz"}}`})
	answer, inside := c.askNpm("//npm.test/team/:_authToken=${TOKEN}\n//unused.test/:_authToken=other\nsave-exact=true\ncache=/home/cache\n",
		`"registry": "https://npm.test/team/", "@a:registry": "https://open.test/"`, "TOKEN=s3cret", "npm_config_lockfile_version=2")
	wantSecrets(t, answer, "npm s3cret BEARER")
	wantScope(t, answer.Secrets[0], map[string]bool{
		"GET https://npm.test/team/@a%2fb":                                          true,
		"GET https://npm.test/api/v4/projects/1/packages/npm/@a/b/-/@a/b-1.0.0.tgz": true,
		"GET https://npm.test/download/@a/b/1.0.0/0123":                             true,
		"POST https://npm.test/team/-/npm/v1/security/advisories/bulk":              true,
		"POST https://npm.test/team/-/npm/v1/tokens":                                false,
		"PUT https://npm.test/team/b":                                               false,
		"GET https://npm.test/api/v4/projects/1/variables":                          false,
		"GET https://npm.test/account;.tgz":                                         false,
		"GET https://files.test/npm.tgz":                                            false,
	})
	want(t, "hosts", answer.Hosts, []string{"files.test:443", "open.test:443"})
	want(t, "hosts named by a registry", answer.NamedBy, map[string]string{"files.test:443": "npm.test"})
	want(t, "sensitive files", answer.Sensitive, []string{c.home + "/.npmrc"})
	want(t, "requests", c.asked, map[string]string{"https://npm.test/team/npm/latest": "Bearer s3cret", "https://open.test/npm/latest": ""})
	wantNotInside(t, answer, "s3cret")
	want(t, "npmrc", inside, `//npm.test/team/:_authToken=cordon-npm-placeholder
@a:registry=https://open.test/
lockfile-version=2
registry=https://npm.test/team/
save-exact=true
update-notifier=false
`)
}

func TestNpmChoosesAmongTheTokensOfOneHost(t *testing.T) {
	answer, inside := newCaller(t, nil).askNpm("//npm.test/a/:_authToken=one\n//npm.test/b/:_auth=bWU6dHdv\n//npm.test/files/:_authToken=three\n",
		`"registry": "https://npm.test/a/", "@b:registry": "https://npm.test/b/"`)
	wantSecrets(t, answer, "npm one", "npm-2 me:two", "npm-3 three")
	wantScope(t, answer.Secrets[0], map[string]bool{"GET https://npm.test/a/x": true, "GET https://npm.test/b/x": false})
	wantScope(t, answer.Secrets[2], map[string]bool{"GET https://npm.test/files/x/x.tgz": true, "GET https://npm.test/files/x": false, "GET https://npm.test/b/x.tgz": false})
	for _, line := range []string{"/a/:_authToken=cordon-npm-placeholder\n", "/b/:_auth=Y29yZG9uOmNvcmRvbi1ucG0tMi1wbGFjZWhvbGRlcg==\n", "/files/:_authToken=cordon-npm-3-placeholder\n"} {
		want(t, line, strings.Contains(inside, line), true)
	}
}

func TestPipTakesItsLoginFromNetrcAndFindsTheHostOfItsFiles(t *testing.T) {
	c := newCaller(t, map[string]string{"https://pip.test/a/simple/pip/": `<a href="https://files.test/pip.whl">`})
	c.write(".netrc", "machine other.test login x password y\nmachine pip.test login me password s3cret\n")
	answer := c.ask("pip", "global.index-url='https://pip.test/a/simple'")
	wantSecrets(t, answer, "pip me:s3cret BASIC")
	wantScope(t, answer.Secrets[0], map[string]bool{
		"GET https://pip.test/a/simple/x/": true, "GET https://pip.test/a/files/x": true, "GET https://pip.test/b/x-1-py3-none-any.whl.metadata": true,
		"GET https://pip.test/b/x-1.tar.gz": true, "GET https://pip.test/b/simple/x/": false, "POST https://pip.test/a/": false,
	})
	want(t, "hosts", answer.Hosts, []string{"files.test:443"})
	want(t, "index", answer.Env["PIP_INDEX_URL"], "https://pip.test/a/simple")
	wantNotInside(t, answer, "s3cret")
}

func TestPipChoosesAmongTheLoginsOfOneHost(t *testing.T) {
	answer := newCaller(t, nil).ask("pip", "global.index-url='https://me:s3cret1@pip.test/a/simple/'\nglobal.extra-index-url='https://s3cret2@pip.test/b/simple'")
	wantSecrets(t, answer, "pip me:s3cret1", "pip-2 s3cret2:")
	want(t, "index", answer.Env["PIP_INDEX_URL"], "https://cordon:cordon-pip-placeholder@pip.test/a/simple/")
	want(t, "extra index", answer.Env["PIP_EXTRA_INDEX_URL"], "https://cordon:cordon-pip-2-placeholder@pip.test/b/simple")
	wantNotInside(t, answer, "s3cret")
}

func TestGoProxyListKeepsItsOrderAndLosesItsPasswords(t *testing.T) {
	answer := newCaller(t, nil).ask("go", `{"GOPROXY": "https://me:s3cret@own.test|proxy.test,direct", "GOSUMDB": "sum.test+key"}`)
	wantSecrets(t, answer, "go me:s3cret BASIC")
	want(t, "GOPROXY", answer.Env["GOPROXY"], "https://own.test|https://proxy.test,direct")
	want(t, "GOSUMDB", answer.Env["GOSUMDB"], "sum.test+key")
	want(t, "hosts", answer.Hosts, []string{"proxy.test:443", "sum.test:443"})
	wantNotInside(t, answer, "s3cret")
}

func TestCargoReplacesCratesIOWithTheCallersRegistry(t *testing.T) {
	for _, source := range []string{`{"replace-with": "team"}`, `{"replace-with": "mirror"}, "mirror": {"registry": "sparse+https://crates.test/index/"}`} {
		c := newCaller(t, map[string]string{"https://crates.test/index/config.json": `401 {"dl": "https://crates.test/files"}`})
		answer := c.ask("cargo", `{"registries": {"team": {"index": "sparse+https://crates.test/index/"}}, "source": {"crates-io": `+source+`}}`,
			"CARGO_REGISTRIES_TEAM_TOKEN=s3cret")
		wantSecrets(t, answer, "cargo s3cret RAW")
		want(t, "paths", answer.Secrets[0].GetPaths(), []string{"/index/**", "/files/**"})
		want(t, "hosts", answer.Hosts, []string(nil))
		wantNotInside(t, answer, "s3cret")
		config := answer.Files[answer.Env["CARGO_HOME"]+"/config.toml"]
		for _, text := range []string{`replace-with = `, `index = "sparse+https://crates.test/index/"`, `token = "cordon-cargo-placeholder"`} {
			want(t, text, strings.Contains(config, text), true)
		}
	}
}

func TestCargoTokenGoesOnlyWhereTheIndexDemandsIt(t *testing.T) {
	for config, sent := range map[string]struct{ toIndex, toFiles bool }{
		`{"dl": "https://files.test/c"}`:                           {false, false},
		`{"dl": "https://files.test/c", "auth-required": true}`:    {true, true},
		`401 {"dl": "https://files.test/c"}`:                       {true, false},
		`401 {"dl": "http://files.test/c", "auth-required": true}`: {true, false},
	} {
		c := newCaller(t, map[string]string{"https://crates.test/config.json": config})
		secret := c.ask("cargo", `{"registries": {"team": {"index": "sparse+https://crates.test/", "token": "s3cret"}}}`).Secrets[0]
		want(t, config, secret.GetHeader() != "", sent.toIndex)
		wantScope(t, secret, map[string]bool{"GET https://files.test/c/x/1/download": sent.toFiles, "GET https://files.test/other": false})
	}
}

func TestGitHubTokenIsTheOneThatGhWouldUseForTheHost(t *testing.T) {
	for variables, token := range map[string]string{
		"GH_TOKEN=a GITHUB_TOKEN=b":                             "a",
		"GITHUB_TOKEN=b GH_ENTERPRISE_TOKEN=c":                  "b",
		"GH_ENTERPRISE_TOKEN=c":                                 "stored for github.com",
		"GH_HOST=Git.test GH_TOKEN=a GITHUB_ENTERPRISE_TOKEN=d": "d",
		"GH_HOST=git.test GH_TOKEN=a GITHUB_TOKEN=b":            "stored for git.test",
		"GH_HOST=acme.ghe.com GH_TOKEN=a":                       "a",
	} {
		c := newCaller(t, nil)
		c.write("gh", "#!/bin/sh\necho \"${GH_TOKEN:-${GITHUB_TOKEN:-stored for $4}}\"")
		wantSecrets(t, c.ask(GitHub, "", append(strings.Fields(variables), "PATH="+c.home)...), "github "+token)
	}
	for _, host := range []string{"*.test", "a.test/x", "me@a.test", "https://a.test", "localhost:1", "a.test b.test"} {
		if _, err := newCaller(t, nil).try(GitHub, "", "GH_HOST="+host); err == nil || !strings.Contains(err.Error(), "GH_HOST is not") {
			t.Errorf("%s: got %v", host, err)
		}
	}
}

func TestGitHubTokenOnlyReadsUnlessWritingIsAskedFor(t *testing.T) {
	for host, api := range map[string][2]string{"github.com": {"api.github.com", "api.github.com/graphql"}, "git.test": {"git.test/api/v3", "git.test/api/graphql"}} {
		for kind, writes := range map[string]bool{GitHub: false, GitHubWrite: true} {
			secret := newCaller(t, nil).ask(kind, "", "GH_HOST="+host).Secrets[0]
			want(t, "mutations", !secret.GetNoMutations(), writes)
			wantScope(t, secret, map[string]bool{
				"GET https://" + api[0] + "/user": true, "POST https://" + api[1]: true, "POST https://" + host + "/a/b.git/git-upload-pack": true,
				"POST https://" + api[0] + "/user/repos": writes, "DELETE https://" + api[0] + "/repos/a/b": writes,
				"POST https://" + host + "/a/b.git/git-receive-pack": writes, "POST https://" + host + "/a/b.git/info/lfs/locks": writes,
				"GET https://github-cloud.s3.amazonaws.com/a": false,
			})
		}
	}
}

func TestCredentialIsNotSentWithoutTLS(t *testing.T) {
	c := newCaller(t, nil)
	answer := c.ask("npm", `{"registry": "http://me:s3cret@npm.test"}`)
	wantSecrets(t, answer)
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

func TestAToolIsAskedAgainOnlyOnceItsSettingsChange(t *testing.T) {
	c := newCaller(t, map[string]string{"https://one.test/npm/latest": `{"dist": {"tarball": "https://files.test/npm.tgz"}}`})
	c.options.MemoDir = t.TempDir()
	npmrc := c.write(".npmrc", "//one.test/:_authToken=first-s3cret")
	says := func(host string) string {
		return fmt.Sprintf(`{"registry": "https://%s", "userconfig": %q}`, host, npmrc)
	}
	first := c.ask("npm", says("one.test"))

	clear(c.asked)
	again := c.ask("npm", says("two.test"))
	want(t, "the hosts", again.Hosts, []string{"files.test:443"})
	want(t, "the files", again.Files, first.Files)
	want(t, "the requests", len(c.asked), 0)
	wantSecrets(t, again, "npm first-s3cret BEARER")

	want(t, "with a variable", c.ask("npm", says("two.test"), "npm_config_registry=x").Hosts, []string{"two.test:443"})
	c.write(".npmrc", "")
	want(t, "with new settings", c.ask("npm", says("three.test")).Hosts, []string{"three.test:443"})

	c.ask("pip", "global.index-url='https://me:s3cret@pip.test/simple'")
	c.ask("cargo", `{"registries": {"team": {"index": "sparse+https://crates.test/", "token": "s3cret"}}}`)
	memos, _ := filepath.Glob(c.options.MemoDir + "/*")
	want(t, "the number of memos", len(memos), 4)
	for _, memo := range memos {
		if text, _ := os.ReadFile(memo); strings.Contains(string(text), "s3cret") {
			t.Errorf("%s has a token: %s", memo, text)
		}
	}
}
