package e2e

import (
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/testenv"
)

// guideReader follows a page of docs/guide in a new git repository. The pages on
// installing, CI and the SDKs are run by test/systemd, test/dist and test/sdk.
type guideReader struct {
	harness.Caller
	page *harness.Page
}

// guideAgent stands in for Claude Code: it calls its API, and shows the key that it was given.
const guideAgent = `#!/bin/sh
curl -sS -H "x-api-key: $ANTHROPIC_API_KEY" -d '{}' "$ANTHROPIC_BASE_URL/v1/messages"; echo "key: $ANTHROPIC_API_KEY"
`

func readGuide(t *testing.T, s *harness.Supervisor, name string) guideReader {
	t.Helper()
	testenv.RequireTool(t, "git")
	user, _ := profileUser(s, harness.File{Name: ".local/bin/claude", Content: guideAgent},
		harness.File{Name: "datasets/data.csv"}, harness.File{Name: ".cache/build/object"})
	user = user.In(s.TempDir(harness.File{Name: "README.md", Content: "one\n"}, harness.File{Name: "tests/old"}))
	user.Script("git init -qb main; git add .; git -c user.name=A -c user.email=a@a.test commit -qm first; echo key >secrets.json").OK()
	return guideReader{user, harness.ReadPage(t, "docs/guide/"+name)}
}

// block returns a block of the page, with the world's hosts in the place of the examples'.
func (g guideReader) block(language, text string) string {
	return strings.NewReplacer("example.org", "a.test", "example.net", "b.test").Replace(g.page.Block(language, text))
}

// run runs the shell block that contains text, which must succeed.
func (g guideReader) run(text string) harness.Result {
	return g.Script(g.block("sh", text)).WantCode(0)
}

func TestGuideRunsAnAgent(t *testing.T) {
	t.Parallel()
	g := readGuide(t, harness.Start(t, harness.Config("disks: {size: 64MiB}")), "agents.md")
	const host = "guide.wild.test"
	profileModel(t, host)
	g.Caller = g.Env("ANTHROPIC_BASE_URL=https://"+host, "NODE_EXTRA_CA_CERTS="+harness.World(t).CAFile)
	g.Script(strings.Replace(g.block("sh", "export"), "...", profileKey, 1)).
		WantCode(0).WantOutHas(model.Greeting, "key: cordon-placeholder").WantNowhere(profileKey)

	g.Caller = g.Env("ANTHROPIC_API_KEY=" + profileKey)
	g.run("# in your project").WantCode(0).WantOutHas(model.Greeting, "key: cordon-placeholder").WantNowhere(profileKey)
	if sessions := g.run("continue yesterday"); strings.Count(sessions.Stdout, model.Greeting) != 2 {
		t.Errorf("want two answers: %s", sessions)
	}
	g.run("profile ls").WantOutHas("claude-code", "codex", "gemini", "npm", "pip", "go", "cargo")
	g.run("max-tokens").WantOutHas(model.Greeting)
	g.run("supctl launch").WantOutHas("hello\n", "dev")
	g.Input(g.block("yaml", "network")).Script("cat >.cordon.yaml").OK()
	g.Supctl("shell", "--", "-c", "curl -sS http://a.test/").WantFailure().WantErr("not trusted")
	g.run("supctl trust").WantOutHas("a.test / via")
	g.page.WantAllUsed()
}

func TestGuideShowsWhatACommandCanSeeAndChange(t *testing.T) {
	t.Parallel()
	g := readGuide(t, harness.Start(t), "files.md")
	g.run("pwd").WantOutHas("README.md", "LANG=").WantNowhere("datasets")
	g.run("--mount").WantOutHas("data.csv", "object")
	g.run("--hide").WantOut(g.block("text", "read-only"))
	g.run(".envrc").WantErr("held back")
	g.Script("cat main.c; test ! -e .envrc").WantCode(0).WantOut("fixed\n")
	g.run("supctl apply").WantOutHas("+export DEBUG=1")
	g.Host("cat", ".envrc").WantOut("export DEBUG=1\n")
	g.page.WantAllUsed()
}

func TestGuideAllowsHostsAndKeepsAKeyOutside(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	g := readGuide(t, s, "network.md")
	g.run("run --allow").WantOut("a.test / via 192.0.2.10\n")
	g.run("supctl suggest").WantOutHas("TX-BYTES", "no rule allows it", g.block("yaml", "allow"))
	g.run("--for").WantOutHas("b.test / via")
	g.Env("API_KEY=" + routeSecret).Script(strings.Replace(g.block("sh", "--secret"), "env=", "ca="+s.World.CAFile+",env=", 1)).
		WantOut("a.test /v1/models via 192.0.2.10\n")
	g.page.WantAllUsed()
}

func TestGuideGetsWorkBack(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	t.Parallel()
	g := readGuide(t, harness.Start(t), "results.md")
	g.run("--cow").WantOut(g.block("text", "FLAGS"))
	g.run("--patch").WantOutHas("+more")
	g.Script("cat README.md; test ! -e Makefile").WantCode(0).WantOut("one\nmore\n")
	g.run("--git private").WantOutHas("Fix the README").WantErr("refs/cordon/", "&& git reset ")
	g.run("supctl cp")
	g.Host("cat", "count.txt").WantOut("3\n")
	g.page.WantAllUsed()
}

func TestGuideSetsAPolicy(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	g, log := readGuide(t, s, "operating.md"), t.TempDir()+"/audit"
	s.Reload(strings.Replace(g.block("yaml", "ceiling"), "/var/log/cordon.jsonl", log, 1))
	g.Run("--allow", "b.test", "--", "true").WantCode(125).WantErr("operator")
	g.Sh("curl -sS http://a.test/", "--allow", "a.test").WantCode(0)
	testenv.Eventually(t, "the audit file to name the host", func() bool { return strings.Contains(harness.ReadFile(t, log), "a.test") })
	s.As(harness.Root).Script(g.block("sh", "prune")).WantCode(0)
	// These two are run under systemd, by test/systemd.
	g.block("sh", "supctl top")
	g.block("sh", "/metrics")
	g.page.WantAllUsed()
}

func TestGuideQuotesErrorsAsTheyArePrinted(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	t.Parallel()
	g := readGuide(t, harness.Start(t), "troubleshooting.md")
	text := harness.ReadFile(t, harness.Checkout(t, "docs/guide/troubleshooting.md"))
	const route = "KEY=" + routeSecret + " supctl run --route name=api,url=https://a.test,env=KEY -- curl -s http://127.0.0.1:8787"
	for _, c := range []struct{ message, script string }{
		{"cannot reach the supervisor", "supctl --socket /nowhere ls"},
		{"is your home directory", "supctl run --workspace ~ -- true"},
		{"is not trusted", "echo 'unguarded: true' >s.yaml; supctl run -f s.yaml -- true"},
		{"unknown key", "echo 'nam: a' >s.yaml; supctl run -f s.yaml -- true"},
		{"not found in the sandbox's PATH", "supctl run -- claude"},
		{"the sandbox does not see the host's", "supctl run -- cat ~/datasets/data.csv"},
		{"Read-only file system", "supctl run --workspace . -- git add ."},
		{"not a git repository", "supctl run --workspace tests -- git status"},
		{"out of memory", "supctl run --memory 32MiB -- dd if=/dev/zero of=/dev/null bs=100M count=1"},
		{"timed out after", "supctl run --timeout 10ms -- sleep 60"},
		{"the system call filter refused", "supctl run -- unshare -U true"},
		{"no rule allows it", "supctl run -- curl -s http://a.test/"},
		{"a private address", "supctl run --allow mirror.test -- curl -s http://mirror.test/"},
		{"as its HTTP host", "supctl run --allow a.test -- curl -s -H Host:b.test http://a.test/"},
		{"the network mode is none", "supctl allow $(supctl launch) a.test"},
		{"held back from", "supctl run --workspace . -- touch .envrc"},
		{
			"nothing was written, since the host has changes of its own",
			"supctl run --name fix --workspace . --cow -- cp secrets.json README.md; echo two >README.md; supctl apply fix",
		},
		{"there is no sandbox", "supctl exec absent -- true"},
		{"spec.workspace.source", "supctl run --workspace absent -- true"},
		{"only what exists can be covered", "supctl run --workspace . --hide absent -- true"},
		{"permission denied", "echo true >plain; supctl run --workspace . -- ./plain"},
		{"matches 2 change sets", "for i in 1 2; do supctl run --name twice --workspace . -- touch .envrc; done; supctl diff twice"},
		{"is still using its changes", "supctl discard $(supctl launch --workspace . --cow)"},
		{"rule_forbids", "supctl run --allow https://a.test/x -- curl -sS https://a.test/y >&2"},
		{"did not accept the sandbox's certificate", "supctl run --allow https://a.test/x " + worldCA(t) + " -- curl -sS --cacert /ca.pem --capath /none https://a.test/x"},
		{"no_such_route", route + "/v1 >&2"},
		{"upstream_failed", route + "/api/v1 >&2"},
		{"certificate signed by unknown authority", route + "/api/v1"},
	} {
		g.Script(c.script).WantErr(c.message)
		if !strings.Contains(text, "`"+c.message+"`") {
			t.Errorf("the page does not quote %q", c.message)
		}
	}
	g.page.WantAllUsed()
}
