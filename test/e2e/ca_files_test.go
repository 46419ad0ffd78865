package e2e

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

const (
	caToken = "real-token-0123456789abcdef"
	// caHolds defines a shell function, which prints how many certificates each file has, and fails
	// unless the last of them is the sandbox's CA.
	caHolds = `holds() { ca=/run/cordon/trust/ca.pem; for f; do tail -n $(wc -l <$ca) "$f" | cmp - $ca || exit 1; grep -c BEGIN "$f"; done; }; `
	// caAsk asks a.test whether it gets the real token.
	caAsk = `curl -sS -H "Authorization: Bearer $TOKEN" https://a.test/who`
)

// caServe has a.test serve h to requests with the real token, and greet them at /who.
func caServe(t *testing.T, h http.Handler) {
	t.Cleanup(harness.World(t).Handle("a.test", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch _, password, _ := r.BasicAuth(); {
		case password != caToken && !strings.HasSuffix(r.Header.Get("Authorization"), caToken) && !strings.HasPrefix(r.URL.Path, "/public/"):
			w.Header().Set("WWW-Authenticate", `Basic realm="a.test"`)
			http.Error(w, "who are you?", http.StatusUnauthorized)
		case strings.HasSuffix(r.URL.Path, "/who"):
			_, _ = fmt.Fprintln(w, "welcome")
		default:
			h.ServeHTTP(w, r)
		}
	})))
}

// caStart starts a supervisor that can verify the world's servers. No sandbox's own files trust those.
func caStart(t *testing.T) *harness.Supervisor {
	t.Helper()
	return harness.Start(t, harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile))
}

// caLaunch launches a sandbox that has a secret for a.test, and reaches b.test end to end. It returns the launch's notices too.
func caLaunch(c harness.Caller, flags ...string) (box harness.Sandbox, notices string) {
	launch := c.Env("TOKEN=" + caToken).Supctl(append([]string{"launch", "--secret", "env=TOKEN,host=a.test", "--allow", "b.test"}, flags...)...)
	return c.Sandbox(launch.OK()), launch.Stderr
}

func caWantConfined(t *testing.T, box harness.Sandbox) {
	t.Helper()
	if report := box.Inspect().Isolation; report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED {
		t.Errorf("the isolation report says: %s", report.GetMessage())
	}
}

func TestTheCAReachesARunningSandboxAgainAndAgainWithNoMoreMounts(t *testing.T) {
	s := caStart(t)
	const bundle = "/etc/ssl/certs/ca-certificates.crt"
	before, workspace := harness.ReadFile(t, bundle), s.TempDir()
	box := s.Launch("--workspace", workspace, "--allow", "b.test")
	// The lookups that fail here must not be remembered.
	box.Sh(`ls /etc/ssl/certs /etc/chromium/policies /etc/opt/chrome /run/cordon/trust >/dev/null 2>&1; test ! -e /run/cordon/trust && echo "[$SSL_CERT_FILE]"`).WantOut("[]\n")

	var mounts []string
	for n := range 3 {
		if n != 1 {
			s.Kill()
			s.Restart()
		}
		host := fmt.Sprintf("h%d.wild.test", n)
		box.Supctl("allow", "GET https://"+host+"/**").OK()
		box.Sh(caHolds + `holds $SSL_CERT_FILE $NODE_EXTRA_CA_CERTS; grep -c "$(sed '1d;$d' $ca | tr -d '\n')" /etc/opt/chrome/policies/managed/*cordon*`).
			WantOut(fmt.Sprintf("%d\n1\n1\n", strings.Count(before, "BEGIN")+1))
		// With no variables: by the bundle, and by the directory alone.
		box.Sh(fmt.Sprintf(`env -i curl -sS --capath /proc https://%s/; env -i curl -sS --cacert "$(ls /etc/ssl/certs/*.pem | head -1)" https://h0.wild.test/`, host)).
			WantCode(0).WantOutHas(host+" /", "\nh0.wild.test /")
		mounts = append(mounts, box.Sh("cut -d' ' -f3- /proc/self/mountinfo").OK())
		caWantConfined(t, box)
	}
	if len(slices.Compact(mounts)) != 1 {
		t.Errorf("the mounts changed:\n%s", strings.Join(mounts, "\n\n"))
	}
	box.Sh("touch /run/cordon/trust/x || echo >>" + bundle + " || touch /etc/x").WantFailure()
	if left, _ := os.ReadDir(workspace); len(left) > 0 || harness.ReadFile(t, bundle) != before || harness.Exists("/etc/opt/chrome/policies/managed/zz-cordon-sandbox.json") {
		t.Error("the host's files have changed")
	}
}

func TestTheCAReachesASandboxThatIsPausedWithItsCertificatesInUse(t *testing.T) {
	box := caStart(t).Launch("--allow", "b.test")
	box.Sh("cd /etc/ssl/certs; sleep 600 <ca-certificates.crt >/dev/null 2>&1 &").OK()
	box.Supctl("pause").OK()
	if harness.UnderGVisor() {
		box.Supctl("allow", "GET https://a.test/**").WantCode(125).WantErr("resume it first")
		box.Supctl("resume").OK()
	}
	box.Supctl("allow", "GET https://a.test/**").OK()
	box.Supctl("resume").OK()
	box.Sh("env -i curl -sS https://a.test/").WantCode(0).WantOutHas("a.test /")
	caWantConfined(t, box)
}

func TestTheCAIsInEachHostsLayoutOfCertificates(t *testing.T) {
	caServe(t, nil)
	for name, c := range map[string]struct{ layout, files string }{
		"openSUSE": {openSUSE, "/etc/ssl/ca-bundle.pem $GIT_SSL_CAINFO"},
		"Fedora": {`
			store=/etc/pki/ca-trust/extracted/pem; mkdir -p $store /etc/pki/ca-trust/source/anchors /etc/pki/tls/certs; cp "$CA" $store/tls-ca-bundle.pem
			ln -s $store/tls-ca-bundle.pem /etc/pki/tls/certs/ca-bundle.crt; ln -s ../pki/tls/certs /etc/ssl/certs`,
			"/etc/pki/tls/certs/ca-bundle.crt /etc/ssl/certs/ca-bundle.crt /etc/pki/ca-trust/source/anchors/* /etc/ssl/certs/*.0"},
		"with a closed directory of policies": {`
			mkdir /etc/ssl/certs; cp "$CA" /etc/ssl/certs/ca-certificates.crt; mkdir -p /etc/opt/edge; echo private >/etc/opt/edge/notes; chmod 700 /etc/opt/edge`,
			"/etc/ssl/certs/ca-certificates.crt; test ! -e /etc/opt/edge/notes"},
	} {
		t.Run(name, func(t *testing.T) {
			s := certificateHost(t, c.layout)
			for _, flags := range [][]string{nil, {"--filesystem", "full"}} {
				box, _ := caLaunch(s.Caller, flags...)
				box.Sh(caAsk + "; curl -sS https://b.test/").WantCode(0).WantOutHas("welcome\nb.test /")
				box.Sh(caHolds + "holds " + c.files).OK()
				caWantConfined(t, box)
			}
		})
	}
}

func TestTheCAIsInEachImagesLayoutOfCertificates(t *testing.T) {
	s := caStart(t)
	root, hosts := harness.ReadFile(t, s.World.CAFile), strings.Count(harness.ReadFile(t, "/etc/ssl/certs/ca-certificates.crt"), "BEGIN")
	const fedora = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
	for name, c := range map[string]struct {
		entries     []imageEntry
		files, want string
	}{
		"Debian": {[]imageEntry{imageFile("etc/ssl/certs/ca-certificates.crt", root)},
			"$SSL_CERT_FILE /etc/ssl/certs/*.0 /usr/local/share/ca-certificates/*", "2\n1\n1\n"},
		"Alpine": {[]imageEntry{imageFile("etc/ssl/certs/ca-certificates.crt", root), imageLink("etc/ssl/cert.pem", "certs/ca-certificates.crt")},
			"/etc/ssl/cert.pem /etc/ssl/certs/ca-certificates.crt; test -L /etc/ssl/cert.pem", "2\n2\n"},
		"Fedora": {[]imageEntry{
			imageFile(fedora[1:], root), imageLink("etc/pki/tls/certs/ca-bundle.crt", fedora), imageLink("etc/ssl/certs", "../pki/tls/certs"),
			imageFile("etc/pki/ca-trust/source/anchors/own.crt", root),
		}, "$SSL_CERT_FILE " + fedora + " /etc/pki/ca-trust/source/anchors/cordon*", "2\n2\n1\n"},
		"no bundle": {nil, "$REQUESTS_CA_BUNDLE /etc/ssl/certs/ca-certificates.crt", fmt.Sprintf("%d\n%[1]d\n", hosts+1)},
	} {
		t.Run(name, func(t *testing.T) {
			image := imageDirectory(t, harness.Alice, append(imageBase(t), c.entries...)...)
			// A slow unpacking would report its progress among the notices.
			s.T(t).Supctl("run", "--image", image, "--", "true").OK()
			for _, flags := range [][]string{{"--image", image}, {"--image", image, "--root"}} {
				box, notices := caLaunch(s.T(t), flags...)
				box.Sh(caHolds + "holds " + c.files).WantOut(c.want)
				box.Supctl("allow", "GET https://more.wild.test/**").OK()
				box.Sh(caHolds + "holds " + c.files).WantOut(c.want)
				if caWantConfined(t, box); notices != "" {
					t.Errorf("the launch says: %s", notices)
				}
			}
		})
	}
}

func TestTheCAIsNotWrittenWhereAnImagesLinksLead(t *testing.T) {
	s := caStart(t)
	root := harness.ReadFile(t, s.World.CAFile)
	workspace := s.TempDir(harness.File{Name: "certs/ca-certificates.crt", Content: root})
	image := imageDirectory(t, harness.Alice, append(imageBase(t),
		imageLink("etc/ssl", "/workspace"), imageLink("usr/local", "/workspace"), imageLink("etc/chromium", "/workspace"),
		imageLink("etc/pki/tls/cert.pem", "/dev/zero"), imageLink("etc/pki/tls/cacert.pem", "cacert.pem"), imageLink("etc/pki/tls/certs/ca-bundle.crt", "/etc/passwd"),
		imageFile("opt/jdk/lib/security/cacerts", "\xfe\xed\xfe\xed\x00\x00\x00\x02\xff\xff\xff\xff"))...)
	box, notices := caLaunch(s.Caller, "--image", image, "--workspace", workspace, "--unguarded")
	for _, want := range []string{"it is in a writable mount", "it is not a regular file", "it is not a keystore"} {
		if !strings.Contains(notices, want) {
			t.Errorf("the launch does not say %q: %s", want, notices)
		}
	}
	box.Sh("mkfifo /var/lib-bundle && mkdir -p /var/lib/ca-certificates && mv /var/lib-bundle /var/lib/ca-certificates/ca-bundle.pem").OK()
	box.Supctl("allow", "GET https://more.wild.test/**").OK()
	box.Sh(caHolds + "holds $SSL_CERT_FILE $GIT_SSL_CAINFO; ! grep BEGIN /etc/passwd").WantOut("2\n2\n")
	s.In(workspace).Script("find . -mindepth 1; cat certs/*").WantOut("./certs\n./certs/ca-certificates.crt\n" + root)
	caWantConfined(t, box)
}

func TestGitsVariableIsSetOnlyForAGitWithRootsOfItsOwn(t *testing.T) {
	s := caStart(t)
	own := s.TempDir(harness.File{Name: "bin/git", Content: "#!/bin/sh\n"})
	box, _ := caLaunch(s.Caller, "--mount", own+":/own")
	box.Sh(`echo "[$GIT_SSL_CAINFO]"`).WantOut("[]\n")
	box, _ = caLaunch(s.Caller, "--mount", own+":/own", "--env", "PATH=/own/bin:/usr/bin")
	box.Sh(caHolds + `holds "$GIT_SSL_CAINFO"`).OK()
}

func TestAMountAtEtcStaysWritableWhenThereIsACA(t *testing.T) {
	s := caStart(t)
	etc := s.TempDir()
	box, _ := caLaunch(s.Caller, "--mount", etc+":/etc:rw")
	box.Sh(caHolds + "touch /etc/new /tmp/new && holds $SSL_CERT_FILE").OK()
	s.Host("ls", "-A", etc).WantOut("new\n")
}

func TestVariablesAndSettingsKeepTheirRootsAndGainTheCA(t *testing.T) {
	s := caStart(t)
	caServe(t, nil)
	root := harness.ReadFile(t, s.World.CAFile)
	own := s.TempDir(harness.File{Name: "ca.pem", Content: root}, harness.File{Name: "git.pem", Content: root},
		harness.File{Name: "gitconfig", Content: "[http]\n\tsslCAInfo = /own/git.pem\n"})
	workspace := s.TempDir(harness.File{Name: "ca.pem", Content: root + "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n"})
	flags, files := []string{"--workspace", workspace, "--mount", own + ":/own", "--env", "GIT_CONFIG_SYSTEM=/own/gitconfig", "--env", "AWS_CA_BUNDLE=/missing"}, "/own/git.pem"
	for name, value := range map[string]string{
		"SSL_CERT_FILE": "/own/ca.pem", "NODE_EXTRA_CA_CERTS": "ca.pem", "CURL_CA_BUNDLE": "/workspace/ca.pem", "GIT_SSL_CAINFO": "/own/ca.pem",
		"PIP_CERT": "/own/ca.pem", "CARGO_HTTP_CAINFO": "/own/ca.pem", "npm_config_cafile": "/own/ca.pem",
	} {
		flags, files = append(flags, "--env", name+"="+value), files+" $"+name
	}
	box, notices := caLaunch(s.Caller, flags...)
	if !strings.Contains(notices, "AWS_CA_BUNDLE=/missing") {
		t.Errorf("the launch says: %s", notices)
	}
	for n := range 2 {
		box.Sh(caHolds + "holds $REQUESTS_CA_BUNDLE " + files + "; echo $AWS_CA_BUNDLE").WantOut(strings.Repeat("2\n", 9) + "/missing\n")
		box.Sh(caAsk + "; curl -sS https://b.test/").WantCode(0).WantOutHas("welcome\nb.test /")
		box.Supctl("allow", fmt.Sprintf("GET https://h%d.wild.test/**", n)).OK()
	}
	s.In(own).Script("cat ca.pem git.pem").WantOut(root + root)
	caWantConfined(t, box)
}
