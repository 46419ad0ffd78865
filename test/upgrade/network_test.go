//go:build upgrade

package upgrade

import (
	"path/filepath"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

func TestTheOperatorsPolicyReachesTheReleasesSandboxes(t *testing.T) {
	s, released := startRelease(t)
	socket := filepath.Join(s.TempDir(), "broker.sock")
	harness.ServeUnix(t, harness.Alice, socket, harness.Says("broker"))
	box := released.Launch("--allow", "https://a.test", "--allow", "*.wild.test", "--deny", "https://x.wild.test", "--broker", "unix:"+socket)
	closed := released.Launch()
	_, say := connect(t, box)
	s.End(syscall.SIGTERM)
	s.Upgrade()

	// Stored rules keep their meaning.
	box.Sh("curl -sS http://a.test/ http://y.wild.test/ $CORDON_BROKER_URL").WantOutHas("a.test", "y.wild.test", "broker")
	box.Sh("curl -sS http://x.wild.test/").WantCode(6)
	closed.Sh("curl -s http://"+world.ServerA+"; true", "--fail-on-denied").WantCode(123)

	s.Reload("network: {ceiling: {rules: [a.test]}}")
	box.Sh("curl -sS http://y.wild.test/").WantFailure().WantErr("the operator does not permit")
	say("still open")

	s.Reload("network: {ceiling: {brokers: []}, proxy: 'http://" + world.Spare + ":3128'}")
	box.Sh("curl -sS http://a.test/").WantFailure().WantErr("the proxy at " + world.Spare)
	box.Sh("curl -sS $CORDON_BROKER_URL").WantFailure().WantErr("the operator no longer permits it")
	box.Supctl("events").WantOutHas("of an earlier release")
}
