//go:build sdk

package sdk

import (
	"debug/buildinfo"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// nodeProject returns Alice in a new project, with the package installed as the page says.
func nodeProject(t *testing.T, s *harness.Supervisor, page *harness.Page) (alice harness.Caller, dir string) {
	t.Helper()
	home, dir := s.TempDir(), s.TempDir()
	copyOut(t, ".cache/sdk/npm", filepath.Join(home, ".npm"))
	alice = s.In(dir).Env("HOME="+home, "CORDON="+build(t, page, "bin/*.tgz"),
		"npm_config_offline=true", "npm_config_audit=false", "npm_config_update_notifier=false",
		"npm_config_registry="+strings.TrimSpace(harness.ReadFile(t, filepath.Join(home, ".npm/registry"))))
	alice.Script(page.Block("sh", "npm install")).OK()
	copyOut(t, "sdk/typescript/test", filepath.Join(dir, "test"))
	harness.Check(t, os.Remove(filepath.Join(dir, "test/tsconfig.json")))
	return withFixtures(t, alice, home), dir
}

func TestTypeScript(t *testing.T) {
	t.Parallel()
	s, page := start(t), harness.ReadPage(t, "docs/typescript.md")
	alice, dir := nodeProject(t, s, page)

	t.Run("the page works as written", func(t *testing.T) {
		harness.WriteFile(t, harness.Alice, filepath.Join(dir, "first.mts"), page.Block("ts", "fetch.sh"))
		alice.T(t).Script(page.Block("sh", "first.mts")).WantOut(page.Block("text", "refused"))
		runsSecondExample(t, alice, page, filepath.Join(dir, "agent.mts"), page.Block("ts", "profiles"))
		runsKeptExample(t, alice, page, filepath.Join(dir, "kept.mts"), page.Block("ts", "saveSnapshot"))
		page.WantAllUsed()
		if left := s.T(t).List(); len(left) > 0 {
			t.Errorf("it left %v", left)
		}
		tools := harness.Checkout(t, "sdk/typescript/node_modules")
		alice.T(t).As(harness.Root).Host(tools+"/.bin/tsc", "--noEmit", "--strict", "--module", "nodenext", "--target", "esnext",
			"--typeRoots", tools+"/@types", "--types", "node", "first.mts", "agent.mts", "kept.mts").OK()
	})
	t.Run("the client", func(t *testing.T) {
		passes(t, alice.T(t), "npx tsx --test --test-reporter spec test/client.test.mts")
		passes(t, alice.T(t), "npx tsx --test --test-reporter spec test/agent.test.mts")
		passes(t, alice.T(t), "npx tsx --test --test-reporter spec test/kept.test.mts")
	})
	t.Run("a command and a tied sandbox outlast restarts", func(t *testing.T) {
		outlastsRestarts(t, alice, "node --import tsx test/restart.mts")
	})
	t.Run("an attached terminal outlasts a restart", func(t *testing.T) {
		terminalOutlastsARestart(t, alice, "node --import tsx test/terminal.mts")
	})
	t.Run("a client that is suspended or busy is waited for", func(t *testing.T) {
		isWaitedFor(t, alice, "node --import tsx test/busy.mts")
	})
	t.Run("the MCP server with the official client", func(t *testing.T) {
		alice, page := alice.T(t), harness.ReadPage(t, "docs/guide/sdks.md")
		version := harness.JSONMember(t, harness.JSONMember(t, harness.ReadFile(t, harness.Checkout(t, "sdk/typescript/package.json")),
			"devDependencies"), "@modelcontextprotocol/client")
		alice.Script("npm install @modelcontextprotocol/client@" + version).OK()
		alice.Script(page.Block("sh", "supctl mcp")).WantOut("").WantErr("serving MCP")
		harness.WriteFile(t, harness.Alice, filepath.Join(dir, ".mcp.json"), page.Block("json", "mcpServers"))
		passes(t, alice.Env("PAGE_RESULT="+page.Block("text", "refused")), "npx tsx --test --test-reporter spec test/mcp.test.mts")
		// TestPython runs these two.
		page.Block("python", "launch")
		page.Block("text", "False")
		page.WantAllUsed()
	})
}

func TestTheBuiltSupctlLeavesTheMCPServerToItsNeighbour(t *testing.T) {
	for name, want := range map[string]bool{"supctl": false, "supervisor": false, "supctl-mcp": true} {
		info, err := buildinfo.ReadFile(harness.Binary(t, name))
		harness.Check(t, err)
		if got := strings.Contains(info.String(), "modelcontextprotocol"); got != want {
			t.Errorf("%s links the MCP SDK: %v", name, got)
		}
	}
	s := harness.Start(t)
	alice := s.In(s.TempDir()).Env("SUPCTL=" + harness.Binary(t, "supctl"))
	alice.Script(`ln -s "$SUPCTL" link; ./link mcp`).WantCode(0).WantErr("serving MCP")
	alice.Script(`cp "$SUPCTL" alone; ./alone mcp`).WantCode(125).WantErr("supctl-mcp", "must be installed beside supctl")
	alice.Script(`ln -s alone supctl-mcp; ./alone mcp`).WantCode(125).WantErr("supctl-mcp is supctl under another name")
}
