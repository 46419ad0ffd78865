//go:build upgrade

package upgrade

import (
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestTheReleasesSandboxesComeToTrustACA(t *testing.T) {
	dir := releaseDir(harness.World(t))
	s := harness.Start(t, harness.Release(dir), harness.Survivable(), harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile))
	box := s.Sandbox(s.Using(dir).Launch("--allow", "b.test", "--workspace", s.TempDir()).ID)
	box.Sh("curl -sS https://b.test/").WantCode(60)
	s.End(syscall.SIGTERM)
	s.Upgrade()

	box.Supctl("allow", "GET https://a.test/**").OK()
	box.Sh("env -i curl -sS https://a.test/ && test -s /etc/chromium/policies/managed/*cordon*").WantCode(0).WantOutHas("a.test /")
	if report := box.Inspect().Isolation; report.GetMessage() != "" {
		t.Error(report.GetMessage())
	}
}
