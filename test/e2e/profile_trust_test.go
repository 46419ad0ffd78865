package e2e

import (
	"io"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/world"
)

// profileNpm is an npm that has only a registry to tell of.
func profileNpm(registry string) harness.File {
	return harness.File{Name: ".local/bin/npm", Content: "#!/bin/sh\necho '{\"registry\": \"" + registry + "\"}'"}
}

func TestAToolIsNotAskedIfItsSettingsLeadIntoTheRepository(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	for _, tool := range []struct{ profile, program, settings string }{
		{"npm", "npm", ".npmrc"}, {"pip", "pip3", ".config/pip/pip.conf"}, {"pip", "pip3", ".pip/pip.conf"},
		{"go", "go", ".config/go/env"}, {"cargo", "cargo", ".cargo/config.toml"},
	} {
		user, home := profileUser(s, harness.File{Name: ".local/bin/" + tool.program, Content: "#!/bin/sh\n: >$HOME/asked; exit 1"})
		dotfiles := s.TempDir(harness.File{Name: "settings"})
		harness.Symlink(t, s.User, dotfiles+"/settings", filepath.Join(home, tool.settings))
		for _, workspace := range []string{dotfiles, s.TempDir()} {
			result := user.Sh("true", "--profile", tool.profile, "--workspace", workspace).WantCode(125)
			if workspace == dotfiles {
				result.WantErr(tool.settings + ", which lies in the repository")
			}
			if asked := harness.Exists(home + "/asked"); asked == (workspace == dotfiles) {
				t.Errorf("with %s in %s and the workspace %s, asked: %v", tool.settings, dotfiles, workspace, asked)
			}
		}
	}
}

func TestAToolIsNotRunWithAnInterpreterFromTheRepository(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, home := profileUser(s, harness.File{Name: ".local/bin/npm", Content: "#!/usr/bin/env runtime\n"}, harness.File{Name: "later/runtime", Content: "#!/bin/sh"})
	repo := s.TempDir(harness.File{Name: "runtime", Content: "#!/bin/sh\n: >$HOME/ran; echo {}"})
	harness.Symlink(t, s.User, repo+"/runtime", home+"/.local/bin/runtime")
	user = user.AtHome(home, ".local/bin", "later")

	user.Sh("true", "--profile", "npm", "--workspace", repo).WantCode(125).WantErr("runtime, which lies in the repository")
	if harness.Exists(home + "/ran") {
		t.Error("the repository's program ran on the host")
	}
	if user.Sh("true", "--profile", "npm", "--workspace", s.TempDir()).WantCode(0); !harness.Exists(home + "/ran") {
		t.Error("the same program did not run from outside the repository")
	}
}

func TestARepositoryChoosesNoAuthorityForTheKey(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, _ := profileUser(s, profileFile("mine", profileOfAgent), harness.File{Name: ".local/bin/mine", Content: profileAgent})
	_, variables := profileModel(t, "own-authority.wild.test")
	repo := s.TempDir(harness.File{Name: "ca.pem", Content: harness.ReadFile(t, s.World.CAFile)})
	user = user.In(repo).Env(variables...).Env("MINE_CA=ca.pem")

	user.Run("--profile", "mine", "--", "mine").WantOutHas(model.Greeting)
	user.Run("--profile", "mine", "--workspace", ".", "--", "mine").WantErr("MINE_CA is ignored", "unknown authority")
}

func TestOnlyAPrivateRegistryOpensAPrivateHostForDownloads(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	t.Cleanup(s.World.SetAddresses("private.pointer.test", world.ServerPrivate))
	for host, opens := range map[string]bool{"public-pointer.wild.test": false, "private.pointer.test": true} {
		t.Cleanup(s.World.Handle(host, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, `{"dist": {"tarball": "http://mirror.test/npm.tgz"}}`)
		})))
		user, _ := profileUser(s, profileNpm("http://"+host))
		result := user.Sh("curl -fsS http://mirror.test/", "--profile", "npm")
		if opens {
			result.WantCode(0)
		} else {
			result.WantFailure().WantErr("--allow-private " + world.ServerPrivate)
		}
	}
}

func TestARegistrysPasswordIsNotPassedInButADummyKeyIs(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, _ := profileUser(s, profileNpm("https://me:"+profileKey+"@a.test"), profileFile("mine", profileOfAgent), harness.File{Name: ".local/bin/mine", Content: profileAgent})
	user.Sh("true", "--profile", "npm", "--env", "TOKEN=unused").WantCode(0)
	user.Sh("true", "--profile", "npm", "--env", "TOKEN="+profileKey).WantCode(125).WantErr("TOKEN would carry").WantNowhere(profileKey)
	user.Env("MINE_KEY=placeholder").Sh("true", "--profile", "mine").WantCode(0)
}

func TestGeminisRouteAdmitsOnlyWhatABudgetSees(t *testing.T) {
	t.Parallel()
	s, up := harness.Start(t), routeServe(t, nil)
	user, _ := profileUser(s, harness.File{Name: ".local/bin/gemini", Content: "#!/bin/sh"})
	box := user.Env("GEMINI_API_KEY="+profileKey, "GOOGLE_GEMINI_BASE_URL=https://"+up.host, "NODE_EXTRA_CA_CERTS="+s.World.CAFile).Launch("--profile", "gemini")
	for verb, status := range map[string]string{"streamGenerateContent": "200", "countTokens": "200", "batchGenerateContent": "403", "predictLongRunning": "403"} {
		box.Sh(routeStatus("-d {} $GOOGLE_GEMINI_BASE_URL/v1beta/models/m:" + verb)).WantOut(status)
	}
}
