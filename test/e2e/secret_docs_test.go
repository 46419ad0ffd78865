package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestSecretsPagesExamplesWork(t *testing.T) {
	s, user := startTrusting(t)
	page, a, b := harness.ReadPage(t, "docs/secrets.md"), routeUpstream{t, s.World, "a.test"}, routeUpstream{t, s.World, "b.test"}
	user.Script(page.Block("sh", "supctl run")).WantOut("a.test /user via 192.0.2.10\n")
	a.wantLast("Authorization", "Bearer "+realToken)

	home := s.TempDir(harness.File{Name: "spec.yaml", Content: page.Block("yaml", "metrics")}, harness.File{Name: "metrics-key", Content: "key\n"},
		harness.File{Name: "login.yaml", Content: page.Block("yaml", "token_url")},
		harness.File{Name: ".tool/auth.json", Content: `{"oauth":{"access":"real-access","refresh":"real-refresh","expires":1}}`})
	user.Sh("curl -fsS https://b.test/ "+withToken+"https://a.test/repos/acme/x", "-f", filepath.Join(home, "spec.yaml")).WantCode(0)
	b.wantLast("X-Api-Key", "key")

	copied := user.Env("HOME="+home).Sh("cat ~/.tool/auth.json", "-f", filepath.Join(home, "login.yaml")).WantNowhere("real-").OK()
	if !strings.Contains(copied, `"refresh"`) {
		t.Errorf("the copy is %s", copied)
	}
	user.Env("NEW_TOKEN=new").Script(page.Block("sh", "supctl rotate")).WantOutHas("TOKEN")
	s.Sandbox("dev").Sh("curl -sS " + withToken + "https://b.test/").OK()
	b.wantLast("Authorization", "Bearer new")
	rules, c := s.TempDir(harness.File{Name: "spec.yaml", Content: page.Block("yaml", "tracing")}), routeServe(t, nil)
	user.Sh("curl -sS "+c.url("/"), "-f", filepath.Join(rules, "spec.yaml")).WantCode(0)
	c.wantLast("X-Team", "docs")
	page.WantAllUsed()
}
