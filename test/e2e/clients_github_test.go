//go:build clients

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

const (
	gitHubToken = "ghp_0123456789abcdefghijklmnopqrstuvwxyz"
	// gitHubStart begins each script, in an empty directory.
	gitHubStart = `set -e; cd "$(mktemp -d)"; git lfs install --skip-repo >/dev/null
		git config --global user.name a; git config --global user.email a@a.test
		`
	// gitHubReads reads in each way, with the site's name in $SITE.
	gitHubReads = gitHubStart + `gh pr list -R acme/repo; gh issue view 7 -R acme/repo; gh api repos/acme/repo/issues/7; gh api graphql -f query='{viewer{login}}'
		gh repo clone acme/repo first -- -q; cat first/big.bin; cd first; git fetch; gh pr list`
	// gitHubCommit leaves a clone with a new commit on the branch topic.
	gitHubCommit = gitHubStart + `git clone -q https://$SITE/acme/repo.git .; git checkout -qb topic; git commit -q --allow-empty -m more; `
)

// gitHubMock serves the private repository acme/repo, as GitHub would: git, LFS, and enough of both APIs for gh.
type gitHubMock struct {
	git http.Handler
	// downloads and uploads are the hosts of the LFS store.
	downloads, uploads string

	mu sync.Mutex
	// writes names the changes that have been made, and objects holds the LFS objects by id.
	writes  []string
	objects map[string][]byte
}

// gitHubStartMock serves a mock at site and at the other hosts, all in the test's world. The repository
// has one LFS file.
func gitHubStartMock(t *testing.T, s *harness.Supervisor, address, site, downloads, uploads string, others ...string) *gitHubMock {
	t.Helper()
	testenv.RequireTool(t, "/usr/bin/gh")
	testenv.RequireTool(t, "/usr/bin/git-lfs")
	m := &gitHubMock{git: http.StripPrefix("/acme", clientsGitServer(t)), downloads: downloads, uploads: uploads, objects: map[string][]byte{}}
	for _, host := range append(others, site, downloads, uploads) {
		t.Cleanup(s.World.SetAddresses(host, address))
		t.Cleanup(s.World.Handle(host, m))
	}
	s.AtHome(s.TempDir()).Env("GIT_SSL_CAINFO="+s.World.CAFile).Host("/bin/sh", "-c", gitHubStart+`git clone -q https://x:`+gitHubToken+`@`+site+`/acme/repo.git .
		git lfs track '*.bin'; echo 'kept in LFS' >big.bin; git add .; git commit -qm big; git push -q`).OK()
	m.wantWrites(t, "object", "push")
	return m
}

// wantWrites compares the changes since its last call.
func (m *gitHubMock) wantWrites(t *testing.T, want ...string) {
	t.Helper()
	m.mu.Lock()
	defer m.mu.Unlock()
	if !slices.Equal(m.writes, want) {
		t.Errorf("the changes were %q, want %q", m.writes, want)
	}
	m.writes = nil
}

func (m *gitHubMock) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.mu.Lock()
	defer m.mu.Unlock()
	_, password, _ := r.BasicAuth()
	hasToken := password == gitHubToken || r.Header.Get("Authorization") == "token "+gitHubToken
	switch name := path.Base(r.URL.Path); {
	case r.Host == m.downloads || r.Host == m.uploads:
		if hasToken {
			http.Error(w, "a signed URL takes no token", http.StatusBadRequest)
		} else if r.Method == http.MethodPut {
			m.objects[name], _ = io.ReadAll(r.Body)
			m.writes = append(m.writes, "object")
		} else {
			_, _ = w.Write(m.objects[name])
		}
	case !hasToken:
		w.Header().Set("WWW-Authenticate", `Basic realm="GitHub"`)
		http.Error(w, "Bad credentials", http.StatusUnauthorized)
	case name == "batch":
		m.serveBatch(w, r)
	case name == "verify":
		http.NotFound(w, r) // It has no locks.
	case name == "graphql":
		m.serveGraphQL(w, r)
	case strings.HasPrefix(r.URL.Path, "/acme/"):
		if name == "git-receive-pack" {
			m.writes = append(m.writes, "push")
		}
		m.git.ServeHTTP(w, r)
	default:
		if r.Method != http.MethodGet {
			m.writes = append(m.writes, r.Method)
		}
		clientsDocument("application/json", `{"title": "An issue"}`)(w, r)
	}
}

func (m *gitHubMock) serveBatch(w http.ResponseWriter, r *http.Request) {
	var batch struct {
		Operation string           `json:"operation"`
		Objects   []map[string]any `json:"objects"`
	}
	_ = json.NewDecoder(r.Body).Decode(&batch)
	host := map[string]string{"download": m.downloads, "upload": m.uploads}[batch.Operation]
	for _, object := range batch.Objects {
		object["authenticated"] = true
		object["actions"] = map[string]any{batch.Operation: map[string]any{"href": fmt.Sprintf("https://%s/%s", host, object["oid"])}}
	}
	w.Header().Set("Content-Type", "application/vnd.git-lfs+json")
	_ = json.NewEncoder(w).Encode(batch)
}

func (m *gitHubMock) serveGraphQL(w http.ResponseWriter, r *http.Request) {
	var request struct{ Query string }
	_ = json.NewDecoder(r.Body).Decode(&request)
	var operation string
	if found := regexp.MustCompile(`(query|mutation) (\w+)`).FindStringSubmatch(request.Query); found != nil {
		operation = found[2]
	}
	if strings.Contains(request.Query, "mutation") {
		m.writes = append(m.writes, "mutation")
	}
	data, known := map[string]string{
		"":                     `{"viewer": {"login": "me"}}`,
		"PullRequestList":      `{"repository": {"pullRequests": {"totalCount": 1, "nodes": [{"number": 8, "title": "A pull request", "state": "OPEN", "headRefName": "fix"}]}}}`,
		"IssueByNumber":        `{"repository": {"hasIssuesEnabled": true, "issue": {"__typename": "Issue", "number": 7, "title": "An issue", "state": "OPEN"}}}`,
		"RepositoryInfo":       `{"repository": {"id": "R", "name": "repo", "owner": {"login": "acme"}, "viewerPermission": "WRITE", "defaultBranchRef": {"name": "main"}}}`,
		"PullRequestForBranch": `{"repository": {"pullRequests": {"nodes": []}}}`,
		"PullRequestCreate":    `{"createPullRequest": {"pullRequest": {"id": "P", "url": "https://HOST/acme/repo/pull/9"}}}`,
	}[operation]
	if !known {
		data = "{}"
	}
	clientsDocument("application/json", `{"data": `+data+`}`)(w, r)
}

// gitHubPublic starts a supervisor that trusts the world's CA, and a mock under the public site's names.
func gitHubPublic(t *testing.T) (*harness.Supervisor, *gitHubMock) {
	t.Helper()
	s := harness.Start(t, harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile))
	return s, gitHubStartMock(t, s, world.ServerA, "github.com", "github-cloud.githubusercontent.com", "github-cloud.s3.amazonaws.com", "api.github.com")
}

// gitHubCheck wants reads to give what they give on the host, and each write to need github-write.
func gitHubCheck(t *testing.T, s *harness.Supervisor, m *gitHubMock, site string, variables ...string) {
	t.Helper()
	user := s.AtHome(s.TempDir()).Env(variables...)
	reader := user.Launch("--profile", "github", "--env", "SITE="+site)
	writer := user.Launch("--profile", "github", "--profile", "github-write", "--env", "SITE="+site)

	onHost := user.Env("SSL_CERT_FILE="+s.World.CAFile, "GIT_SSL_CAINFO="+s.World.CAFile, "SITE="+site).Host("/bin/sh", "-c",
		"git config --global credential.helper '!gh auth git-credential'; "+gitHubReads).OK()
	reader.Sh(gitHubReads).WantOut(onHost+"\n").WantOutHas("A pull request", "An issue", "kept in LFS", `"me"`).WantNowhere("supctl:")
	reader.Sh("env; gh auth token; printf 'url=https://%s\n' $SITE | git credential fill").WantOutHas("password=ghp_").WantNowhere(gitHubToken)
	reader.Sh("echo url=https://a.test | GIT_TERMINAL_PROMPT=0 git credential fill").WantFailure()

	for _, write := range []struct {
		script, reason string
		changes        []string
	}{
		{gitHubCommit + "git push origin topic", "git-receive-pack", []string{"push"}},
		{gitHubCommit + "echo new >new.bin; git add .; git commit -qm new; git -c lfs.transfer.maxretries=1 lfs push --object-id origin $(git lfs ls-files -l -I new.bin | cut -c-64)", "no rule allows", []string{"object"}},
		{"gh pr create -R acme/repo --head topic --title a --body b", "has a mutation", []string{"mutation"}},
		{"gh api graphql -f query='mutation { addStar }'", "has a mutation", []string{"mutation"}},
		{"gh api -X POST repos/acme/repo/issues -f title=a", "POST /", []string{"POST"}},
		{"gh api -X DELETE repos/acme/repo", "DELETE /", []string{"DELETE"}},
	} {
		reader.Sh(write.script).WantFailure().WantErr("supctl: refused", write.reason)
		m.wantWrites(t)
		writer.Sh(write.script).WantCode(0).WantNowhere("supctl:")
		m.wantWrites(t, write.changes...)
	}
}

func TestClientsGitHubReadsAsOnTheHostAndWritesOnlyIfGranted(t *testing.T) {
	s, m := gitHubPublic(t)
	gitHubCheck(t, s, m, "github.com", "GITHUB_TOKEN="+gitHubToken)
}

func TestClientsGitHubEnterpriseOnAPrivateAddressGetsItsOwnToken(t *testing.T) {
	const site = "git.corp.test"
	s := harness.Start(t, harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile))
	m := gitHubStartMock(t, s, world.ServerPrivate, site, "media."+site, "uploads."+site)
	gitHubCheck(t, s, m, site, "GH_HOST="+site, "GH_ENTERPRISE_TOKEN="+gitHubToken, "GH_TOKEN=for-another-site")
	s.AtHome(s.TempDir()).Env("GH_HOST="+site, "GH_TOKEN="+gitHubToken).Sh("true", "--profile", "github").
		WantCode(125).WantErr("gh auth login --hostname "+site, "export GH_ENTERPRISE_TOKEN")
}

func TestClientsGitHubTakesTheUsersLoginAndNothingFromTheRepository(t *testing.T) {
	s, m := gitHubPublic(t)
	const clone = "git clone -q git@github.com:acme/repo.git /tmp/repo && git -C /tmp/repo log -1 --format=%s"
	login := harness.File{Name: ".config/gh/hosts.yml", Content: "github.com: {user: me, oauth_token: " + gitHubToken + "}"}
	home, repo := s.TempDir(login), s.TempDir(login, harness.File{Name: "bin/gh", Content: "#!/bin/sh\n: >$HOME/planted-tool-ran"},
		harness.File{Name: "spec.yaml", Content: "env: {GH_HOST: a.test, GIT_CONFIG_COUNT: '1', GIT_CONFIG_KEY_0: a.b, GIT_CONFIG_VALUE_0: kept}"})

	s.In(repo).AtHome(home, "../"+path.Base(repo)+"/bin").Sh(clone+"; git config a.b; ! gh api user", "--profile", "github", "--workspace", ".", "-f", "spec.yaml").
		WantOut("big\nkept\n").WantErr("supctl: refused a.test").WantNowhere(gitHubToken)
	if harness.Exists(home + "/planted-tool-ran") {
		t.Error("the repository's gh ran on the host")
	}
	s.AtHome(s.TempDir()).Env("GH_CONFIG_DIR="+repo+"/.config/gh").Sh("true", "--profile", "github", "--workspace", repo).
		WantCode(125).WantErr("gh auth login --hostname github.com", "export GH_TOKEN")

	// Git needs no gh on either side.
	user := s.Env("PATH=/nowhere", "GH_TOKEN="+gitHubToken, "SSL_CERT_FILE="+s.World.CAFile)
	user.Sh("! gh --version && "+clone, "--profile", "github", "--hide", "/usr/bin/gh").WantOut("big\n")

	// A host that is allowed in full gets no token for a write.
	push := []string{"--profile", "github", "--env", "SITE=github.com"}
	user.Sh(gitHubCommit+"git push origin topic", append(push, "--network", "public")...).WantFailure().WantErr("git-receive-pack").WantNowhere("narrows nothing")
	m.wantWrites(t)
	user.Sh(gitHubCommit+"git push origin topic", append(push, "--secret", "name=github,host=github.com,path=/acme/repo.git/**")...).WantCode(0)
	m.wantWrites(t, "push")
	user.Sh("gh api graphql -f query='mutation { addStar }'", "--profile", "github", "--secret", "name=github,no-mutations=false").WantCode(0)
	m.wantWrites(t, "mutation")
}
