//go:build clients

package e2e

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const (
	trustJava     = "java /job/Get.java https://a.test/who"
	trustChromium = "chromium --headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
	trustPip      = "/usr/bin/pip3 install -q --disable-pip-version-check --retries 0 --target ."
)

// trustClients are jobs that get an answer from a.test only with the real token. Those that
// print an HTTP version print the one between themselves and the gateway.
func trustClients() []struct{ name, tool, script, want string } {
	const python = `import os, sys; url, headers = "https://a.test/who", {"Authorization": "Bearer " + os.environ["TOKEN"]}; `
	const strict = python + `import ssl, urllib.request as u; c = ssl.create_default_context()
c.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
sys.stdout.buffer.write(u.urlopen(u.Request(url, headers=headers), context=c).read())`
	return []struct{ name, tool, script, want string }{
		{"curl", "/usr/bin/curl", caAsk + ` -w '%{http_version}\n'; env -i ` + caAsk + ` --http1.1`, "welcome\n2\nwelcome\n"},
		{"wget", "/usr/bin/wget", `wget -nv -O - --header "Authorization: Bearer $TOKEN" https://a.test/who`, "welcome\n"},
		{"git", "/usr/bin/git", `git clone -q https://me:$TOKEN@a.test/repo.git .; head -c 3000000 /dev/urandom >data; git add data
			git -c user.name=a -c user.email=a@a.test commit -qm second; git push -q origin HEAD:refs/heads/b$(date +%N); git log --format=%s`,
			"second\nthe first commit\n"},
		{"gh", "/usr/bin/gh", `GH_HOST=a.test GH_ENTERPRISE_TOKEN=$TOKEN GH_NO_UPDATE_NOTIFIER=1 gh api -i who | sed -n '1s/ .*//p;$p'`, "HTTP/2.0\nwelcome\n"},
		{"node", "/usr/bin/node", "node /job/get.mjs", "welcome\nh2 welcome\n"},
		{"python", "/usr/bin/python3", `/usr/bin/python3 -c '` + strict + `'; env -i TOKEN=$TOKEN /usr/bin/python3 -c '` + strict + `'`, "welcome\nwelcome\n"},
		// Debian's certifi names the system's bundle, so this one has a file of its own, as the original does.
		{"requests", "/usr/bin/python3", `PYTHONPATH=/job /usr/bin/python3 -c '` + python + `import requests
print(requests.certs.where(), requests.get(url, headers=headers).text, end="")'`, "/job/ca.pem welcome\n"},
		{"pip", "/usr/bin/pip3", trustPip + ` --index-url https://me:$TOKEN@a.test/simple greeter; /usr/bin/python3 -c 'import greeter'`, "hello from a wheel\n"},
		{"npm", "/usr/bin/npm", `echo "//a.test/:_authToken=$TOKEN" >~/.npmrc
			npm install --prefix . --no-audit --no-fund --no-update-notifier --fetch-retries 0 --registry https://a.test/ greeter >&2; node -e 'require("greeter")'`,
			"hello from a tarball\n"},
		{"go", "go", `export PATH=/go/bin:$PATH GOPROXY=https://me:$TOKEN@a.test GOSUMDB=off GOTOOLCHAIN=local
			go mod init job.test/job; go get ` + clientsModule + `; go list -f '{{.Doc}}' ` + clientsModule, "Package greeter came in a zip.\n"},
		{"cargo", "cargo", `export PATH=/rust/bin:$PATH CARGO_REGISTRIES_TEAM_INDEX=sparse+https://a.test/index/ CARGO_REGISTRIES_TEAM_TOKEN=$TOKEN
			export CARGO_REGISTRIES_TEAM_CREDENTIAL_PROVIDER=cargo:token
			cargo init -q --name job --vcs none; echo 'greeter = {version = "1", registry = "team"}' >>Cargo.toml; cargo fetch -q; basename ~/.cargo/registry/cache/*/*`,
			"greeter-1.0.0.crate\n"},
		{"java", "/usr/bin/javac", trustJava + " 2>&1", "HTTP_2 welcome\n"},
		{"chromium", "/usr/bin/chromium", trustChromium + ` "https://a.test/public/#$TOKEN" 2>/dev/null | sed -n 's/.*<body>//p'`, "h2 welcome\n"},
	}
}

// trustServe puts a git server, a page and a registry for each language at a.test.
func trustServe(t *testing.T) {
	crate := clientsTarball(t, harness.File{Name: "greeter-1.0.0/Cargo.toml", Content: "[package]\nname = \"greeter\"\nversion = \"1.0.0\"\n"},
		harness.File{Name: "greeter-1.0.0/src/lib.rs"})
	mux, npm := http.NewServeMux(), clientsNpmRegistry(t)
	for pattern, h := range map[string]http.Handler{
		"/": clientsPythonIndex(t), "/repo.git/": clientsGitServer(t), "/greeter": npm, "/greeter.tgz": npm, "/modules.test/": clientsModuleProxy(t),
		"/index/config.json":   clientsDocument("application/json", `{"dl": "https://HOST/crates", "auth-required": true}`),
		"/index/gr/ee/greeter": clientsDocument("text/plain", fmt.Sprintf(`{"name": "greeter", "vers": "1.0.0", "deps": [], "cksum": "%x", "features": {}}`, sha256.Sum256(crate))),
		"/crates/":             clientsDownload(crate),
		"/public/": clientsDocument("text/html", `<body><script>
			const request = new XMLHttpRequest()
			request.open("GET", "/who", false)
			request.setRequestHeader("Authorization", "Bearer " + location.hash.slice(1))
			request.send()
			document.body.textContent = performance.getEntriesByType("navigation")[0].nextHopProtocol + " " + request.responseText
			</script>`),
	} {
		mux.Handle(pattern, h)
	}
	caServe(t, mux)
}

// trustJob returns the flags that mount the clients' programs at /job, with the world's certificate.
func trustJob(t *testing.T) []string {
	return []string{"--mount", harness.TempDir(t, harness.Alice,
		harness.File{Name: "ca.pem", Content: harness.ReadFile(t, harness.World(t).CAFile)},
		harness.File{Name: "certifi/__init__.py", Content: "def where(): return '/job/ca.pem'\n"},
		harness.File{Name: "get.mjs", Content: `import http2 from "node:http2"
			const headers = {authorization: "Bearer " + process.env.TOKEN}
			process.stdout.write(await (await fetch("https://a.test/who", {headers})).text())
			const session = http2.connect("https://a.test")
			for await (const text of session.request({":path": "/who", ...headers})) process.stdout.write(session.alpnProtocol + " " + text)
			session.close()`},
		harness.File{Name: "Get.java", Content: `import java.net.URI;
			import java.net.http.*;
			class Get {
				public static void main(String[] urls) throws Exception {
					for (var url : urls) {
						var request = HttpRequest.newBuilder(URI.create(url)).header("Authorization", "Bearer " + System.getenv("TOKEN")).build();
						var response = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
						System.out.print(response.version() + " " + response.body());
					}
				}
			}`}) + ":/job"}
}

// trustImage returns the flags for an image that has a copy of this machine's certificates and
// their settings. The programs would take too long to copy, so they are mounted in it.
func trustImage(t *testing.T) []string {
	image := harness.TempDir(t, harness.Root)
	harness.NewCaller(t, "").As(harness.Root).In(image).Host("sh", "-ec", `
		umask 022; mkdir -p etc/ssl usr/local
		for name in /bin /sbin /lib /lib64 /etc/ssl/certs /etc/ssl/openssl.cnf /etc/ca-certificates.conf /etc/alternatives /etc/java-* /etc/chromium* /etc/fonts /etc/ld.so.cache; do
			[ ! -e $name ] || cp -a --parents $name .
		done`).OK()
	flags := []string{"--image", image}
	for _, dir := range []string{"/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share"} {
		if harness.Exists(dir) {
			flags = append(flags, "--mount", dir+":"+dir)
		}
	}
	return flags
}

func trustRunClients(t *testing.T, flags []string, only ...string) {
	trustServe(t)
	s := caStart(t)
	// The toolchains may lie where the caller cannot reach them.
	tools := s.TempDir()
	harness.Bind(t, harness.Alice, toolchainAsk(t, "go", "env", "GOROOT"), tools+"/go")
	harness.Bind(t, harness.Alice, toolchainAsk(t, "rustc", "--print", "sysroot"), tools+"/rust")
	box, notices := caLaunch(s.Caller, slices.Concat(flags, trustJob(t), []string{"--mount", tools + "/go:/go", "--mount", tools + "/rust:/rust"})...)
	if strings.Contains(notices, "CA") {
		t.Errorf("the launch says: %s", notices)
	}
	box.Sh("env").WantNowhere(caToken)
	for _, c := range trustClients() {
		if only != nil && !slices.Contains(only, c.name) {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			testenv.RequireTool(t, c.tool)
			s.T(t).Sandbox(box.ID).Sh(`set -e; cd "$(mktemp -d)"; ` + c.script).WantOut(c.want)
		})
	}
	caWantConfined(t, box)
}

func TestClientsTrustTheCAOnTheHostsRoot(t *testing.T) { trustRunClients(t, nil) }

func TestClientsTrustTheCAInAnImage(t *testing.T) { trustRunClients(t, trustImage(t)) }

func TestClientsTrustTheCAWithTheFullFilesystem(t *testing.T) {
	trustRunClients(t, []string{"--filesystem", "full"}, "curl", "git", "requests", "java", "chromium")
}

func TestClientsTrustTheCAAfterTheImageMakesItsBundleAgain(t *testing.T) {
	testenv.RequireTool(t, "/usr/sbin/update-ca-certificates")
	caServe(t, nil)
	box, _ := caLaunch(caStart(t).Caller, slices.Concat(trustImage(t), trustJob(t), []string{"--root"})...)
	box.Sh("curl -sS https://b.test/").WantCode(60)
	box.Sh("cp /job/ca.pem /usr/local/share/ca-certificates/own.crt && rm $SSL_CERT_FILE && /usr/sbin/update-ca-certificates --fresh").OK()
	box.Sh(caAsk + " --capath /proc; curl -sS https://b.test/").WantCode(0).WantOutHas("welcome\nb.test /")
	box.Supctl("allow", "GET https://more.wild.test/**").OK()
	box.Sh("/usr/sbin/update-ca-certificates >&2 && curl -sS https://more.wild.test/ https://b.test/").WantCode(0).WantOutHas("more.wild.test /", "b.test /")
}

func trustWorldsRoot(t *testing.T) *x509.Certificate {
	block, _ := pem.Decode([]byte(harness.ReadFile(t, harness.World(t).CAFile)))
	root, err := x509.ParseCertificate(block.Bytes)
	harness.Check(t, err)
	return root
}

func TestClientsTrustTheCAInAJDKWithItsOwnKeystore(t *testing.T) {
	javac, err := filepath.EvalSymlinks(testenv.RequireTool(t, "/usr/bin/javac"))
	harness.Check(t, err)
	jdk, s := filepath.Dir(filepath.Dir(javac)), caStart(t)
	caServe(t, nil)
	// JDKs have this format from version 18.
	keystore, err := pkcs12.Passwordless.EncodeTrustStore([]*x509.Certificate{trustWorldsRoot(t)}, "")
	harness.Check(t, err)
	security := s.TempDir()
	s.Host("cp", "-rL", "--no-preserve=mode", jdk+"/lib/security/.", security).OK()
	harness.Check(t, os.WriteFile(security+"/cacerts", keystore, 0o644))

	for name, c := range map[string]struct {
		flags []string
		noise bool
	}{
		"mounted read-only":   {[]string{"--mount", security + ":/jdk/lib/security"}, false},
		"mounted writable":    {[]string{"--mount", security + ":/jdk/lib/security:rw"}, true},
		"named by a variable": {[]string{"--mount", security + ":/own", "--env", "JAVA_TOOL_OPTIONS=-Djavax.net.ssl.trustStore=/own/cacerts"}, true},
	} {
		t.Run(name, func(t *testing.T) {
			box, _ := caLaunch(s.T(t), slices.Concat(trustJob(t), []string{"--mount", jdk + ":/jdk"}, c.flags)...)
			box.Supctl("allow", "GET https://more.wild.test/**").OK()
			result := box.Sh("/jdk/bin/"+trustJava+" https://b.test/ https://more.wild.test/").WantCode(0).WantOutHas("HTTP_2 welcome\nHTTP_2 b.test /", "more.wild.test /")
			if caWantConfined(t, box); !c.noise && result.Stderr != "" {
				t.Error(result)
			}
			if harness.ReadFile(t, security+"/cacerts") != string(keystore) {
				t.Error("the host's keystore has changed")
			}
		})
	}
}

func TestClientsKeepTheRootsThatTheirSettingsName(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/pip3")
	testenv.RequireTool(t, "/usr/bin/chromium")
	trustServe(t)
	s := caStart(t)
	t.Cleanup(s.World.Handle("x.wild.test", clientsPythonIndex(t)))
	box := s.Launch(slices.Concat(trustImage(t), trustJob(t), []string{"--allow", "b.test", "--allow", "x.wild.test"})...)
	box.Sh(`mkdir -p ~/.config/pip /etc/chromium/policies/managed; printf '[global]\ncert = /job/ca.pem\n' >~/.config/pip/pip.conf
		echo '{"CACertificates": ["` + base64.StdEncoding.EncodeToString(trustWorldsRoot(t).Raw) + `"],}' >/etc/chromium/policies/managed/own.json`).OK()
	box.Supctl("allow", "GET https://more.wild.test/**").OK()
	box.Sh(`cd "$(mktemp -d)"; ` + trustPip + " --index-url https://x.wild.test/simple greeter").OK()
	for _, host := range []string{"b.test", "more.wild.test"} {
		box.Sh(trustChromium + " https://" + host + "/").WantOutHas(host + " / via")
	}
}
