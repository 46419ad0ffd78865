package remotes

import (
	"cmp"
	"context"
	"encoding/base64"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// sshSettings are what ssh -G prints: the values of each keyword.
type sshSettings map[string][]string

func (s sshSettings) get(keyword string) string { return strings.Join(s[keyword], " ") }

// ssh returns the secret for an ssh remote, or nil if it is out of reach. The user's own ssh says
// which server, user and keys it would use.
func (l *lender) ssh(ctx context.Context, url string, u gitremote.SSHURL) *cordonv1.HostSecret {
	args := []string{"-c", cmp.Or(l.env.ForTools().Get("GIT_SSH_COMMAND"), l.config.forURL("core", "sshcommand", "").usersOwn(), "ssh") + ` "$@"`, "ssh", "-G"}
	if u.Port != "" {
		args = append(args, "-p", u.Port)
	}
	text, err := l.env.Output(ctx, "/bin/sh", append(args, u.Login)...)
	if err != nil {
		return nil // then git cannot fetch on the host either
	}
	settings := sshSettings{}
	for line := range strings.Lines(text) {
		keyword, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		settings[keyword] = append(settings[keyword], value)
	}
	access := &cordonv1.SshAccess{
		Address: net.JoinHostPort(settings.get("hostname"), settings.get("port")), User: settings.get("user"),
		AgentSocket: l.agentSocket(settings.get("identityagent")), IdentitiesOnly: settings.get("identitiesonly") == "yes",
	}
	if !l.reach.has((&gitremote.Remote{SSH: &gitremote.SSH{Address: access.GetAddress()}}).Target()) {
		if alias := u.Login[strings.LastIndex(u.Login, "@")+1:]; alias != settings.get("hostname") && l.reach.has(policy.Target{Name: alias, Protocol: policy.TCP, Port: 22}) {
			l.noticef("%s is an alias in your ssh config; allow %s in its place", alias, access.GetAddress())
		}
		return nil
	}
	if settings.get("proxyjump")+settings.get("proxycommand") != "" {
		l.noticef("%s is dialled directly, and not through the proxy in your ssh config", access.GetAddress())
	}
	access.KnownHosts = l.knownHosts(ctx, settings)
	secret := &cordonv1.HostSecret{Git: &cordonv1.GitRemote{Url: url, Ssh: access}}
	var keys []byte
	for _, name := range settings["identityfile"] {
		// The public half leads to a key that only the agent can use.
		for _, file := range []string{l.inHome(name), l.inHome(name) + ".pub"} {
			key, err := os.ReadFile(file)
			if err == nil && l.env.Trusted(file) && base64.StdEncoding.EncodedLen(len(keys)+len(key)+1) <= route.MaxSecretBytes {
				keys = append(append(keys, key...), '\n')
			}
		}
	}
	if len(keys) > 0 {
		secret.Secret = client.SecretValue(base64.StdEncoding.EncodeToString(keys))
	}
	return secret
}

// inHome expands the "~/" in a path of ssh's, which stands for the account's home.
func (l *lender) inHome(path string) string {
	rest, ok := strings.CutPrefix(path, "~/")
	if !ok {
		return path
	}
	if account, err := user.Current(); err == nil {
		return filepath.Join(account.HomeDir, rest)
	}
	return filepath.Join(l.env.Home(), rest)
}

// agentSocket returns the real path of the agent that IdentityAgent names, or "" if there is none.
func (l *lender) agentSocket(setting string) string {
	path := l.inHome(setting)
	if variable, ok := strings.CutPrefix(setting, "$"); ok || setting == "" || setting == "SSH_AUTH_SOCK" {
		path = l.env.Get(cmp.Or(variable, "SSH_AUTH_SOCK"))
	}
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil || !l.env.Trusted(path) {
		return ""
	}
	return resolved
}

// knownHosts returns the lines of the user's and the system's known_hosts for the server, hashed ones included.
func (l *lender) knownHosts(ctx context.Context, settings sshSettings) (lines []string) {
	name := settings.get("hostname")
	if port := settings.get("port"); port != "22" {
		name = "[" + name + "]:" + port
	}
	keygen, err := l.env.Find(ctx, "ssh-keygen")
	for _, file := range strings.Fields(settings.get("userknownhostsfile") + " " + settings.get("globalknownhostsfile")) {
		if _, statErr := os.Stat(l.inHome(file)); err != nil || statErr != nil || !l.env.Trusted(l.inHome(file)) {
			continue
		}
		found, _ := l.env.Output(ctx, keygen, "-F", cmp.Or(settings.get("hostkeyalias"), name), "-f", l.inHome(file)) // it fails if it finds none
		for line := range strings.Lines(found) {
			if !strings.HasPrefix(line, "#") {
				lines = append(lines, strings.ToValidUTF8(strings.TrimSpace(line), "?"))
			}
		}
	}
	return lines
}
