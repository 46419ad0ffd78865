package remotes

import (
	"cmp"
	"context"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/route"
)

// helperTimeout bounds the wait for a credential helper, which may be waiting for a locked keyring.
const helperTimeout = 10 * time.Second

// https returns the secret for an https remote, or nil if it needs none.
func (l *lender) https(ctx context.Context, text string, pushes bool) *cordonv1.HostSecret {
	u, err := url.Parse(text)
	if err != nil {
		return nil
	}
	bare := *u
	bare.User = nil
	remote := gitremote.Remote{URL: bare.String()}
	if _, err := remote.Rules(); err != nil || !l.reach.has(remote.Target()) {
		return nil
	}
	if l.served.has(remote.Target()) && !pushes {
		return nil // the user has said which token that host gets
	}
	secret := &cordonv1.HostSecret{Git: &cordonv1.GitRemote{Url: remote.URL}}
	credential, form := l.credential(ctx, u, remote.URL)
	if _, err := route.ParseSecret(credential); err == nil {
		secret.Secret, secret.Form = client.SecretValue(credential), form
	} else if !pushes {
		return nil
	}
	ca := cmp.Or(l.env.Get("GIT_SSL_CAINFO"), l.config.forURL("http", "sslcainfo", remote.URL).usersOwn())
	if rest, ok := strings.CutPrefix(ca, "~/"); ok {
		ca = l.env.Home() + "/" + rest
	}
	if text, err := os.ReadFile(ca); err == nil && l.env.Trusted(ca) && route.CheckCA(text) == nil {
		secret.CaFile = ca
	}
	return secret
}

// credential returns what git would send to a remote, or "". bare is its URL with no user.
func (l *lender) credential(ctx context.Context, u *url.URL, bare string) (string, cordonv1.SecretForm) {
	// CI systems put their token in a header.
	for _, s := range l.config.forURL("http", "extraheader", bare) {
		if name, value, _ := strings.Cut(s.value, ":"); strings.EqualFold(name, "Authorization") {
			return value, cordonv1.SecretForm_SECRET_FORM_RAW
		}
	}
	user := u.User.Username()
	password, hasPassword := u.User.Password()
	if !hasPassword {
		filled := l.askHelpers(ctx, u)
		user, password = cmp.Or(filled["username"], user), filled["password"]
	}
	if user+password == "" {
		return "", 0
	}
	return user + ":" + password, cordonv1.SecretForm_SECRET_FORM_BASIC
}

// askHelpers returns the fields that the user's credential helpers give for a URL, without a prompt.
func (l *lender) askHelpers(ctx context.Context, u *url.URL) map[string]string {
	// git runs outside the repository, with the settings that apply inside it.
	args, hasHelper := []string{"-c", "core.askPass=", "-c", "credential.helper="}, false
	for _, s := range l.config {
		_, isHelper := s.in("credential", "helper")
		switch {
		case !strings.HasPrefix(s.key, "credential.") || strings.Contains(s.key, "="):
		// A bare name is a program on the user's PATH, and store and cache run nothing.
		case isHelper && s.local && !regexp.MustCompile(`^([a-z][a-z0-9-]*|(store|cache)( [\w./~=-]+)*)?$`).MatchString(s.value):
			l.noticef("the credential helper in the repository's own git config is not run; name it in your global config")
		default:
			args, hasHelper = append(args, "-c", s.key+"="+s.value), hasHelper || isHelper
		}
	}
	if !hasHelper {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, helperTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, l.git, append(args, "credential", "fill")...)
	// With no terminal of its own, a helper cannot ask either.
	cmd.Dir, cmd.Stdin, cmd.WaitDelay, cmd.SysProcAttr = "/", strings.NewReader("url="+u.String()+"\n\n"), time.Second, &syscall.SysProcAttr{Setsid: true}
	for name, value := range l.env.ForTools().With(map[string]string{"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "SSH_ASKPASS": "", "GCM_INTERACTIVE": "never"}).All() {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	out, _ := cmd.Output() // it fails if no helper has a credential
	if ctx.Err() != nil {
		l.noticef("your git credential helper did not answer for %s within %v", u.Host, helperTimeout)
	}
	fields := map[string]string{}
	for line := range strings.Lines(string(out)) {
		key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "=")
		fields[key] = value
	}
	return fields
}
