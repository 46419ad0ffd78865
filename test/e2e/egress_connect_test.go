package e2e

import (
	"net"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestAWaitForAServiceEndsOnlyOnceItListens(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // Its loopback completes a handshake before the guest hears of it.
	testenv.RequireTool(t, "nc")
	s := harness.Start(t)
	box := s.Launch("--allow", "a.test", "--allow", "localhost:5432")
	const probe = "for host in a.test localhost; do nc -z $host 5432; echo $?; done"
	box.Sh(probe, "--fail-on-denied").WantCode(0).WantOut("1\n1\n")

	remote, err := s.World.Listen("tcp", world.ServerA+":5432")
	harness.Check(t, err)
	defer remote.Close()
	box.Sh(probe).WantOut("0\n1\n")
	local, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:5432")
	harness.Check(t, err)
	defer local.Close()
	box.Sh(probe).WantOut("0\n0\n")
}

func TestWithoutRawSocketsAConnectSucceedsAndIsThenReset(t *testing.T) {
	testenv.RequireTool(t, "curl")
	s := harness.Start(t, harness.Wrapper(testenv.RequireTool(t, "setpriv"), "--bounding-set", "-net_raw"))
	s.Supctl("doctor").WantOutHas("CAP_NET_RAW")
	box := s.Launch("--explain", "--allow", "a.test", "--allow", "localhost:5432")
	box.Sh("curl -sS http://a.test/").WantOut("a.test / via 192.0.2.10\n")
	box.Sh("curl -sS http://" + world.ServerC).WantCode(7)
	box.Sh("curl -sS http://a.test:9/ http://localhost:5432/").WantFailure()
	box.Supctl("events").WantOutHas("cannot reach a.test:9", "cannot reach localhost:5432")
}
