package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestBrokerPagesExamplesWork(t *testing.T) {
	s, page := harness.Start(t), harness.ReadPage(t, "docs/broker.md")
	routeCaller(s).Script(strings.Replace(page.Block("sh", "supctl run"), "env=KEY", "env=KEY,ca="+s.World.CAFile, 1)).
		WantOut("a.test /v1/models via 192.0.2.10\n")

	dir := s.TempDir(harness.File{Name: "spec.yaml", Content: page.Block("yaml", "git-token")}, harness.File{Name: "git-token", Content: "token\n"})
	box := routeCaller(s).Launch("-f", filepath.Join(dir, "spec.yaml"), "--route", "name=git,ca="+s.World.CAFile)
	box.Sh("curl -sS $CORDON_BROKER_URL/git/app.git/info/refs").WantOut("b.test /team/app.git/info/refs via 192.0.2.10\n")
	box.Sh(routeStatus("$CORDON_BROKER_URL/git/app.git/git-receive-pack")).WantOut("403")

	key := filepath.Join(t.TempDir(), "model.key")
	harness.Check(t, os.WriteFile(key, []byte(routeSecret), 0o600))
	s.Reload(strings.Replace(page.Block("yaml", "team-model"), "/etc/cordon/model.key", key, 1))
	s.Launch("--route", "name=model,operator=team-model").Supctl("counters").WantOutHas("5000000")
	page.WantAllUsed()
}
