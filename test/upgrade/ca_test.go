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
	// The release's gateway would have dropped the path, and opened the whole host.
	box.Supctl("allow", "http://c.test/open").OK()
	box.Sh("curl -sS -X POST https://a.test/; curl -sS http://c.test/shut http://c.test/open").WantOutHas("POST / on a.test:443", "GET /shut on c.test:80", "c.test /open via")
	if report := box.Inspect().Isolation; report.GetMessage() != "" {
		t.Error(report.GetMessage())
	}
}
