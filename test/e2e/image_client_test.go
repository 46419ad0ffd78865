package e2e

import (
	"archive/tar"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func writeProgram(t *testing.T, path, text string) {
	t.Helper()
	harness.WriteFile(t, harness.Alice, path, text)
	harness.Check(t, os.Chmod(path, 0o755))
}

func TestImagePullUsesDockersLoginUnlessAWorkloadCouldHaveWrittenIt(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	private, public := registry.push("private", imageSaying(t, "private")), registry.push("public", imageSaying(t, "public"))
	registry.intercept(func(w http.ResponseWriter, r *http.Request) {
		if user, password, given := r.BasicAuth(); user == "alice" && password == "s3cret" || !given && strings.Contains(r.URL.Path, "/public/") {
			registry.content.ServeHTTP(w, r)
			return
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
	})
	home := s.TempDir(harness.File{Name: ".docker/config.json", Content: fmt.Sprintf(`{"credHelpers": {%q: "test"}}`, registry.host)}, harness.File{Name: "bin/.keep"})
	answer := func(password string) {
		writeProgram(t, home+"/bin/docker-credential-test", "#!/bin/sh\ncat >>~/asked; echo '{\"Username\": \"alice\", \"Secret\": \""+password+"\"}'")
	}
	user := s.AtHome(home, "bin")
	answer("s3cret")
	for _, writable := range []string{"/.docker", "/bin"} {
		user.Sh("cat /says", "--image", private, "--mount", home+writable+":/m:rw").WantCode(125).WantErr("not logging in", "where the sandbox can write", "401")
	}
	user.Sh("cat /says", "--image", private).WantOut("private")
	user.Sh("cat /says", "--image", private).WantOut("private")
	if asked := harness.ReadFile(t, home+"/asked"); asked != registry.host {
		t.Errorf("the helper was asked about %q; want once, for the pull", asked)
	}

	answer("s3cret-stale")
	user.Supctl("images", "pull", private).WantCode(125).WantErr("401", ".docker/config.json").WantNowhere("s3cret")
	user.Input("s3cret").Supctl("images", "pull", private, "--username", "alice").OK()
	user.Sh("cat /says", "--image", public).WantOut("public").WantErr("refused the login")
}

func TestAProfileBringsItsAgentIntoAnImageThatLacksIt(t *testing.T) {
	s := harness.Start(t)
	user, home, _ := agentProject(s)
	const prefix = "/tools"
	for _, dir := range []string{"/bin", "/lib/node_modules/claude"} {
		harness.Mkdir(t, harness.Alice, home+prefix+dir)
	}
	writeProgram(t, home+prefix+"/lib/node_modules/claude/cli", "#!/usr/bin/env -S lang --strict\n")
	harness.Symlink(t, harness.Alice, "../lib/node_modules/claude/cli", home+prefix+"/bin/claude")
	lang := func(whose string) string { return "#!/bin/sh\necho " + whose + ` "$1" "${2##*/}" "$3" "$PATH"` }
	writeProgram(t, home+prefix+"/bin/lang", lang("host"))
	user = user.Env("PATH="+home+prefix+"/bin:/usr/bin:/bin", "ANTHROPIC_API_KEY=sk-test-0123456789")
	with := func(entries ...imageEntry) string {
		image, err := mutate.Config(imageOf(t, entries), v1.Config{Env: []string{"PATH=/own:/bin"}})
		harness.Check(t, err)
		return imageArchive(t, image)
	}
	bare := with()
	const ran = " --strict cli a b /own:/bin:/run/profile/bin\n"
	user.Supctl("claude", "--image", bare, "--", "a b").WantOut("host" + ran)
	user.Run("--profile", "claude-code", "--image", bare, "--root", "--", "claude", "a b").WantOut("host" + ran)
	user.Sh("touch /run/profile/host"+home+prefix+"/bin/x", "--profile", "claude-code", "--image", bare, "--root").WantFailure().WantErr("Read-only")
	user.Supctl("claude", "--image", with(imageEntry{tar.TypeReg, "own/claude", "#!/bin/sh\necho own", 0o755})).WantOut("own\n")

	// This program needs a C library, which the image lacks.
	dynamic := harness.ReadFile(t, testenv.RequireTool(t, "/usr/bin/env"))
	writeProgram(t, home+prefix+"/bin/lang", dynamic)
	user.Supctl("claude", "--image", with(imageEntry{tar.TypeReg, "own/lang", lang("image"), 0o755}), "--", "a b").WantOut("image" + ran)
	user.Supctl("claude", "--image", bare).WantCode(127).WantErr("your claude needs lang")
	writeProgram(t, home+prefix+"/lib/node_modules/claude/cli", dynamic)
	user.Supctl("claude", "--image", bare).WantCode(127).WantErr("your claude needs the C library")
}
