package e2e

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// openConnection connects to host, and returns a check that the connection still works.
func (b egressBox) openConnection(host string) (wantOpen func()) {
	b.t.Helper()
	server := egressListen(b.t)
	client, _ := b.converse(`say(socket.create_connection((sys.argv[1], int(sys.argv[2]))).recv(9).decode())`, host, server.port)
	conn := server.next()
	return func() {
		b.t.Helper()
		_, err := io.WriteString(conn, "open")
		harness.Check(b.t, err)
		client.Wait().WantOut("open\n")
	}
}

// egressEachWay runs a test with each way for a new config to take effect.
func egressEachWay(t *testing.T, test func(t *testing.T, s *harness.Supervisor, apply func(config string))) {
	t.Run("reload", func(t *testing.T) {
		s := harness.Start(t)
		test(t, s, s.Reload)
	})
	t.Run("restart", func(t *testing.T) {
		s := harness.Start(t, harness.Survivable(), harness.Config("{}"))
		test(t, s, func(config string) {
			harness.Check(t, os.WriteFile(s.ConfigFile, []byte(config), 0o644))
			s.Kill()
			s.Restart()
		})
	})
}

// egressEndless starts a reply and never ends it.
func egressEndless(w http.ResponseWriter, r *http.Request) {
	_, _ = io.WriteString(w, "begun\n")
	if strings.HasSuffix(r.URL.Path, "/endless") {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}
}

func TestEgressLoweredCeilingCutsRunningSandboxes(t *testing.T) {
	egressEachWay(t, func(t *testing.T, s *harness.Supervisor, apply func(string)) {
		port := egressServeOnHost(t, "127.0.0.1")
		box := egressLaunch(t, s.Caller, "--allow", "a.test", "--allow", "b.test", "--allow", "c.test", "--allow", "*.wild.test",
			"--allow", world.ServerC, "--allow", "localhost:"+port, "--allow", "mirror.test", "--allow-private", world.ServerPrivate)
		box.Supctl("allow", "v6.test", "--for", "1h").OK()
		public := egressLaunch(t, s.Caller, "--network", "public")
		all := []string{"http://a.test/", "http://c.test/", "http://y.wild.test/", "http://v6.test/", "http://" + world.ServerC, "http://mirror.test/", "http://localhost:" + port}
		box.reaches(all...)
		wantCut, wantPublicCut, wantOpen := box.holdConnection("a.test"), public.holdConnection("a.test"), box.openConnection("b.test")

		apply(`network: {ceiling: {rules: [b.test, "c.test:443", x.wild.test, mirror.test], private: []}}`)
		wantCut()
		wantPublicCut()
		wantOpen()
		egressEqualList(t, "rules", box.allowed(), "b.test", "c.test:443", "x.wild.test", "mirror.test")
		for _, b := range []egressBox{box, public} {
			b.reaches("http://b.test/", "https://c.test/", "http://x.wild.test/")
			for _, host := range []string{"a.test", "c.test", "y.wild.test", "v6.test", world.ServerC} {
				b.refuses(host, egressOperator, "http://"+host)
			}
		}
		box.refuses("mirror.test", egressGuard, "http://mirror.test/")
		box.Exec(egressCurl("http://localhost:" + port)...).WantCode(7)
		box.Supctl("events").WantOutHas("the rule a.test exceeds what the operator permits")
		egressEqual(t, "the mode", public.Inspect().Sandbox.GetPolicy().GetMode(), cordonv1.NetworkMode_NETWORK_MODE_ALLOWLIST)
		public.Supctl("allow", "b.test:80").OK()

		apply(`network: {floor: [b.test], ceiling: {modes: [none]}}`)
		box.refuses("b.test", egressOperator, "http://b.test/")

		apply("{}")
		box.reaches(all...)
		public.reaches("http://a.test/")
	})
}

func TestEgressLoweredCeilingCutsAnApprovedConnection(t *testing.T) {
	egressEachWay(t, func(t *testing.T, s *harness.Supervisor, apply func(string)) {
		box := egressLaunch(t, s.Caller, "--ask")
		stream := func(host string) *harness.Process {
			t.Cleanup(s.World.Handle(host, http.HandlerFunc(egressEndless)))
			p := box.Background("exec", append([]string{"--"}, egressCurl("-N", "http://"+host+"/endless")...)...)
			box.AwaitEvent(egressAsked, host)
			box.Supctl("approve", host).OK()
			p.AwaitOut("begun")
			return p
		}
		cut, kept := stream("cut.wild.test"), stream("kept.wild.test")
		apply("network: {ceiling: {rules: [kept.wild.test]}}")
		cut.Wait().WantCode(56)
		box.refuses("cut.wild.test", egressOperator, "http://cut.wild.test/")
		egressEqual(t, "the permitted connection ended", kept.Ended(), false)
		box.Teardown()
		kept.Wait()
	})
}

func TestEgressLoweredCeilingCutsRoutesAndBrokers(t *testing.T) {
	egressEachWay(t, func(t *testing.T, s *harness.Supervisor, apply func(string)) {
		testenv.RequireTool(t, "/usr/bin/curl")
		up, socket := routeServe(t, http.HandlerFunc(egressEndless)), filepath.Join(s.TempDir(), "broker.sock")
		harness.ServeUnix(t, harness.Alice, socket, http.HandlerFunc(egressEndless))
		boxes := []harness.Sandbox{routeCaller(s).Launch(up.flags()...), s.Launch("--broker", "unix:"+socket), s.Launch("--broker", up.host+":80")}
		t.Cleanup(s.World.Handle("127.0.0.1", http.HandlerFunc(egressEndless)))
		var streams []*harness.Process
		for _, box := range boxes {
			streams = append(streams, box.Background("exec", "--", "curl", "-sSN", routeURL+"/endless"))
			streams[len(streams)-1].AwaitOut("begun")
		}

		apply("network: {ceiling: {rules: [b.test], brokers: []}}")
		for i, box := range boxes {
			streams[i].Wait().WantFailure()
			box.Sh("curl -fsS " + routeURL).WantFailure().WantErr("the operator")
		}
		apply("{}")
		for _, box := range boxes {
			box.Sh("curl -fsS " + routeURL).WantOut("begun\n")
		}
	})
}
