package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

const (
	remotePassword = "real-git-password-0123456789"
	remoteSSHPort  = "2200"
)

// A gitServer has the repositories app.git and other.git, each with the branches main and old.
type gitServer struct {
	// gitShell is in the server's directory, as the user who owns it.
	gitShell
	// user has a home, and a clone of app.git in w.
	user gitShell
	home string
	// host is the rule that allows the server, and url is that of app.git.
	host, url string
}

// remoteOwner is the server's account.
var remoteOwner = harness.Bob

func newGitServer(t *testing.T, c harness.Caller) gitServer {
	t.Helper()
	testenv.RequireTool(t, "/usr/bin/git")
	const identity = "export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@a.test GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@a.test\n"
	server := newGitShell(t, c.As(remoteOwner), identity+`git init -qb main seed; cd seed
		for n in 1 2 3; do git commit -q --allow-empty -m "commit $n"; done; git branch old HEAD~2; cd ..
		git clone -q --bare seed app.git; git clone -q --bare seed other.git; git -C seed bundle create -q ../all.bundle --all; chmod -R a+rX .`)
	home := c.TempDir()
	user := newGitShell(t, c.Env("HOME="+home), "git clone -q "+server.dir+"/all.bundle w")
	return gitServer{gitShell: server, user: user, home: home}
}

// serveGitOverHTTPS serves git's own backend to whoever has the password, which the user's helper knows.
func serveGitOverHTTPS(t *testing.T, c harness.Caller) gitServer {
	t.Helper()
	s := newGitServer(t, c)
	// The backend runs as root, and leaves its files to the server's owner.
	script := filepath.Join(harness.TempDir(t, harness.Root), "backend")
	harness.Check(t, os.WriteFile(script, fmt.Appendf(nil, "#!/bin/sh\nexec setpriv --reuid %d --regid %[1]d --clear-groups git http-backend\n", remoteOwner.UID), 0o700))
	backend := &cgi.Handler{Path: script, Dir: "/", Env: []string{"GIT_PROJECT_ROOT=" + s.dir, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=me", "HOME=/none"}, Stderr: t.Output()}
	up := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "me" || password != remotePassword {
			w.Header().Set("WWW-Authenticate", "Basic")
			http.Error(w, "who?", http.StatusUnauthorized)
			return
		}
		r.TransferEncoding = nil // package cgi refuses a chunked body, though the backend reads one to its end
		backend.ServeHTTP(w, r)
	}))
	s.host, s.url = up.host, up.url("/app.git")
	harness.WriteFile(t, harness.Alice, s.home+"/.git-credentials", "https://me:"+remotePassword+"@"+up.host+"\n")
	harness.WriteFile(t, harness.Alice, s.home+"/.gitconfig", "[credential]\n\thelper = store\n[http]\n\tsslCAInfo = "+up.world.CAFile+"\n")
	s.user.host("git -C w remote set-url origin " + s.url)
	return s
}

// serveGitOverSSH runs OpenSSH's server, which the user's ssh config calls "work". The user's key is ~/.ssh/id_ed25519.
func serveGitOverSSH(t *testing.T, c harness.Caller) gitServer {
	t.Helper()
	s, root := newGitServer(t, c), harness.Checkout(t, ".cache/openssh-server")
	testenv.RequireTool(t, filepath.Join(root, "usr/sbin/sshd"))
	// The checkout may be closed to other users.
	programs := harness.TempDir(t, harness.Root)
	harness.Bind(t, harness.Root, root, programs)
	world.Cover(t, "/etc/passwd", fmt.Sprintf("%sgit:x:%d:%[2]d::%s:/bin/sh\nalice:x:%d:%[4]d::%s:/bin/sh\n",
		harness.ReadFile(t, "/etc/passwd"), remoteOwner.UID, s.dir, harness.Alice.UID, s.home))

	s.gitShell.host("ssh-keygen -qt ed25519 -N '' -f host_key")
	s.user.host(fmt.Sprintf(`mkdir ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/id_ed25519
		printf 'Host work\n HostName a.test\n Port %s\n User git\n' >~/.ssh/config
		echo '[a.test]:%[1]s %s' >~/.ssh/known_hosts; ssh-keygen -qH 2>&1; git -C w remote set-url origin work:app.git`,
		remoteSSHPort, strings.TrimSpace(harness.ReadFile(t, s.dir+"/host_key.pub"))))
	harness.WriteFile(t, remoteOwner, s.dir+"/authorized", harness.ReadFile(t, s.home+"/.ssh/id_ed25519.pub"))

	address := net.JoinHostPort(world.ServerA, remoteSSHPort)
	sshd := exec.Command(programs+"/usr/sbin/sshd", "-De", "-f", "/dev/null", "-h", s.dir+"/host_key", "-o", "ListenAddress="+address, "-o", "PidFile=none",
		"-o", "AuthorizedKeysFile="+s.dir+"/authorized", "-o", "StrictModes=no", "-o", "AcceptEnv=GIT_PROTOCOL")
	for option, program := range map[string]string{"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"} {
		if path := programs + "/usr/lib/openssh/" + program; harness.Exists(path) {
			sshd.Args = append(sshd.Args, "-o", option+"="+path)
		}
	}
	sshd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: remoteOwner.UID, Gid: remoteOwner.GID}}
	harness.Check(t, harness.World(t).Start(sshd))
	t.Cleanup(func() { _, _ = sshd.Process.Kill(), sshd.Wait() })
	testenv.Eventually(t, "sshd to listen", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	s.host, s.url = "a.test:"+remoteSSHPort, "work:app.git"
	return s
}

// onBothTransports runs a test against a server over HTTPS, and one over ssh.
func onBothTransports(t *testing.T, test func(*testing.T, gitServer)) {
	t.Helper()
	s := harness.Start(t)
	t.Run("https", func(t *testing.T) { test(t, serveGitOverHTTPS(t, s.T(t))) })
	t.Run("ssh", func(t *testing.T) { test(t, serveGitOverSSH(t, s.T(t))) })
}

// launch starts a sandbox that can commit, and may reach the server.
func (s gitServer) launch(flags ...string) harness.Sandbox {
	box := s.user.launch(append([]string{"--git", "sync", "--allow", s.host}, flags...)...)
	s.t.Cleanup(box.Teardown)
	return box
}

// tip returns the subject of a branch's last commit on the server, or "" if there is no such branch.
func (s gitServer) tip(branch string) string {
	return strings.TrimSpace(s.gitShell.host("git -C app.git for-each-ref --format='%(subject)' refs/heads/" + branch))
}
