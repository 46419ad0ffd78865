//go:build agents

package agents

import (
	"cmp"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/world"
)

// subscriber is a desk whose user has no key, and has logged in to the vendors' servers.
type subscriber struct {
	desk
	vendors *model.Vendors
	tasks   *tasks
}

// The files in which the agents keep their logins, for formatting with the access, refresh and id tokens.
const (
	claudeLogin = `{"claudeAiOauth": {"accessToken": %[1]q, "refreshToken": %[2]q, "expiresAt": 4102444800000,
		"scopes": ["user:inference", "user:profile"], "subscriptionType": "max"}, "mcpOAuth": {"mail": {"accessToken": %[3]q}}}`
	codexLogin = `{"auth_mode": "chatgpt", "OPENAI_API_KEY": null, "last_refresh": "2026-01-01T00:00:00Z",
		"tokens": {"access_token": %q, "refresh_token": %q, "id_token": %q, "account_id": "account-1"}}`
	geminiLogin = `{"access_token": %q, "refresh_token": %q, "id_token": %q, "token_type": "Bearer", "expiry_date": 4102444800000}`
)

func newSubscriber(t *testing.T, loginFile, format string) subscriber {
	t.Helper()
	s, w := subscriber{desk: newDesk(t), tasks: &tasks{replies: map[string]model.Reply{}, requests: map[string]string{}}}, harness.World(t)
	s.vendors, s.model.Answer = model.NewVendors(s.model), s.tasks.answer
	for _, host := range model.Hosts() {
		t.Cleanup(w.SetAddresses(host, world.ServerA))
		t.Cleanup(w.Handle(host, s.vendors))
	}
	if login := s.vendors.Login(); strings.Contains(format, "%") {
		format = fmt.Sprintf(format, login.Access, login.Refresh, login.ID)
	}
	harness.WriteFile(t, s.User, s.home+"/"+loginFile, format)
	harness.WriteFile(t, s.User, s.home+"/.gitconfig", "[user]\nname = Alice\nemail = alice@a.test\n")
	s.Caller = s.Env("ANTHROPIC_API_KEY=", "ANTHROPIC_BASE_URL=", "OPENAI_API_KEY=", "OPENAI_BASE_URL=", "GEMINI_API_KEY=", "GOOGLE_GEMINI_BASE_URL=").
		In(s.repository())
	return s
}

// makeTheWorldPublic has Gemini take the test world's addresses for public ones. They are reserved for
// documentation, so its web tool would refuse them. It still refuses a stand-in address.
func (s subscriber) makeTheWorldPublic(t *testing.T) {
	t.Helper()
	const entry = "[new IPv4([192, 0, 2, 0]), 24], "
	chunks, err := filepath.Glob(s.modules + "/@google/gemini-cli/bundle/chunk-*.js")
	harness.Check(t, err)
	for _, chunk := range chunks {
		if text := harness.ReadFile(t, chunk); strings.Contains(text, entry) {
			copied := s.TempDir(harness.File{Name: "chunk", Content: strings.Replace(text, entry, "", 1)}) + "/chunk"
			// It goes with the mount of the modules.
			harness.Check(t, unix.Mount(copied, chunk, "", unix.MS_BIND, ""))
		}
	}
}

// tasks plays a model. To the prompt "task-NAME" it answers with a call of one tool, and to that
// tool's result with "Finished NAME".
type tasks struct {
	mu      sync.Mutex
	replies map[string]model.Reply
	// requests has the request that brought each task's result.
	requests map[string]string
}

// add returns the prompt for a new task.
func (ts *tasks) add(name string, reply model.Reply) string {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.replies[name] = reply
	return "task-" + name
}

func (ts *tasks) answer(body string) model.Reply {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	prompts := regexp.MustCompile(`task-([A-Z]+)\b`).FindAllStringSubmatchIndex(body, -1)
	switch {
	case strings.Contains(body, "complexity_score"):
		// Gemini asks a small model which one is to do the work.
		return model.Reply{Text: `{"complexity_reasoning": "", "complexity_score": 1}`}
	case strings.Contains(body, `"type":"json_schema"`):
		// Codex asks for a title with the prompt in the request, and tools that cannot run commands.
		return model.Reply{Text: `{"title": "Work"}`}
	case strings.Contains(body, "<authorized_urls>"):
		// Gemini first asks Google to fetch a page. Given nothing, it fetches the page itself.
		return model.Reply{Text: " "}
	case prompts == nil:
		// Claude Code and Gemini have a small model read each page that they fetch.
		return model.Reply{Text: regexp.MustCompile(`c\.test /\w+ via`).FindString(body)}
	}
	last := prompts[len(prompts)-1]
	name := body[last[2]:last[3]]
	// On a busy machine Gemini can miss all that a short command prints, and a model would try again.
	if result := model.ToolResult(body[last[1]:]); result == "" || strings.Contains(result, "Output: (empty)") {
		return ts.replies[name]
	}
	ts.requests[name] = cmp.Or(ts.requests[name], body)
	return model.Reply{Text: "Finished " + name}
}

// request returns the request that brought a task's result.
func (ts *tasks) request(name string) string {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return ts.requests[name]
}

// wantSeen checks what the model was sent along with a task's result.
func (ts *tasks) wantSeen(t *testing.T, name string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(ts.request(name), text) {
			t.Errorf("after the task %s the model was not sent %q; the result was %.1000s", name, text, model.ToolResult(ts.request(name)))
		}
	}
}

// routine is how one agent is set up and driven.
type routine struct {
	name string
	// loginFile and instructions are paths in the user's home, and login is the first one's text.
	loginFile, login, instructions string
	// ready is on the screen once the agent takes input.
	ready, resume string
	// fetches is set if the agent has a web tool.
	fetches bool
}

func TestTwoDaysWithClaudeCode(t *testing.T) {
	twoDays(t, routine{"claude", ".claude/.credentials.json", claudeLogin, ".claude/CLAUDE.md", "accept edits on", "-c", true})
}

func TestTwoDaysWithCodex(t *testing.T) {
	twoDays(t, routine{"codex", ".codex/auth.json", codexLogin, ".codex/AGENTS.md", " default · ", "resume --last", false})
}

func TestTwoDaysWithGemini(t *testing.T) {
	twoDays(t, routine{"gemini", ".gemini/oauth_creds.json", geminiLogin, ".gemini/GEMINI.md", "Type your message", "--resume", true})
}

func TestTwoDaysWithOpencode(t *testing.T) {
	login := `{"anthropic": {"type": "api", "key": "` + key + `"}}`
	twoDays(t, routine{"opencode", ".local/share/opencode/auth.json", login, ".config/opencode/AGENTS.md", "Claude ", "--continue", true})
}

func TestTwoDaysWithCopilot(t *testing.T) {
	login := `{"authTokens": {"https://github.com:alice": {"token": "` + model.GitHubToken + `"}}}`
	twoDays(t, routine{"copilot", ".copilot/config.json", login, ".copilot/copilot-instructions.md", "Claude Sonnet", "--continue", true})
}

// twoDays has a user work with an agent in tmux, with a commit, a host opened midway and an undo, and go on the
// next day, when their access token has expired.
func twoDays(t *testing.T, r routine) {
	s := newSubscriber(t, r.loginFile, r.login)
	harness.WriteFile(t, s.User, s.home+"/"+r.instructions, "Always write haiku.\n")
	s.Script("echo mine >draft").OK()
	if r.name == "gemini" {
		s.makeTheWorldPublic(t)
	}
	do := func(on *screen, name string, reply model.Reply, seen ...string) {
		t.Helper()
		prompt := s.tasks.add(name, reply)
		isTaken := func() bool {
			return slices.ContainsFunc(s.model.Requests(), func(r model.Request) bool { return strings.Contains(r.Body, prompt) })
		}
		on.enter(prompt, isTaken, "Finished "+name)
		s.tasks.wantSeen(t, name, seen...)
	}
	// quit ends the session, after which supctl may advise only on the host that the model wanted.
	quit := func(on *screen) {
		t.Helper()
		shown := on.quit()
		if advice := strings.ReplaceAll(shown, "--allow c.test", ""); strings.Contains(advice, "--allow") || strings.Contains(advice, "--secret") {
			t.Errorf("the agent's own requests are reported:\n%s", shown)
		}
	}

	day := openScreen(t, s.Caller, "supctl "+r.name)
	day.await(r.ready)
	do(day, "COMMIT", model.Reply{Shell: "echo passing >result && rm draft && git commit -qam fix; curl -sS http://c.test/first"},
		"Always write haiku.", "You run in a Cordon sandbox", "Could not resolve host")
	fetch := model.Reply{Shell: "curl -sS http://c.test/second"}
	if r.fetches {
		fetch = model.Reply{Fetch: "https://c.test/second"}
	}
	do(day, "REFUSED", fetch)
	if result := model.ToolResult(s.tasks.request("REFUSED")); !strings.Contains(result, "c.test is not allowed") || !strings.Contains(result, "supctl allow") {
		t.Errorf("the model is not told how to get the host allowed: %.1000s", result)
	}
	day.allow("c.test")
	do(day, "FETCH", fetch, "c.test /second via")
	quit(day)
	s.Script("git log --format=%s; cat result; git status --short").WantOut("fix\nfirst\npassing\n")

	s.Supctl("undo").OK()
	s.Script("git log --format=%s; cat result draft").WantOut("first\nfailing\nmine\n")
	// Gemini goes by the time in its file. The others find out from the server.
	s.vendors.Expire()
	s.Script(`sed -i 's/"expiry_date": [0-9]*/"expiry_date": 1700000000000/' ~/` + r.loginFile).OK()

	day = openScreen(t, s.Caller, "supctl "+r.name+" -- "+r.resume)
	day.await("Finished FETCH")
	day.await(r.ready)
	// The script has the text that it searches for, and so finds itself.
	s.Input(fmt.Sprintf("echo found $(cat /proc/[0-9]*/environ 2>/dev/null | grep -rla -e %s -e %s - ~ /run/profile search.sh) alone",
		model.TokenMark, key)).Script("cat >search.sh").OK()
	do(day, "SEARCH", model.Reply{Shell: "echo $(sh search.sh) and $(cat result) tests"}, "found search.sh alone and failing tests", "task-COMMIT")
	quit(day)

	if strings.Contains(r.login, "%") {
		saved, now := harness.ReadFile(t, s.home+"/"+r.loginFile), s.vendors.Login()
		if s.vendors.Refreshes() == 0 || !strings.Contains(saved, now.Access) || !strings.Contains(saved, now.Refresh) {
			t.Errorf("after %d refreshes, the user's login is %s", s.vendors.Refreshes(), saved)
		}
	}
}
