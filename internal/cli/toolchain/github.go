package toolchain

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/scope"
)

// The kinds that set up gh and git for GitHub. They need no program on the host.
const (
	GitHub      = "github"
	GitHubWrite = "github-write"
)

const publicGitHub = "github.com"

// gitHubSite lists the hosts of one installation of GitHub.
type gitHubSite struct {
	// variables may hold the token, in gh's order of precedence.
	variables []string
	// hosts take the token. The first serves git.
	hosts []string
	// graphQL is the URL of the GraphQL API.
	graphQL string
	// downloads serve files at signed URLs, and uploads take LFS objects and release assets.
	downloads, uploads []string
}

// siteOf returns the site for a value of GH_HOST. Only a server of one's own has the enterprise
// variables, so no value sends GH_TOKEN to a host that is not GitHub's.
func siteOf(host string) gitHubSite {
	site := gitHubSite{
		variables: []string{"GH_TOKEN", "GITHUB_TOKEN"},
		hosts:     []string{host, "api." + host, "uploads." + host},
		graphQL:   "https://api." + host + "/graphql",
		downloads: []string{"*." + host},
	}
	switch {
	case host == publicGitHub:
		site.hosts = append(site.hosts, "raw.githubusercontent.com")
		site.downloads = []string{"codeload.github.com", "github-cloud.s3.amazonaws.com"}
		for _, name := range []string{"objects", "release-assets", "github-cloud", "media", "*.actions"} {
			site.downloads = append(site.downloads, name+".githubusercontent.com")
		}
		site.uploads = []string{"github-cloud.s3.amazonaws.com", "lfs.github.com"}
	case strings.HasSuffix(host, ".ghe.com"):
		site.uploads = site.downloads
	default:
		site.variables = []string{"GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN"}
		site.hosts, site.graphQL = []string{host}, "https://"+host+"/api/graphql"
		site.downloads = []string{"codeload." + host, "media." + host, "objects." + host, "raw." + host}
		site.uploads = []string{"media." + host, "uploads." + host}
	}
	return site
}

func (q *query) gitHub(ctx context.Context) error {
	host := strings.ToLower(cmp.Or(q.env.Get("GH_HOST"), publicGitHub))
	u, err := url.Parse("https://" + host)
	if rule, _, bad := policy.Parse(host); cmp.Or(err, bad) != nil || u.Host != host || !isWeb(u) || rule.Kind() != policy.KindName {
		return fmt.Errorf("your GH_HOST is not a host's name, such as %s; correct or unset it", publicGitHub)
	}
	site := siteOf(host)
	token, err := q.gitHubToken(ctx, host, site.variables)
	if err != nil {
		return err
	}
	if err := q.useCertificates([]string{"SSL_CERT_FILE", "GIT_SSL_CAINFO"}, q.env.Get("SSL_CERT_FILE"), q.env.Get("GIT_SSL_CAINFO")); err != nil {
		return err
	}

	secret := &cordonv1.HostSecret{Name: GitHub, Variable: site.variables[0], Hosts: append([]string{HostPort(u)}, site.hosts[1:]...)}
	if token != "" {
		secret.Secret = client.SecretValue(token)
	}
	q.Secrets, q.Login = append(q.Secrets, secret), fmt.Sprintf("run `gh auth login --hostname %s`, export %s", host, site.variables[0])
	q.Rules = scope.Scope{Methods: readMethods()}.Entries(site.downloads)
	if q.kind == GitHubWrite {
		q.Rules = append(q.Rules, scope.Scope{Methods: []string{http.MethodPost, http.MethodPut}}.Entries(site.uploads)...)
	} else {
		// A GraphQL query, a fetch, and the lookups of LFS objects and locks are POSTs that only read.
		secret.Methods, secret.NoMutations = readMethods(), new(true)
		posts := scope.Scope{Methods: []string{http.MethodPost}, Paths: []string{"/*/*/git-upload-pack", "/*/*/info/lfs/objects/batch", "/*/*/info/lfs/locks/verify"}}
		secret.Hosts = append(secret.Hosts, posts.Entries([]string{site.graphQL, host})...)
	}

	q.Env["GH_HOST"], q.Env["GH_NO_UPDATE_NOTIFIER"] = q.env.Get("GH_HOST"), "1"
	helper, rewrite := "credential."+u.String()+".helper", "url."+u.String()+"/.insteadOf"
	q.GitConfig = [][2]string{
		{helper, ""}, // An empty value drops the helpers that came before.
		{helper, `!f() { test "$1" != get || printf 'username=x-access-token\npassword=%s\n' "$` + secret.Variable + `"; }; f`},
		{rewrite, "git@" + u.Hostname() + ":"},
		{rewrite, "ssh://git@" + u.Hostname() + "/"},
	}
	return nil
}

// gitHubToken returns the token in the first of variables that is set, or else the one that gh has
// stored for host. It returns "" if there is none.
func (q *query) gitHubToken(ctx context.Context, host string, variables []string) (string, error) {
	for _, name := range variables {
		if token := strings.TrimSpace(q.env.Get(name)); token != "" {
			return token, nil
		}
	}
	dir := cmp.Or(q.env.Get("GH_CONFIG_DIR"), path.Join(q.env.Dir("XDG_CONFIG_HOME", ".config"), "gh"))
	if err := q.requireTrusted(path.Join(dir, "hosts.yml"), path.Join(dir, "config.yml")); err != nil {
		return "", err
	}
	var token string
	if gh, err := q.env.Find(ctx, "gh"); err == nil {
		// Without these variables, gh cannot answer with another site's token. It fails if it has no login.
		token, _ = q.env.With(map[string]string{"GH_TOKEN": "", "GITHUB_TOKEN": "", "GH_NO_UPDATE_NOTIFIER": "1"}).Output(ctx, gh, "auth", "token", "--hostname", host)
	}
	return token, nil
}
