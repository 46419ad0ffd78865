// Package remotes lets a sandbox fetch from its workspace's git remotes with the user's own
// credentials, by turning each remote into a secret. It runs in the client, with the user's rights.
//
// A repository may be a stranger's, so no program that its own config names is run.
package remotes

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
)

// Reach is what a sandbox may connect to.
type Reach struct {
	Rules []string
	// Any is set if every public host is allowed, or can be approved.
	Any bool
}

// ReachOf returns what a spec allows.
func ReachOf(spec *cordonv1.Spec) Reach {
	n := spec.GetNetwork()
	return Reach{Rules: slices.Concat(n.GetAllow(), hostsOf(spec)), Any: n.GetAsk() || n.GetMode() == cordonv1.NetworkMode_NETWORK_MODE_PUBLIC}
}

// hostsOf returns rules for the hosts of a spec's secrets.
func hostsOf(spec *cordonv1.Spec) (rules []string) {
	for _, s := range spec.GetSecrets() {
		rules = append(rules, scope.Scope{}.Entries(s.GetHosts())...)
	}
	return rules
}

func (r Reach) has(t policy.Target) bool {
	return t.Port != 0 && (r.Any || slices.ContainsFunc(r.Rules, func(entry string) bool {
		rule, _, err := policy.Parse(entry)
		return err == nil && rule.Reaches(t)
	}))
}

// A lender finds the secrets for one workspace.
type lender struct {
	env *userenv.Env
	git string
	// served is the part of reach that the spec's own secrets are for.
	reach, served Reach
	// config is the workspace's git config, with the user's and the system's.
	config  config
	notices []string
}

// Secrets returns a secret for each remote of spec's workspace that is within reach, and notices for
// the user. A remote with no credential gets one only if pushes is set, so that its pushes are checked.
func Secrets(ctx context.Context, env *userenv.Env, spec *cordonv1.Spec, reach Reach, pushes bool) (secrets []*cordonv1.HostSecret, notices []string) {
	l := &lender{env: env, reach: reach, served: Reach{Rules: hostsOf(spec)}}
	mode, dir := spec.GetWorkspace().GetGit(), spec.GetWorkspace().GetSource()
	// With a shared git directory, the sandbox has whatever credentials are in it.
	if dir == "" || mode == cordonv1.GitMode_GIT_MODE_HIDDEN || mode == cordonv1.GitMode_GIT_MODE_SHARED || !reach.Any && len(reach.Rules) == 0 || !l.readConfig(ctx, dir) {
		return nil, nil
	}
	var lent []string
	for _, r := range l.config.remotes() {
		var secret *cordonv1.HostSecret
		if u, isSSH := gitremote.ParseSSH(r.url); !isSSH {
			secret = l.https(ctx, r.url, pushes)
		} else if !hasOwnSSH(spec) {
			secret = l.ssh(ctx, r.url, u)
		}
		if secret == nil || slices.ContainsFunc(slices.Concat(spec.GetSecrets(), secrets), func(s *cordonv1.HostSecret) bool {
			return s.GetGit().GetUrl() == secret.GetGit().GetUrl()
		}) {
			continue
		}
		if len(spec.GetRoutes())+len(spec.GetSecrets())+len(secrets) >= route.MaxRoutes*3/4 {
			l.noticef("%s and any further remotes get no credential, since there are too many", secret.GetGit().GetUrl())
			break
		}
		secret.Name = nameFor(r.name, slices.Concat(spec.GetSecrets(), secrets))
		if secrets = append(secrets, secret); secret.Secret != nil || secret.GetGit().GetSsh() != nil {
			lent = append(lent, secret.GetGit().GetUrl())
		}
	}
	if len(lent) > 0 {
		l.noticef("git inside can fetch from %s as you; your credential stays outside", strings.Join(lent, ", "))
	}
	return secrets, l.notices
}

func (l *lender) noticef(format string, args ...any) {
	if notice := fmt.Sprintf(format, args...); !slices.Contains(l.notices, notice) {
		l.notices = append(l.notices, notice)
	}
}

// readConfig reports whether dir is a repository's top, and its config could be read.
func (l *lender) readConfig(ctx context.Context, dir string) bool {
	_, err := os.Lstat(filepath.Join(dir, ".git"))
	if err == nil {
		l.git, err = l.env.Find(ctx, "git")
	}
	if err != nil {
		return false
	}
	text, err := l.env.Output(ctx, l.git, "-C", dir, "config", "--list", "--show-scope", "--null")
	if err != nil {
		l.noticef("git's remotes get no credential: %v", err)
	}
	l.config = parseConfig(text)
	return true
}

// nameFor returns the name of a remote's secret, which none of taken has.
func nameFor(remote string, taken []*cordonv1.HostSecret) string {
	base := "git-" + regexp.MustCompile(`[^A-Za-z0-9._-]`).ReplaceAllString(remote, "-")
	base = base[:min(len(base), 56)]
	name := base
	for n := 2; slices.ContainsFunc(taken, func(s *cordonv1.HostSecret) bool { return s.GetName() == name }); n++ {
		name = fmt.Sprint(base, "-", n)
	}
	return name
}

// hasOwnSSH reports whether the user has given the sandbox its own way to log in with ssh.
func hasOwnSSH(spec *cordonv1.Spec) bool {
	for _, name := range []string{"SSH_AUTH_SOCK", "GIT_SSH", "GIT_SSH_COMMAND"} {
		if _, set := spec.GetEnv()[name]; set {
			return true
		}
	}
	return spec.GetFilesystem() == cordonv1.FilesystemMode_FILESYSTEM_MODE_FULL || slices.ContainsFunc(spec.GetMounts(), func(m *cordonv1.Mount) bool {
		return strings.Contains(m.GetSource()+"/"+m.GetTarget()+"/", "/.ssh/")
	})
}
