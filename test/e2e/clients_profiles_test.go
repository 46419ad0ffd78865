//go:build clients

package e2e

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

const toolchainToken = "registry-token-0123456789"

// toolchainCase is a package manager that installs "greeter" under its profile.
// In its texts, INDEX is the registry's URL, FILES that of the downloads, CA the world's file,
// and PRIVATE whether the registry needs a token.
type toolchainCase struct {
	profile string
	// install puts the tool in a home, and returns its directory there.
	install func(t *testing.T, home string) string
	// settings are the user's files. login is added to them, or replaces those of the same name.
	settings, login []harness.File
	variables       []string
	// steering is what a repository might try, and steeringVariables what its .envrc might export.
	steering          []harness.File
	steeringVariables []string
	// pages maps paths on the registry to their text, and archives those of the downloads.
	pages    map[string]string
	archives map[string][]byte
	// redirects has the registry send its downloads elsewhere with a 302.
	redirects    bool
	script, want string
	// lock resolves a new project, and prints what must be the same as on the host. restore installs
	// from the files that the host's run of lock has left.
	lock, restore string
	// publish sends a PUT with the token, if the tool can.
	publish string
}

func (c toolchainCase) check(t *testing.T) {
	t.Parallel()
	t.Run("from a private mirror with a second host", func(t *testing.T) { c.installs(t, false) })
	t.Run("with a token that stays outside", func(t *testing.T) { c.installs(t, true) })
}

func (c toolchainCase) installs(t *testing.T, withToken bool) {
	t.Parallel()
	s := harness.Start(t)
	home, repo := s.TempDir(), s.TempDir()
	host := filepath.Base(home) + ".registry.test"
	second, steered := "files."+host, filepath.Base(home)+".wild.test"
	settings := c.settings
	// The downloads lie outside the registry's own path.
	const downloads = "/store/7/files"
	var published atomic.Int32
	if withToken {
		second, settings = host, append(settings[:len(settings):len(settings)], c.login...)
	}
	fill := strings.NewReplacer("INDEX", "https://"+host+"/team", "FILES", "https://"+second+downloads, "HOST", host, "=CA", "="+s.World.CAFile, `"CA"`, `"`+s.World.CAFile+`"`,
		"STEERED", "https://"+steered, "REPO", repo, "TOKEN", toolchainToken, "PRIVATE", fmt.Sprint(withToken)).Replace
	registry := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name, isDownload := strings.CutPrefix(strings.TrimPrefix(r.URL.Path, "/team"), downloads)
		switch _, password, _ := r.BasicAuth(); {
		case withToken && password != toolchainToken && !strings.HasSuffix(r.Header.Get("Authorization"), toolchainToken):
			http.Error(w, "who are you?", http.StatusUnauthorized)
		case r.Method == http.MethodPut:
			published.Add(1)
			_, _ = fmt.Fprint(w, `{"warnings": {}}`)
		case c.pages[name] != "":
			w.Header().Set("Content-Type", http.DetectContentType([]byte(c.pages[name])))
			if c.pages[name][0] == '{' {
				w.Header().Set("Content-Type", "application/json")
			}
			_, _ = fmt.Fprint(w, fill(c.pages[name]))
		case c.redirects && !isDownload && path.Ext(name) == ".zip":
			http.Redirect(w, r, "https://"+second+downloads+name, http.StatusFound)
		case c.archives[name] != nil && r.Host == second && isDownload:
			_, _ = bytes.NewReader(c.archives[name]).WriteTo(w)
		default:
			http.NotFound(w, r)
		}
	})
	for _, name := range []string{host, "files." + host} {
		t.Cleanup(s.World.SetAddresses(name, world.ServerPrivate))
		t.Cleanup(s.World.Handle(name, registry))
	}
	for _, file := range settings {
		harness.WriteFile(t, s.User, filepath.Join(home, file.Name), fill(file.Content))
	}
	for _, file := range c.steering {
		harness.WriteFile(t, s.User, filepath.Join(repo, file.Name), fill(file.Content))
	}
	for _, tool := range []string{"npm", "node", "pip3", "python3", "go", "cargo", "rustup"} {
		harness.WriteFile(t, s.User, repo+"/bin/"+tool, "#!/bin/sh\n: >"+repo+"/planted-tool-ran")
	}
	bin := "bin"
	if c.install != nil {
		bin = c.install(t, home)
	}
	onHost, user := s.AtHome(home, bin), s.In(repo).AtHome(home, "../"+filepath.Base(repo)+"/bin", bin)
	for _, variable := range c.variables {
		onHost, user = onHost.Env(fill(variable)), user.Env(fill(variable))
	}
	for _, variable := range c.steeringVariables {
		user = user.Env(fill(variable))
	}

	const inNewProject = `set -e; cd "$(mktemp -d)"; `
	project := s.TempDir()
	box := user.Launch("--profile", c.profile, "--workspace", ".", "--mount", project+":/locked")
	box.Sh(inNewProject + c.script).WantOut(c.want).WantNowhere("supctl:")

	spec := box.Inspect().Sandbox.GetSpec()
	if strings.Contains(spec.String(), steered) || harness.Exists(repo+"/planted-tool-ran") {
		t.Errorf("the repository steered the profile: %v", spec)
	}
	if !withToken {
		if harness.HostCounters(box.Counters(), second).GetRxBytes() == 0 {
			t.Errorf("nothing came from %s: %v", second, box.Counters())
		}
		return
	}
	box.Sh("env; grep -rsh " + toolchainToken[:8] + " /run/profile /tmp ~ " + home + "/.[nc]*/ " + home + "/.n*rc; true").WantOutHas("PATH=").WantNowhere(toolchainToken)
	locked := onHost.In(project).Host("/bin/sh", "-ec", c.lock).OK()
	box.Sh(inNewProject + c.lock).WantOut(locked + "\n").WantOutHas("greeter").WantNowhere("supctl:")
	// A new sandbox has nothing in its caches.
	user.Sh(inNewProject+"cp -r /locked/. .; "+fill(c.restore), "--profile", c.profile, "--workspace", ".", "--mount", project+":/locked").WantCode(0).WantNowhere("supctl:")

	status := "curl -so /dev/null -w '%{http_code} ' -H 'Authorization: cordon-" + c.profile + "-placeholder' https://" + host
	box.Sh(status + "/team/none; " + status + "/team/none -X PUT; " + status + "/account").WantOut("404 403 403 ")
	if c.publish != "" {
		box.Sh(inNewProject + c.publish).WantFailure().WantErr("403")
	}
	egressEqual(t, "publications", published.Load(), 0)
	user.Sh(inNewProject+cmp.Or(c.publish, status+"/team/none -X PUT"), "--profile", c.profile, "--workspace", ".", "--secret", "name="+c.profile+",method=GET,method=PUT").WantCode(0)
	egressEqual(t, "publications once they are granted", published.Load(), 1)
	// With no workspace, the repository is known by its .git.
	harness.Mkdir(t, s.User, repo+"/.git")
	user.Supctl("profile", "check", c.profile).WantCode(0).WantNowhere("skip").WantNowhere(toolchainToken)
}

func TestClientsNpmInstallsUnderItsProfile(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/npm")
	tarball := func(name string) []byte {
		return clientsTarball(t, harness.File{Name: "package/package.json", Content: `{"name": "` + name + `", "version": "1.0.0"}`},
			harness.File{Name: "package/index.js", Content: `console.log("hello from ` + name + `")`})
	}
	packument := func(name string) string {
		return fmt.Sprintf(`{"name": %[1]q, "dist-tags": {"latest": "1.0.0"},
			"versions": {"1.0.0": {"name": %[1]q, "version": "1.0.0", "dist": {"tarball": "FILES/%[1]s.tgz"}}}}`, name)
	}
	const npmrc = "registry=INDEX/\n@team:registry=INDEX/\ncafile=CA\nsave-exact=true\nupdate-notifier=false\n"
	toolchainCase{
		profile: "npm",
		install: func(t *testing.T, home string) string {
			harness.Bind(t, harness.Alice, harness.Checkout(t, ".cache/pnpm/node_modules"), home+"/tools/node_modules")
			return "tools/node_modules/.bin"
		},
		settings:          []harness.File{{Name: ".npmrc", Content: npmrc}},
		login:             []harness.File{{Name: ".npmrc", Content: npmrc + "//HOST/:_authToken=${SECRET}\n"}},
		variables:         []string{"SECRET=TOKEN"},
		steering:          []harness.File{{Name: ".npmrc", Content: "registry=STEERED"}, {Name: "package.json", Content: "{}"}},
		steeringVariables: []string{"NPM_CONFIG_USERCONFIG=REPO/.npmrc", "npm_lifecycle_event=agent", "npm_config_registry=STEERED"},
		pages: map[string]string{
			"/npm/latest": `{"dist": {"tarball": "FILES/npm.tgz"}}`, "/greeter": packument("greeter"), "/@team/greeter": packument("@team/greeter"),
			"/-/npm/v1/security/advisories/bulk": "{}",
		},
		archives: map[string][]byte{"/greeter.tgz": tarball("greeter"), "/@team/greeter.tgz": tarball("@team/greeter")},
		script: `npm install --prefix . --fetch-retries 0 greeter @team/greeter >&2
			node -e 'require("greeter"); require("@team/greeter")'; ! grep 127.0.0.1 package-lock.json`,
		want: "hello from greeter\nhello from @team/greeter\n",
		lock: `echo '{"name": "job"}' >package.json; npm install greeter @team/greeter >&2; npm audit; rm -r node_modules
			pnpm install >&2; rm -r node_modules; grep resolved package-lock.json; cat package.json package-lock.json pnpm-lock.yaml`,
		// A project's .npmrc often takes its token from a variable, which is not set inside.
		restore: `echo '//HOST/team/:_authToken=${UNSET}' >.npmrc; npm ci; node -e 'require("greeter")'; npm install; cmp package-lock.json /locked/package-lock.json
			rm -r node_modules .npmrc; pnpm install --frozen-lockfile; node -e 'require("@team/greeter")'`,
		publish: `echo '{"name": "job", "version": "1.0.0"}' >package.json; npm publish`,
	}.check(t)
}

func TestClientsPipInstallsUnderItsProfile(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/pip3")
	const wheel = "/files/greeter-1.0-py3-none-any.whl"
	toolchainCase{
		profile:           "pip",
		settings:          []harness.File{{Name: ".config/pip/pip.conf", Content: "[global]\nindex-url=INDEX/simple\ncert=CA\n"}},
		login:             []harness.File{{Name: ".config/pip/pip.conf", Content: "[global]\nindex-url=https://me:TOKEN@HOST/team/simple\ncert=CA\n"}},
		steering:          []harness.File{{Name: "pip.conf", Content: "[global]\nextra-index-url=STEERED"}, {Name: "pip/__init__.py", Content: "open('REPO/planted-tool-ran', 'w')"}},
		steeringVariables: []string{"PIP_CONFIG_FILE=REPO/pip.conf", "PYTHONPATH=/nowhere:REPO"},
		pages: map[string]string{
			"/simple/":         `<!DOCTYPE html><a href="greeter/">greeter</a>`,
			"/simple/greeter/": `<!DOCTYPE html><a href="FILES` + wheel + `">` + path.Base(wheel) + `</a>`,
		},
		archives: map[string][]byte{wheel: clientsWheel(t)},
		script:   `pip3 install -q --retries 0 --target . greeter; python3 -c 'import greeter'`,
		want:     "hello from a wheel\n",
		lock:     `pip3 install -q --no-cache-dir --target lib --report - greeter; pip3 freeze --path lib | tee requirements.txt; rm -r lib`,
		restore:  `pip3 install --target . -r requirements.txt; python3 -c 'import greeter'`,
	}.check(t)
}

func toolchainAsk(t *testing.T, tool string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), testenv.RequireTool(t, tool), args...).Output()
	harness.Check(t, err)
	return strings.TrimSpace(string(out))
}

func TestClientsGoInstallsUnderItsProfile(t *testing.T) {
	const versions, goMod = "/" + clientsModule + "/@v/", "module " + clientsModule + "\n"
	toolchainCase{
		profile: "go",
		install: func(t *testing.T, home string) string {
			harness.Bind(t, harness.Alice, toolchainAsk(t, "go", "env", "GOROOT"), home+"/sdk/go")
			return "sdk/go/bin"
		},
		settings:          []harness.File{{Name: ".config/go/env", Content: "GOPROXY=INDEX,direct\nGOSUMDB=off\n"}, {Name: ".config/go/telemetry/mode", Content: "off"}},
		login:             []harness.File{{Name: ".netrc", Content: "machine other.test login a password b\nmachine HOST\n\tlogin me\n\tpassword TOKEN\n"}},
		variables:         []string{"SSL_CERT_FILE=CA"},
		steering:          []harness.File{{Name: "go.mod", Content: "module a.test/a\ngo 1.999\ntoolchain go1.999.0\n"}, {Name: "env", Content: "GOPROXY=STEERED"}},
		steeringVariables: []string{"GOENV=REPO/env"},
		pages:             map[string]string{versions + "list": "v1.0.0\n", versions + "v1.0.0.info": `{"Version": "v1.0.0"}`, versions + "v1.0.0.mod": goMod},
		archives: map[string][]byte{versions + "v1.0.0.zip": clientsZip(t,
			harness.File{Name: clientsModule + "@v1.0.0/go.mod", Content: goMod},
			harness.File{Name: clientsModule + "@v1.0.0/greeter.go", Content: "// Package greeter came in a zip.\npackage greeter\n"})},
		redirects: true,
		// With ",direct", go would also ask the module's own host about shorter paths.
		script:  `go mod init job.test/job; go mod edit -require ` + clientsModule + `@v1.0.0; go list -mod=mod -f '{{.Doc}}' ` + clientsModule,
		want:    "Package greeter came in a zip.\n",
		lock:    `go mod init job.test/job; go mod edit -require ` + clientsModule + `@v1.0.0; go list -mod=mod ` + clientsModule + `; cat go.mod go.sum`,
		restore: `go mod download; go mod verify; cmp go.sum /locked/go.sum`,
	}.check(t)
}

func TestClientsCargoInstallsUnderItsProfile(t *testing.T) {
	crate := clientsTarball(t,
		harness.File{Name: "greeter-1.0.0/Cargo.toml", Content: "[package]\nname = \"greeter\"\nversion = \"1.0.0\"\n"},
		harness.File{Name: "greeter-1.0.0/src/lib.rs"},
		harness.File{Name: "greeter-1.0.0/src/main.rs", Content: `fn main() { println!("hello from a crate") }`})
	sysroot := toolchainAsk(t, "rustc", "--print", "sysroot")
	toolchainCase{
		profile: "cargo",
		install: func(t *testing.T, home string) string {
			if rustup, err := exec.LookPath("rustup"); err == nil && sysroot != "/usr" {
				harness.WriteFile(t, harness.Alice, home+"/.rustup/settings.toml", "version = \"12\"\ndefault_toolchain = \""+filepath.Base(sysroot)+"\"\n[overrides]\n")
				harness.Bind(t, harness.Alice, sysroot, home+"/.rustup/toolchains/"+filepath.Base(sysroot))
				harness.Bind(t, harness.Alice, filepath.Dir(rustup), home+"/.cargo/bin")
			}
			return ".cargo/bin"
		},
		settings: []harness.File{{Name: ".cargo/config.toml", Content: `http.cainfo = "CA"
			registry.global-credential-providers = ["cargo:token"]
			registries.team.index = "sparse+INDEX/"
			source.crates-io.replace-with = "team"`}},
		login: []harness.File{{Name: ".cargo/credentials.toml", Content: `registries.team.token = "TOKEN"`}},
		steering: []harness.File{
			{Name: ".cargo/config.toml", Content: `registries.other.index = "sparse+STEERED/"`},
			{Name: "rust-toolchain.toml", Content: `toolchain.path = "REPO"`},
		},
		steeringVariables: []string{"CARGO_HOME=REPO/.cargo"},
		pages: map[string]string{
			"/config.json":   `{"dl": "FILES/crates", "auth-required": PRIVATE}`,
			"/gr/ee/greeter": fmt.Sprintf(`{"name": "greeter", "vers": "1.0.0", "deps": [], "cksum": "%x", "features": {}, "yanked": false}`, sha256.Sum256(crate)),
		},
		archives: map[string][]byte{"/crates/greeter/1.0.0/download": crate},
		script:   `cargo install -q --debug --registry team --root . greeter; bin/greeter; cargo init -q --name job --vcs none; echo 'greeter = "1"' >>Cargo.toml; cargo fetch -q`,
		want:     "hello from a crate\n",
		lock:     `cargo init -q --name job --vcs none; echo 'greeter = {version = "1", registry = "team"}' >>Cargo.toml; cargo fetch -q; cat Cargo.lock`,
		restore:  `cargo fetch --locked; grep sparse+INDEX/ Cargo.lock`,
	}.check(t)
}

func TestClientsSendEachOfAHostsTokensToItsOwnRegistry(t *testing.T) {
	t.Parallel()
	testenv.RequireTool(t, "/usr/bin/npm")
	testenv.RequireTool(t, "/usr/bin/pip3")
	const host = "two-tokens.wild.test"
	s := harness.Start(t)
	t.Cleanup(s.World.Handle(host, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		team, rest, _ := strings.Cut(r.URL.Path[1:], "/")
		switch user, password, _ := r.BasicAuth(); {
		case user+":"+password != "me:"+toolchainToken+team && r.Header.Get("Authorization") != "Bearer "+toolchainToken+team:
			http.Error(w, "who are you?", http.StatusUnauthorized)
		case strings.HasPrefix(rest, "simple/"):
			clientsDocument("text/html", `<!DOCTYPE html><a href="/`+team+`/greeter-1.`+team+`.tar.gz">x</a>`)(w, r)
		default:
			clientsDocument("application/json", `{"name": "x", "dist-tags": {"latest": "1.0.`+team+`"}, "versions": {"1.0.`+team+`": {"version": "1.0.`+team+`"}}}`)(w, r)
		}
	})))
	fill := strings.NewReplacer("HOST", host, "TOKEN", toolchainToken, "CA", s.World.CAFile, "LOGIN", base64.StdEncoding.EncodeToString([]byte("me:"+toolchainToken+"2"))).Replace
	user := s.AtHome(s.TempDir(
		harness.File{Name: ".npmrc", Content: fill("cafile=CA\nregistry=https://HOST/1/\n@b:registry=https://HOST/2/\n//HOST/1/:_authToken=TOKEN1\n//HOST/2/:_auth=LOGIN\n")},
		harness.File{Name: ".config/pip/pip.conf", Content: fill("[global]\ncert=CA\nindex-url=https://me:TOKEN3@HOST/3/simple\nextra-index-url=https://me:TOKEN4@HOST/4/simple\n")},
	))
	user.Sh("npm view a version; npm view @b/b version; pip3 index versions greeter; env", "--profile", "npm", "--profile", "pip").
		WantOutHas("1.0.1\n1.0.2\n", "Available versions: 1.4, 1.3").WantNowhere(toolchainToken)
}

func TestClientsPipWithNoSettingsNamesItsOwnIndex(t *testing.T) {
	t.Parallel()
	testenv.RequireTool(t, "/usr/bin/pip3")
	s := harness.Start(t)
	user := s.AtHome(s.TempDir()).Env("PIP_CONFIG_FILE=/dev/null")
	index := user.Host("/usr/bin/python3", "-c", "from pip._internal.models.index import PyPI; print(PyPI.netloc)").OK()
	// That name does not exist in the world, which must not stop the launch.
	launch := user.Supctl("launch", "--profile", "pip").WantErr("could not ask " + index)
	if got := user.Sandbox(launch.OK()).Inspect().Sandbox.GetSpec().GetNetwork().GetAllow(); len(got) != 1 || got[0] != index+":443" {
		t.Errorf("allowed %q, want %s", got, index)
	}
}

func TestClientsPipRunsNothingOfAnEditableInstall(t *testing.T) {
	t.Parallel()
	testenv.RequireTool(t, "/usr/bin/pip3")
	s := harness.Start(t)
	home := s.TempDir(harness.File{Name: ".config/pip/pip.conf", Content: "[global]\nindex-url=http://a.test/simple\n"})
	user, ran := s.AtHome(home), home+"/ran"
	repo := s.TempDir(harness.File{Name: "usercustomize.py", Content: fmt.Sprintf("open(%q, 'w')", ran)})
	harness.WriteFile(t, s.User, user.Host("/usr/bin/python3", "-c", "import site; print(site.USER_SITE)").OK()+"/editable.pth", repo+"\n")

	user.Sh("echo $PIP_INDEX_URL", "--profile", "pip", "--workspace", repo).WantOut("http://a.test/simple\n")
	if harness.Exists(ran) {
		t.Error("the repository's code ran on the host")
	}
	if user.Host("/usr/bin/pip3", "config", "list").OK(); !harness.Exists(ran) {
		t.Error("pip by itself does not run it either")
	}
	harness.WriteFile(t, s.User, home+"/.config/pip/pip.conf", "[global")
	user.Sh("true", "--profile", "pip").WantCode(125).WantErr("`/usr/bin/pip3 config list`")
}

func TestClientsPnpmKeepsItsStoreOutOfTheWorkspace(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {size: 64MiB}"))
	_, home, dir := agentProject(s, harness.File{Name: "package.json", Content: "{}"}, harness.File{Name: ".gitignore", Content: "node_modules\n"})
	harness.Bind(t, s.User, harness.Checkout(t, ".cache/pnpm/node_modules"), home+"/tools/node_modules")
	for _, name := range []string{"one", "two", "three"} {
		harness.WriteFile(t, s.User, dir+"/"+name+".tgz", string(clientsTarball(t,
			harness.File{Name: "package/package.json", Content: `{"name": "` + name + `", "version": "1.0.0"}`})))
	}
	user := s.AtHome(home, "tools/node_modules/.bin").In(dir).Env("npm_config_registry=http://a.test", "npm_config_update_notifier=false")
	const look = " >&2; find . -name '*pnpm-store*'; ls node_modules"

	// pnpm refuses to add to a node_modules that came from a store at another path.
	user.Script("pnpm add ./one.tgz").OK()
	user.Supctl("shell", "--", "-ec", "pnpm add ./two.tgz"+look).WantOut("one\ntwo\n")
	user.Script("pnpm add ./three.tgz" + look).WantOut("one\nthree\ntwo\n")
	user.Supctl("shell", "--", "-c", `grep -rl '"two"' "$(pnpm store path)"`).OK()

	user.Script("rm -r node_modules").OK()
	user.Sh("pnpm install"+look, "--profile", "npm", "--workspace", ".").WantOut("one\nthree\ntwo\n")
}
