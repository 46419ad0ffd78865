//go:build agents

// Package agents runs the vendors' own CLIs and SDKs, at the versions in
// package.json, through the shipped profiles against a mock model server.
package agents

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestMain(m *testing.M) { harness.MainIsolated(m) }

const (
	key = "sk-real-0123456789abcdef"
	nvm = ".nvm/versions/node/current"
)

// desk is a user who has the agents under nvm, and one key for all.
type desk struct {
	harness.Caller
	home, modules string
	model         *model.Server
}

func newDesk(t *testing.T) desk {
	t.Helper()
	installed := harness.Checkout(t, ".cache/agents/node_modules")
	if !harness.Exists(installed) {
		testenv.Unavailable(t, "the agents are not installed; run make test-agents")
	}
	s := harness.Start(t, harness.Config("disks: {size: 768MiB}"), harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile))
	home := s.TempDir()
	prefix := filepath.Join(home, nvm)
	d := desk{home: home, modules: prefix + "/lib/node_modules", model: model.New(key)}
	harness.Bind(t, s.User, installed, d.modules)
	harness.Bind(t, s.User, testenv.RequireTool(t, "node"), prefix+"/bin/node")
	for _, name := range []string{"claude", "codex", "gemini", "opencode", "copilot"} {
		target, err := os.Readlink(filepath.Join(installed, ".bin", name))
		harness.Check(t, err)
		harness.Symlink(t, s.User, filepath.Join("../lib/node_modules/.bin", target), prefix+"/bin/"+name)
	}

	// Each test has a name of its own, for a server of its own.
	host := strings.ToLower(filepath.Base(home)) + ".wild.test"
	t.Cleanup(s.World.Handle(host, d.model))
	d.Caller = s.AtHome(home, nvm+"/bin").Env(
		"ANTHROPIC_API_KEY="+key, "ANTHROPIC_BASE_URL=https://"+host,
		"OPENAI_API_KEY="+key, "OPENAI_BASE_URL=https://"+host+"/v1",
		"GEMINI_API_KEY="+key, "GOOGLE_GEMINI_BASE_URL=https://"+host,
		"NODE_EXTRA_CA_CERTS="+s.World.CAFile, "SSL_CERT_FILE="+s.World.CAFile)
	return d
}

func (d desk) repository() string {
	dir := d.TempDir(harness.File{Name: "result", Content: "failing\n"})
	d.In(dir).Script("git init -q && git add . && git -c user.name=a -c user.email=a@a.test commit -qm first").OK()
	return dir
}

func wantCounted(t *testing.T, usage *cordonv1.RouteUsage, replies int) {
	t.Helper()
	if replies == 0 || usage.GetInputTokens() != uint64(replies)*model.InputTokens || usage.GetOutputTokens() != uint64(replies)*model.OutputTokens {
		t.Errorf("%d replies are counted as %v", replies, usage)
	}
}

func TestAnAgentFixesAWorkspaceWithNoKeyInside(t *testing.T) {
	t.Parallel()
	for _, agent := range []struct {
		profile, variable, vendor string
		argv                      []string
	}{
		{"claude-code", "ANTHROPIC_BASE_URL", "api.anthropic.com", []string{"claude", "-p", "fix the tests"}},
		{"codex", "OPENAI_BASE_URL", "api.openai.com", []string{"codex", "exec", "fix the tests"}},
		{"gemini", "GOOGLE_GEMINI_BASE_URL", "generativelanguage.googleapis.com", []string{"gemini", "-p", "fix the tests"}},
	} {
		t.Run(agent.profile, func(t *testing.T) {
			t.Parallel()
			d, w := newDesk(t), harness.World(t)
			// The profile's own URL is used: in this world, that name is the mock's.
			t.Cleanup(w.SetAddresses(agent.vendor, world.ServerA))
			t.Cleanup(w.Handle(agent.vendor, d.model))
			d.model.Answer = func(body string) model.Reply {
				switch {
				case strings.Contains(body, "complexity_score"):
					// Gemini asks a small model which one is to do the work.
					return model.Reply{Text: `{"complexity_reasoning": "", "complexity_score": 1}`}
				case strings.Contains(body, "commit -qam"):
					return model.Reply{Text: "The tests pass now."}
				}
				return model.Reply{Shell: "sh fix.sh && git commit -qam fix"}
			}
			dir, report := d.repository(), filepath.Join(d.TempDir(), "report.json")
			harness.WriteFile(t, d.User, dir+"/fix.sh", "command -v "+agent.argv[0]+" && echo passing >result; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline >seen 2>/dev/null; true")

			d.In(dir).Env(agent.variable + "=").Run(append([]string{"--profile", agent.profile, "--workspace", ".", "--report", report, "--"}, agent.argv...)...).
				WantCode(0).WantOutHas("The tests pass now.").WantErr(" gained 1 commit").WantNowhere(key).
				WantNowhere("supctl: refused").WantNowhere("supctl: warning")

			if got := harness.ReadFile(t, dir+"/result"); got != "passing\n" {
				t.Errorf("the workspace has %q", got)
			}
			if seen := harness.ReadFile(t, dir+"/seen"); strings.Contains(seen, key) || !strings.Contains(seen, "_API_KEY=cordon-placeholder") {
				t.Errorf("the agent's tool saw %q", seen)
			}
			wantCounted(t, harness.ReadReport(t, report).Counters.GetRoutes()[0], d.model.Generated())
		})
	}
}

func TestAnAgentStopsAtASpentBudget(t *testing.T) {
	t.Parallel()
	for _, agent := range []struct{ profile, route, command string }{
		{"claude-code", "anthropic", "claude -p hello"},
		{"codex", "openai", "codex exec hello"},
		{"gemini", "gemini", "gemini -m test-model -p hello"},
	} {
		t.Run(agent.profile, func(t *testing.T) {
			t.Parallel()
			d := newDesk(t)
			d.model.Answer = func(string) model.Reply { return model.Reply{Shell: "true"} }
			box := d.Launch("--profile", agent.profile, "--workspace", d.repository(), "--route", "name="+agent.route+",max-tokens=1")
			box.Sh(agent.command + " 2>&1").WantFailure().WantOutHas("budget")
			if usage := box.Counters().GetRoutes()[0]; usage.GetRefusedRequests() != 1 || d.model.Generated() != 1 {
				t.Errorf("want one reply and one refusal, got %v", usage)
			}
		})
	}
}

func TestAnAgentOnATerminalAnswersWithNoFirstRunQuestion(t *testing.T) {
	t.Parallel()
	for profile, argv := range map[string][]string{
		"claude-code": {"claude", "hi"}, "codex": {"codex", "hi"}, "gemini": {"gemini", "-m", "test-model", "-i", "hi"},
	} {
		t.Run(profile, func(t *testing.T) {
			t.Parallel()
			d := newDesk(t)
			d.model.Answer = func(string) model.Reply { return model.Reply{Text: "Answered"} }
			keyboard, typist := io.Pipe()
			defer typist.Close()
			box := d.Launch("--profile", profile, "--workspace", d.repository())
			d.Stdin(keyboard).Background(append([]string{"exec", box.ID, "-t", "--env", "TERM=xterm", "--"}, argv...)...).AwaitOut("Answered")
		})
	}
}

func TestClaudeCodeTakesEitherKindOfToken(t *testing.T) {
	t.Parallel()
	d := newDesk(t)
	for _, variable := range []string{"ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"} {
		d.Env("ANTHROPIC_API_KEY=", variable+"="+key).Run("--profile", "claude-code", "--", "claude", "-p", "hello").
			WantOut(model.Greeting + "\n").WantNowhere("supctl:")
	}
}

func TestAnSDKStreamsIsCountedAndDoesNotRetryASpentBudget(t *testing.T) {
	t.Parallel()
	for _, sdk := range []struct{ api, profile, route, status string }{
		{"anthropic", "claude-code", "anthropic", "402"}, {"chat", "codex", "openai", "402"},
		{"responses", "codex", "openai", "400"}, {"gemini", "gemini", "gemini", "402"},
	} {
		t.Run(sdk.api, func(t *testing.T) {
			t.Parallel()
			d := newDesk(t)
			firstWordSeen := make(chan struct{})
			d.model.Midway = func(r *http.Request) {
				select {
				case <-firstWordSeen:
				case <-r.Context().Done():
				}
			}
			dir := d.TempDir(harness.File{Name: "sdk.mjs", Content: harness.ReadFile(t, "testdata/sdk.mjs")})
			harness.Symlink(t, d.User, d.modules, dir+"/node_modules")
			route := fmt.Sprintf("name=%s,max-tokens=%d", sdk.route, 2*(model.InputTokens+model.OutputTokens))
			if sdk.api == "chat" {
				route += ",path=/chat/completions"
			}
			box := d.Launch("--profile", sdk.profile, "--workspace", dir, "--route", route)

			box.Exec("node", "sdk.mjs", sdk.api, "whole").WantOut(model.Greeting)
			streamed := box.Background("exec", "--", "node", "sdk.mjs", sdk.api, "stream")
			streamed.AwaitOut("hello ")
			close(firstWordSeen)
			streamed.Wait().WantOut(model.Greeting)
			wantCounted(t, box.Counters().GetRoutes()[0], 2)

			box.Exec("node", "sdk.mjs", sdk.api, "stream").WantCode(1).WantErr("status "+sdk.status, "budget")
			if usage := box.Counters().GetRoutes()[0]; usage.GetRefusedRequests() != 1 || len(d.model.Requests()) != 2 {
				t.Errorf("want one refusal and two requests upstream, got %v and %d", usage, len(d.model.Requests()))
			}
		})
	}
}

func TestTheShippedAgentsPassTheirCheck(t *testing.T) {
	t.Parallel()
	d := newDesk(t)
	d.Supctl("profile", "check", "claude-code", "codex", "gemini", "opencode", "copilot").WantCode(0).WantNowhere("skip ").
		WantOutHas("`claude -p hello` reached the mock", "hello` reached the mock", "`gemini -p hello` reached the mock")
	if got := d.model.Requests(); len(got) > 0 {
		t.Errorf("the check called the user's own upstream: %v", got)
	}
}

func TestTheReviewExampleHearsAllThreeAgents(t *testing.T) {
	t.Parallel()
	d := newDesk(t)
	d.model.Answer = func(body string) model.Reply {
		switch {
		case strings.Contains(body, "complexity_score"):
			return model.Reply{Text: `{"complexity_reasoning": "", "complexity_score": 1}`}
		case strings.Contains(body, "Is it safe?"):
			return model.Reply{Text: "It is.\nVERDICT: APPROVE"}
		}
		return model.Reply{Text: "What is the question?"}
	}
	d.In(d.repository()).Input("Is it safe?").Host(harness.Build(t, "examples/review")).
		WantOut("approve: claude-code says approve; codex says approve; gemini says approve\n")
}
