package home

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// memory is a home whose files are in a map.
type memory struct {
	mu     sync.Mutex
	files  map[string]string
	writes int
}

func (m *memory) Read(_ context.Context, name string) ([]byte, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if text, ok := m.files[name]; ok {
		return []byte(text), nil
	}
	return nil, fs.ErrNotExist
}

func (m *memory) Write(_ context.Context, name string, text []byte, _ fs.FileMode) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.files[name], m.writes = string(text), m.writes+1
	return nil
}

func (m *memory) Remove(_ context.Context, name string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.files, name)
	return nil
}

// user has originals in dir, a workspace, and a home at /h.
type user struct {
	t              *testing.T
	dir, workspace string
	Content
	memory
}

func newUser(t *testing.T, originals ...string) *user {
	u := &user{t: t, dir: t.TempDir(), workspace: t.TempDir(), memory: memory{files: map[string]string{}}}
	u.Content = Content{Dir: "/h", Env: userenv.New(nil, u.workspace)}
	for _, name := range originals {
		u.Originals = append(u.Originals, Original{Source: u.dir + "/" + name, Target: "/h/" + name})
	}
	return u
}

func (u *user) check(err error) {
	u.t.Helper()
	if err != nil {
		u.t.Fatal(err)
	}
}

// save replaces a file, as an editor does.
func (u *user) save(name, text string) {
	u.t.Helper()
	file := filepath.Join(u.dir, name)
	u.check(errors.Join(os.MkdirAll(filepath.Dir(file), 0o700), os.WriteFile(file+"~", []byte(text), 0o600), os.Rename(file+"~", file)))
}

func (u *user) start() (notices string) {
	u.t.Helper()
	lines, err := NewFiller(u.Content).Fill(u.t.Context(), &u.memory)
	u.check(err)
	return strings.Join(lines, "\n")
}

func (u *user) wantFiles(want map[string]string) {
	u.t.Helper()
	for name, text := range want {
		if got, ok := u.files["/h/"+name]; got != text || ok != (text != "") {
			u.t.Errorf("%s has %q, want %q", name, got, text)
		}
	}
}

func (u *user) wantSettings(name, text string) {
	u.t.Helper()
	got, err := Parse(name, []byte(u.files["/h/"+name]))
	want, wantErr := Parse(name, []byte(text))
	if u.check(errors.Join(err, wantErr)); !reflect.DeepEqual(got, want) {
		u.t.Errorf("%s has %v, want %v", name, got, want)
	}
}

func TestACopyFollowsItsOriginalUnlessTheAgentHasEditedIt(t *testing.T) {
	u := newUser(t, "skills")
	for _, name := range []string{"changed", "removed", "edited", "edited-removed", "deleted"} {
		u.save("skills/"+name, "first")
	}
	u.start()
	writes := u.writes
	if u.start(); u.writes != writes {
		t.Errorf("a start with no change wrote %d files", u.writes-writes)
	}

	u.files["/h/skills/edited"], u.files["/h/skills/edited-removed"], u.files["/h/skills/new"] = "agent's", "agent's", "agent's"
	delete(u.files, "/h/skills/deleted")
	for _, name := range []string{"changed", "edited", "new"} {
		u.save("skills/"+name, "second")
	}
	u.check(errors.Join(os.Remove(u.dir+"/skills/removed"), os.Remove(u.dir+"/skills/edited-removed")))
	if notices := u.start(); !strings.Contains(notices, "skills/edited keeps the agent's edits") {
		t.Errorf("the notices are %q", notices)
	}
	u.wantFiles(map[string]string{
		"skills/changed": "second", "skills/removed": "", "skills/deleted": "",
		"skills/edited": "agent's", "skills/edited-removed": "agent's", "skills/new": "agent's",
	})
}

func TestSettingsKeepWhatTheAgentSavedAndGetWhatTheUserChanged(t *testing.T) {
	u := newUser(t, "s.json", "hooks")
	u.Defaults = map[string]string{"/h/s.json": `{"mode": "auto", "theme": "dark", "allow": ["Bash"]}`}
	u.Fixed = map[string]string{"/h/s.json": `{"sandbox": false}`}
	u.save("s.json", `{"mode": "plan", "sandbox": true, "model": "a", "gone": {"a": 1}, "allow": ["x", "y"], // a comment
		"big": 12345678901234567890, "hook": "sh `+u.dir+`/hooks/a.sh"}`)
	u.start()
	const same = `"big": 12345678901234567890, "hook": "sh /h/hooks/a.sh", "theme": "dark"`
	u.wantSettings("s.json", `{"mode": "plan", "sandbox": false, "model": "a", "gone": {"a": 1}, "allow": ["Bash", "x", "y"], `+same+`}`)

	u.files["/h/s.json"] = `{"mode": "plan", "sandbox": true, "model": "b", "gone": {"a": 1, "own": 2}, "allow": ["Bash", "x", "y", "own"], ` + same + `}`
	u.save("s.json", `{"mode": "ask", "model": "a", "allow": ["y", "z"], "big": 12345678901234567890, "hook": "sh `+u.dir+`/hooks/a.sh"}`)
	u.start()
	u.wantSettings("s.json", `{"mode": "ask", "sandbox": false, "model": "b", "gone": {"own": 2}, "allow": ["Bash", "y", "own", "z"], `+same+`}`)
}

func TestAChangeOfCredentialTakesTheOldOnesFilesAway(t *testing.T) {
	u := newUser(t)
	u.Fixed = map[string]string{"/h/c.toml": "provider = 'key'\n[providers.key]\nurl = 'u'\n"}
	u.start()
	u.files["/h/c.toml"] = "model = 'm'\n" + u.files["/h/c.toml"]
	u.Fixed, u.Logins = nil, map[string]string{"/h/auth.json": "{}"}
	u.start()
	u.wantSettings("c.toml", "model = 'm'")
	u.wantFiles(map[string]string{"auth.json": "{}"})

	u.files["/h/auth.json"], u.Logins = `{"refreshed": true}`, nil
	u.start()
	u.wantFiles(map[string]string{"auth.json": ""})
}

func TestSettingsLoseTheirSecretsAndKeepTheRest(t *testing.T) {
	const kept = `"model": "claude-opus-4-5-20251101", "maxTokens": 8000, "account": "0b1c2d3e-1111-4222-8333-444455556666", "bearer_token_env_var": "MY_TOKEN"`
	const plain = `"plain": {"command": "npx", "args": ["-y", "@a/server@1.2.3"], "env": {"NODE_ENV": "test", "PORT": "8080", "TOKEN": "${TOKEN}"}}`
	u := newUser(t, "s.json")
	u.Secrets = []string{"known s3cret"}
	u.Originals[0].Variables, u.Originals[0].Omit = []string{"TIMEOUT", "*_PASSWORD"}, []Field{ParseField("approved.Bash(*")}
	u.save("s.json", `{`+kept+`, "apiKey": "s3cret", "note": "a known s3cret", "env": {"DB": "s3cret", "TIMEOUT": "500", "PIN_PASSWORD": 1234, "DB_PIN": "918273"},
		"approved": ["Read(a)", "Bash(tool s3cret https://a.test/)"], "deny": ["Bash(curl -u ann:s3cret a.test)", "Bash(mysql -uroot -ps3cret:*)", "Bash(rm)"],
		"allow": ["Bash(ls)", "Bash(curl -H \"Authorization: Bearer s3cret\")", "Bash(PGPASSWORD=s3cret psql)"],
		"mcpServers": {`+plain+`,
			"g": {"env": {"PIN": "918273"}}, "a": {"args": ["--api-key", "s3cret"]}, "b": {"env": {"X": "s3cret"}}, "c": {"headers": {"X-Id": "s3cret"}},
			"d": {"url": "https://a.test/mcp?apiKey=s3cret"}, "e": {"args": ["postgres://me:s3cret@db/x"]},
			"f": {"url": "https://a.test/s3cret0123456789abcdefgh/mcp"}}}`)
	if notices := u.start(); !strings.Contains(notices, "allow (2 of its 3 entries), apiKey, deny (2 of its 3 entries), mcpServers.a, ") ||
		!strings.Contains(notices, "lacks DB, DB_PIN, PIN_PASSWORD;") {
		t.Errorf("the notices are %q", notices)
	}
	u.wantSettings("s.json", `{`+kept+`, "env": {"TIMEOUT": "500"}, "allow": ["Bash(ls)"], "approved": ["Read(a)"], "deny": ["Bash(rm)"], "mcpServers": {`+plain+`}}`)
	if all, notices := fmt.Sprint(u.files), u.start(); strings.Contains(all, "s3cret") || notices != "" {
		t.Errorf("the home has %s, and the second start says %q", all, notices)
	}
}

func TestSkillsLoseTheirSecretsAndLeadNowhereElse(t *testing.T) {
	const code = "api_key = os.environ['KEY']\nsort(key=column_1st)\ntoken = self.token_v2\nmax_tokens: 100000000\n" +
		"docker run -u 1000:100 a; date -u +%H:%M; curl -u me:$TOKEN; mysql -p db\n"
	const forbidden = `prefix_rule(pattern=["rm"], decision="forbidden")`
	u := newUser(t, "skills")
	u.save("skills/a/code.py", code)
	u.save("skills/a/SKILL.md", "Use ghp_s3cret0123456789abcdefghij, https://me:s3cret@a.test, or API_KEY=s3cret12345.")
	u.save("skills/a/usage.md", "Run `curl -u ann:s3cret a.test`, curl -sSu 'ann:s3cret', or curl --user=ann:s3cret.")
	u.save("skills/default.rules", `prefix_rule(pattern=["tool", "s3cret"], decision="allow")`+"\n"+forbidden)
	u.save("skills/policies/auto-saved.toml", "[[rule]]\ncommandPrefix = 'tool s3cret'")
	u.save("skills/a/.env", "A=s3cret")
	u.save("skills/a/deploy", "-----BEGIN OPENSSH PRIVATE KEY-----\ns3cret")
	u.save("private", "s3cret")
	u.save("dotfiles/b/SKILL.md", "linked")
	u.check(errors.Join(os.WriteFile(u.workspace+"/planted", []byte("s3cret"), 0o600), os.Symlink(u.workspace+"/planted", u.dir+"/skills/planted"),
		os.Symlink("../../private", u.dir+"/skills/a/out"), os.Symlink(".", u.dir+"/skills/a/loop"), os.Symlink("../dotfiles/b", u.dir+"/skills/b")))
	u.start()
	u.wantFiles(map[string]string{"skills/default.rules": "# An approval is left out.\n" + forbidden,
		"skills/a/code.py": code, "skills/b/SKILL.md": "linked", "skills/a/loop/code.py": ""})
	if all := fmt.Sprint(u.files); strings.Contains(all, "s3cret") || !strings.Contains(u.files["/h/skills/a/SKILL.md"], "Use cordon-placeholder, ") {
		t.Errorf("the home has %.2000s", all)
	}
}

func TestADamagedHomeStillStartsAndANewerOneDoesNot(t *testing.T) {
	u := newUser(t, "s.json")
	u.save("s.json", `{"a": 1}`)
	u.files["/h/s.json"], u.files["/w/code"] = "{half", "code"
	u.files["/h/"+recordFile] = `{"version": 1, "files": {"/w/code": {"fixed": true}, "/h/../w/code": {"fixed": true}}}`
	if notices := u.start(); !strings.Contains(notices, "cannot update /h/s.json") || u.files["/h/s.json"] != "{half" || u.files["/w/code"] != "code" {
		t.Errorf("the notices are %q, and the files %q", notices, u.files)
	}
	u.files["/h/"+recordFile] = `{"version": 2}`
	if _, err := NewFiller(u.Content).Fill(t.Context(), &u.memory); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("a newer home: %v", err)
	}
}
