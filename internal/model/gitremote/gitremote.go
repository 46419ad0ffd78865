// Package gitremote describes a git repository on a server that a sandbox may fetch from with
// the user's credential, and the branches that it may push to. It is pure.
package gitremote

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
)

// Where the gateway takes git's ssh connections, on the sandbox's loopback. The address is the
// name server's, and the port is one that no program uses.
const (
	SSHHost = "127.0.0.53"
	SSHPort = 54
)

const (
	// MaxPatterns bounds the patterns of branches of one sandbox.
	MaxPatterns   = 64
	maxTextBytes  = 1024
	maxKnownBytes = 32 << 10
)

// A Remote is one repository. The API's GitRemote describes its fields.
type Remote struct {
	URL string `json:"url"`
	// SSH is nil for an https URL.
	SSH *SSH `json:"ssh,omitempty"`
	// Push has the patterns of the branches that may be pushed to. The supervisor sets it.
	Push []string `json:"push,omitempty"`
}

// SSH is how the user reaches a remote over ssh.
type SSH struct {
	Address        string   `json:"address"`
	User           string   `json:"user"`
	KnownHosts     []string `json:"knownHosts,omitempty"`
	AgentSocket    string   `json:"agentSocket,omitempty"`
	IdentitiesOnly bool     `json:"identitiesOnly,omitempty"`
}

// An SSHURL is an ssh remote as git passes it to ssh. No shell gives any of its characters a meaning in quotes.
type SSHURL struct {
	// Login is [USER@]HOST.
	Login, Port, Path string
}

var sshURLs = sync.OnceValue(func() [2]*regexp.Regexp {
	const login, path = `((?:\w[\w.+-]*@)?\w[\w.-]*)`, `[\w.~/@+=:-]*`
	return [...]*regexp.Regexp{
		regexp.MustCompile(`^(?:ssh|git\+ssh|ssh\+git)://` + login + `(?::(\d+))?(/` + path + `)$`),
		regexp.MustCompile(`^` + login + `():([\w.~/]` + path + `)$`),
	}
})

// ParseSSH reads ssh://[USER@]HOST[:PORT]/PATH or [USER@]HOST:PATH.
func ParseSSH(text string) (SSHURL, bool) {
	if m := sshURLs()[0].FindStringSubmatch(text); m != nil {
		if strings.HasPrefix(m[3], "/~") {
			m[3] = m[3][1:]
		}
		return SSHURL{m[1], m[2], m[3]}, true
	}
	if m := sshURLs()[1].FindStringSubmatch(text); m != nil && !strings.Contains(text, "://") {
		return SSHURL{m[1], "", m[3]}, true
	}
	return SSHURL{}, false
}

// Normalize reports what is wrong with r. field ends in a dot. Its errors quote no URL, which may hold a token.
func (r *Remote) Normalize(problems *errdefs.Problems, field string) {
	_, isSSH := ParseSSH(r.URL)
	switch _, err := r.Rules(); {
	case len(r.URL) > maxTextBytes:
		problems.Addf(field+"url", "longer than %d bytes", maxTextBytes)
	case isSSH != (r.SSH != nil):
		problems.Addf(field+"ssh", "an ssh URL needs it, and no other takes it")
	case err != nil:
		problems.Addf(field+"url", "%w", err)
	case !isSSH:
	case r.Target().Port == 0:
		problems.Addf(field+"ssh.address", "write it as HOST:PORT")
	case r.SSH.User == "" || len(r.SSH.User)+len(r.SSH.AgentSocket) > maxTextBytes || len(strings.Join(r.SSH.KnownHosts, "\n")) > maxKnownBytes:
		problems.Addf(field+"ssh", "give a user, and at most %d bytes of known hosts", maxKnownBytes)
	case r.SSH.AgentSocket != "" && (!path.IsAbs(r.SSH.AgentSocket) || path.Clean(r.SSH.AgentSocket) != r.SSH.AgentSocket):
		problems.Addf(field+"ssh.agent_socket", "give a clean, absolute path")
	}
}

// Target returns the server that is dialled. Its port is 0 if r is malformed.
func (r *Remote) Target() (t policy.Target) {
	var host, port string
	if u, err := url.Parse(r.URL); r.SSH != nil {
		host, port, _ = net.SplitHostPort(r.SSH.Address)
	} else if err == nil {
		host, port = u.Hostname(), cmp.Or(u.Port(), "443")
	}
	t, ok := policy.ParseServer(host, port)
	if t.Addr.IsLoopback() {
		t = policy.Target{Name: policy.Localhost, Protocol: policy.TCP, Port: t.Port}
	} else if !ok {
		t = policy.Target{}
	}
	return t
}

// Rules returns the requests of git and Git LFS to an https remote, with and without the ".git"
// that servers add or ignore. An ssh remote has none.
func (r *Remote) Rules() (rules []policy.Rule, _ error) {
	if r.SSH != nil {
		return nil, nil
	}
	u, err := url.Parse(r.URL)
	if err != nil || u.Scheme != "https" || u.User != nil || strings.ContainsAny(r.URL, "?#* ") {
		return nil, errors.New("write it as https://HOST[:PORT]/PATH with no user, or as git writes an ssh URL")
	}
	base := strings.TrimSuffix(strings.TrimRight(r.URL, "/"), ".git")
	for _, entry := range []string{
		"GET %s/info/refs", "POST %s/git-upload-pack", "POST %s/git-receive-pack",
		"GET %s.git/info/refs", "POST %s.git/git-upload-pack", "POST %s.git/git-receive-pack",
		"GET,POST,PUT %s.git/info/lfs/**", "GET,PUT %s.git/gitlab-lfs/objects/**",
	} {
		if strings.Trim(u.Path, "/") == "" && strings.Contains(entry, ".git") {
			continue // it would change the host
		}
		rule, _, err := policy.Parse(fmt.Sprintf(entry, strings.TrimRight(base, "/")))
		if err != nil {
			return nil, err
		}
		rules = append(rules, rule)
	}
	return rules, nil
}

// CheckPatterns reports what is wrong with patterns of branches.
func CheckPatterns(problems *errdefs.Problems, field string, patterns []string) {
	if len(patterns) > MaxPatterns {
		problems.Addf(field, "%d patterns; at most %d", len(patterns), MaxPatterns)
		return
	}
	for i, pattern := range patterns {
		if !IsBranch(strings.ReplaceAll(pattern, "*", "x")) || strings.HasPrefix(pattern, "refs/") {
			problems.Addf(fmt.Sprintf("%s[%d]", field, i), "%.80q is no branch's name; write one such as main, or agent/*, without refs/heads/", pattern)
		}
	}
}

// IsBranch reports whether name can be a branch's, and means nothing else to a server.
func IsBranch(name string) bool {
	return len(name) <= 255 && !strings.Contains(name, "..") && !strings.Contains(name, "@{") && !slices.Contains(strings.Split(name, "/"), "") &&
		!strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || strings.ContainsRune("~^:?*[\\%\x7f", r) })
}

// Permits reports whether one of patterns matches a branch. As in a refspec, a star matches slashes too.
func Permits(patterns []string, branch string) bool {
	flat := strings.NewReplacer("/", "\n")
	return IsBranch(branch) && slices.ContainsFunc(patterns, func(pattern string) bool {
		ok, _ := path.Match(flat.Replace(pattern), flat.Replace(branch)) // CheckPatterns leaves no way to be malformed
		return ok
	})
}

// SSHCommand returns a GIT_SSH_COMMAND that takes git's connections to these remotes to the gateway,
// which knows each by its name, and leaves other connections alone. It returns "" if none is ssh.
func SSHCommand(names []string, remotes []*Remote) string {
	var cases strings.Builder
	for i, r := range remotes {
		if u, ok := ParseSSH(r.URL); ok {
			fmt.Fprintf(&cases, `*" %s git-"*"-pack '%s'") name=%s;; `, u.Login, u.Path, names[i])
		}
	}
	if cases.Len() == 0 {
		return ""
	}
	// Only the gateway can listen on that port, so there is no host key to check.
	return fmt.Sprintf(`cordon_ssh() { case " $*" in %s*) exec ssh "$@";; esac; `+
		`exec ssh -F /dev/null -l "$name" -p %d -o HostName=%s -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR "$@"; }; cordon_ssh`,
		cases.String(), SSHPort, SSHHost)
}
