package obeyed

import (
	"slices"
	"strings"
	"testing"
)

func walk(l *List, s State, name string) State {
	for part := range strings.SplitSeq(name, "/") {
		s = l.Step(s, part)
	}
	return s
}

// verdict names the strongest thing that a list says of a path.
func verdict(l *List, name string) string {
	switch s := walk(l, State{}, name); {
	case s.Holds():
		return "held"
	case s.Leads():
		return "leads"
	case s.Packaged():
		return "packaged"
	case len(l.Flags(name)) > 0:
		return "flagged"
	}
	return "ordinary"
}

func wantVerdicts(t *testing.T, l *List, table map[string]string) {
	t.Helper()
	for want, names := range table {
		for name := range strings.FieldsSeq(names) {
			if got := verdict(l, name); got != want {
				t.Errorf("%q is %s, want %s", name, got, want)
			}
		}
	}
}

func TestEveryBuiltInPatternTakesEffect(t *testing.T) {
	l, seen := New(), map[string]bool{}
	example := strings.NewReplacer("**", "x/y", "*", "x", "[cm]", "c", "[^.]", "x")
	for line := range strings.Lines(builtIn) {
		words := strings.Fields(line)
		if len(words) == 0 || words[0] == "#" {
			continue
		}
		if len(words) < 3 || !slices.Contains([]string{"git", "hook", "shell", "editor", "agent", "build", "ci"}, words[0]) ||
			!slices.Contains([]string{verbHold, verbFlag, verbExcept}, words[1]) {
			t.Fatalf("%q is not a flag, a verb and patterns", line)
		}
		flag, verb := words[0], words[1]
		for _, pattern := range words[2:] {
			if err := Check(pattern); err != nil || pattern[0] == '/' || strings.HasSuffix(pattern, "/") || seen[verb+pattern] {
				t.Errorf("%s %s is malformed or repeated: %v", verb, pattern, err)
			}
			seen[verb+pattern] = true
			name := "a/" + example.Replace(pattern)
			if verb == verbExcept && strings.HasSuffix(pattern, everything) {
				name += "/.envrc"
			}
			if held := walk(l, State{}, name).Holds(); verb != verbFlag && held != (verb == verbHold) {
				t.Errorf("%s %s: held is %v for %s", verb, pattern, held, name)
			}
			if flags := l.Flags(name); verb != verbExcept && !slices.Contains(flags, flag) || len(flags) == 0 {
				t.Errorf("%s %s: %s is flagged %q", verb, pattern, name, flags)
			}
		}
	}
}

func TestPaths(t *testing.T) {
	wantVerdicts(t, New(), map[string]string{
		"held": `.env a/b/.env.local .ENVRC .envrc. .vscode .vscode/tasks.json .vscode/node_modules/x .husky/_/h lefthook.yml .config/lefthook.toml
			.claude/settings.local.json .claude/skills/a/SKILL.md .claude/worktrees/x/.envrc .claude/worktrees/x/.claude/settings.json
			.gemini/settings.json .gemini/.env .gemini/sandbox.bashrc .github/extensions/a/extension.mjs .opencode/opencode.jsonc .opencode/package.json
			.amp/plugins/a.ts .junie/mcp/mcp.json .config/mise/conf.d/a.toml mise.local.toml .flox/env/manifest.toml .jj/repo .hg/hgrc
			.direnv/flake-profile-1.rc .direnv/python-3.12/bin/git apps/vendor/.env vendor/mise.toml vendor/.claude/settings.json`,
		"leads": `.claude a/.Claude .gemini .github .github/copilot .config .config/git .cursor .hg .flox`,
		"packaged": `node_modules node_modules/p/.env node_modules/p/.vscode/tasks.json node_modules/.claude vendor/a/.envrc go/pkg/mod/a/.env
			.venv/lib/python3.12/site-packages/p/.env .direnv/python-3.12/lib/python3.12/site-packages/p/a.py`,
		"flagged": `.env.example .env.local.sample .envrc.example CLAUDE.md AGENTS.md .gemini/GEMINI.md .cursor/rules/a.mdc .kiro/specs/a/tasks.md
			.claude/worktrees .claude/worktrees/x/main.go .gemini/worktrees/x/main.go .jj/repo/store/type .env/bin/python
			Makefile package.json flake.nix .github/workflows/ci.yml .simple-git-hooks.json .git/index`,
		"ordinary": `main.go README.md settings.json hooks/use.ts env src/lefthook.go docs/lefthook.md config.toml .gitignore vendor`,
	})
}

func TestFlags(t *testing.T) {
	l := New("tools/")
	for name, want := range map[string]string{
		"src/main.go":             "",
		".vscode":                 "editor",
		".github/hooks/a.json":    "agent,ci",
		"node_modules/p/.env":     "shell,build",
		"tools/Makefile":          "build,custom",
		".config/./git//config":   "git",
		".config/other/git/confg": "",
	} {
		if got := strings.Join(l.Flags(name), ","); got != want {
			t.Errorf("%s is flagged %q, want %q", name, got, want)
		}
	}
}

func TestStart(t *testing.T) {
	l := New()
	for _, c := range []struct {
		dir, name       string
		isProject, held bool
	}{
		{"/", ".env", false, true},
		{"/home/u/p", "settings.json", true, false},
		{"/home/u/.claude", "settings.json", false, true},
		{"/home/u/.claude", "settings.json", true, true},
		{"/home/u/.claude/hooks", "a", false, true},
		{"/p/.claude/worktrees/x", "main.go", true, false},
		{"/p/.vscode/project", "main.go", true, false},
		{"/p/node_modules", "a/.env", false, false},
		{"/p/node_modules/a", ".env", true, true},
		{"/p/vendor", "a/.env", true, true},
		{"/p/vendor/a", ".env", true, true},
	} {
		if held := walk(l, l.Start(c.dir, c.isProject), c.name).Holds(); held != c.held {
			t.Errorf("%+v: held is %v", c, held)
		}
	}
}

func TestALinksTargetStandsForIt(t *testing.T) {
	l := New()
	at := func(name string) State { return walk(l, State{}, name) }
	for _, target := range []string{"conf", "node_modules/conf"} {
		if s := at(target).With(at(".claude")); !l.Step(s, "settings.json").Holds() || l.Step(s, "notes").Holds() || s.SameBeneath(at(target)) {
			t.Errorf("%s does not stand for .claude", target)
		}
	}
	if !at("a").SameBeneath(at("b/c")) || at("a").SameBeneath(at("node_modules")) || at("a").SameBeneath(Everything()) {
		t.Error("SameBeneath is wrong")
	}
}

func TestAddedPatterns(t *testing.T) {
	l := New("tools/", "**/scripts/*.SH", "deploy", "ops/**", ".env.example", Literal(`a[1]*?\`), "node_modules/.bin/**", "vendor/acme/hooks/pre-commit")
	wantVerdicts(t, l, map[string]string{
		"held": `tools a/tools/b/c scripts/a.sh deploy deploy/node_modules/a ops/a/b .env.example a[1]*?\
			node_modules/.bin/tsc vendor/acme/hooks/pre-commit`,
		"leads":    `scripts node_modules vendor/acme/hooks`,
		"packaged": `node_modules/p/deploy node_modules/p/.env vendor/acme/.env vendor/acme/hooks/other`,
		"ordinary": `scripts/a.py scripts/a/b.sh a1xy\ toolset`,
	})
	if !l.Hold("late") || l.Hold("late") || verdict(l, "late") != "held" || verdict(New(), "late") != "ordinary" {
		t.Error("Hold does not add a pattern once, to its own list")
	}
}

func TestCheck(t *testing.T) {
	for _, pattern := range []string{"a", "a/", "a/**", "**/a", "*.[ch]", `a\*`, "/any/../[", Literal("a**[")} {
		if err := Check(pattern); err != nil {
			t.Errorf("%q: %v", pattern, err)
		}
	}
	for reason, patterns := range map[string][]string{
		"4096 bytes": {"", "a\x00", strings.Repeat("a", 4097)},
		"unclosed":   {"[", "a*[b", `a\`, "a[/]b", `a\.`},
		"any depth":  {".", "./a", "a/../b", "a//b", "**/"},
		"last part":  {"**", "**/**", "a/**/b", "a**", "a/**b"},
	} {
		for _, pattern := range patterns {
			if err := Check(pattern); err == nil || !strings.Contains(err.Error(), reason) {
				t.Errorf("%q: %v, want %q", pattern, err, reason)
			}
		}
	}
}

func TestFold(t *testing.T) {
	for name, want := range map[string]string{
		"": "", ".GIT": ".git", ".git. .": ".git", " a.b": " a.b", ".g\u200cit\ufeff": ".git", ".git.\u200d": ".git", ".env\ufe0f": ".env",
		"con\ufb01g": "config", "hoo\u212a\u017f": "hooks", ".\u00dfh": ".ssh", "\u00c9": "\u00e9",
	} {
		if got := Fold(name); got != want || Fold(got) != got {
			t.Errorf("Fold(%+q) = %+q, want %+q", name, got, want)
		}
	}
}
