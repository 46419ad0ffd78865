//go:build agents

package agents

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
)

func TestClaudeCodeHasItsProjectsMCPToolsAndTheUsersHeadersAndModel(t *testing.T) {
	s := newSubscriber(t, ".claude/settings.json", `{"env": {"ANTHROPIC_AUTH_TOKEN": "`+key+`", "ANTHROPIC_DEFAULT_SONNET_MODEL": "our-sonnet"}, "model": "sonnet"}`)
	s.Input(harness.ReadFile(t, "testdata/mcp.mjs")).Script(`cat >mcp.mjs; echo {} >package.json; echo '{"mcpServers": {"ours": {"command": "node", "args": ["mcp.mjs"]}}}' >.mcp.json`).OK()
	const gatewayKey = "gateway-0123456789"
	user := s.Env("ANTHROPIC_CUSTOM_HEADERS=X-Team: blue\nX-Gateway-Token: Bearer " + gatewayKey)

	user.Supctl("claude", "--", "-p", s.tasks.add("PING", model.Reply{Tool: "mcp__ours__ping"})).WantOut("Finished PING\n")
	s.tasks.wantSeen(t, "PING", "pong from the project", `"model":"our-sonnet"`)
	requests := s.model.Requests()
	if header := requests[len(requests)-1].Header; header.Get("X-Team") != "blue" || header.Get("X-Gateway-Token") != "Bearer "+gatewayKey {
		t.Errorf("the server got %v", header)
	}
	user.Supctl("shell", "--profile", "claude-code", "--", "-c", "env; cat ~/.claude/settings.json").
		WantCode(0).WantOutHas("X-Team: blue").WantNowhere(gatewayKey).WantNowhere(key)

	// What Claude Code saves stays in its home.
	user.Supctl("claude", "--", "mcp", "add", "--scope", "user", "saved", "--", "true").OK()
	user.Supctl("claude", "--", "mcp", "get", "saved").WantCode(0).WantOutHas("Command: true")
	if harness.Exists(s.home + "/.claude.json") {
		t.Error("the user's own home has a .claude.json")
	}
}

func TestACodexFromOutsideNpmRunsCommandsOnALogin(t *testing.T) {
	s := newSubscriber(t, "elsewhere/auth.json", codexLogin)
	vendored, err := filepath.Glob(s.modules + "/@openai/codex-linux-*/vendor/*")
	harness.Check(t, err)
	const release = "/elsewhere/packages/standalone/releases/current"
	harness.Bind(t, s.User, vendored[0], s.home+release)
	harness.Symlink(t, s.User, s.home+release+"/bin/codex", s.home+"/.local/bin/codex")
	user := s.AtHome(s.home, ".local/bin").Env("CODEX_HOME=" + s.home + "/elsewhere")
	s.vendors.Expire()

	user.Run("--profile", "codex", "--workspace", ".", "--", "codex", "exec", s.tasks.add("FIND", model.Reply{Shell: "command -v rg; rg failing result"})).
		WantCode(0).WantOutHas("Finished FIND")
	s.tasks.wantSeen(t, "FIND", `"custom_tool_call_output"`, release+`/codex-path/rg\nfailing`)
	if saved := harness.ReadFile(t, s.home+"/elsewhere/auth.json"); !strings.Contains(saved, s.vendors.Login().Refresh) {
		t.Errorf("the user's login is now %s", saved)
	}
}

func TestWithNoLoginTheErrorSaysHowToGetOne(t *testing.T) {
	s := newSubscriber(t, ".claude/.credentials.json", `{"mcpOAuth": {}}`)
	for agent, how := range map[string]string{
		"claude": "`claude auth login`", "codex": "`codex login`", "gemini": "sign in with Google",
		"opencode": "export ANTHROPIC_API_KEY or", "copilot": "export COPILOT_GITHUB_TOKEN",
	} {
		s.Supctl(agent).WantCode(125).WantErr(how)
	}
}

func TestCodexAndGeminiTakeAKeyAtItsRealAddress(t *testing.T) {
	s := newSubscriber(t, ".gemini/.env", "GEMINI_API_KEY="+key+"\n")
	harness.WriteFile(t, s.User, s.home+"/.codex/auth.json", `{"OPENAI_API_KEY": "`+key+`", "tokens": null}`)
	look := model.Reply{Shell: `echo "routes: $(env | grep -c :878[7]), keys: $(grep -rl sk-rea[l] ~ | wc -l)"`}
	s.Supctl("codex", "--", "exec", s.tasks.add("CODEX", look)).WantOut("Finished CODEX\n")
	s.Supctl("gemini", "--", "-p", s.tasks.add("GEMINI", look)).WantOut("Finished GEMINI\n")
	s.tasks.wantSeen(t, "CODEX", "routes: 0, keys: 0")
	s.tasks.wantSeen(t, "GEMINI", "routes: 0, keys: 0")
}

func TestOpencodeTakesAKeyOfOpenAIsOrGoogles(t *testing.T) {
	s := newSubscriber(t, ".local/share/opencode/auth.json", `{"openai": {"type": "api", "key": "`+key+`"}}`)
	look := model.Reply{Shell: `echo "keys: $( (env; cat ~/.local/share/opencode/*.json) | grep -c sk-rea[l])"`}
	s.Supctl("opencode", "--", "run", s.tasks.add("OPENAI", look)).WantCode(0).WantOutHas("Finished OPENAI")
	s.Script("rm ~/.local/share/opencode/auth.json").OK()
	s.Env("GEMINI_API_KEY="+key).Supctl("opencode", "--", "run", s.tasks.add("GOOGLE", look)).WantCode(0).WantOutHas("Finished GOOGLE")
	s.tasks.wantSeen(t, "OPENAI", "function_call_output", "keys: 0")
	s.tasks.wantSeen(t, "GOOGLE", "functionResponse", "keys: 0")
}
