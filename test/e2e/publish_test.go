package e2e

import (
	"net"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestRunPublishesServersOnEitherLoopbackAddress(t *testing.T) {
	testenv.RequireTool(t, "curl")
	testenv.RequireTool(t, "python3")
	s := harness.Start(t)
	dir := s.TempDir()
	harness.WriteFile(t, s.User, filepath.Join(dir, "page"), "hello\n")
	harness.WriteFile(t, s.User, filepath.Join(dir, "spec.yaml"), "publish: ['0:3006']\n")
	run := s.In(dir).Background("run", "--workspace", dir, "-f", "spec.yaml", "--trust", "-p", "0:3004", "--name", "box", "--", "sh", "-c",
		"python3 -um http.server -b 127.0.0.1 3004 & python3 -um http.server -b ::1 3006 & until [ -e stop ]; do sleep 0.1; done")
	run.AwaitOut("port 3004")
	run.AwaitOut("port 3006")
	published := regexp.MustCompile(`is published at (127\.0\.0\.1:\d+)`).FindAllStringSubmatch(run.Stderr(), -1)
	if len(published) != 2 {
		t.Fatalf("published %q in %s", published, run.Stderr())
	}
	for _, address := range published {
		s.Host("curl", "-s", "http://"+address[1]+"/page").WantOut("hello\n")
	}
	s.Sandbox("box").Exec("touch", "stop").OK()
	run.Wait().WantCode(0)
	s.Host("curl", "-s", "http://"+published[0][1]+"/page").WantCode(7)
	s.In(dir).Supctl("launch", "-f", "spec.yaml", "--trust").WantCode(125).WantErr("publish")
}

func TestAPublishedPortThatIsTakenFailsBeforeAnythingRuns(t *testing.T) {
	s := harness.Start(t)
	taken, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	harness.Check(t, err)
	publish := taken.Addr().String() + ":3000"
	s.Sh("echo ran", "-p", publish).WantCode(125).WantNowhere("ran\n").WantErr("cannot publish "+publish, "address already in use")
	if all := s.List("--all"); len(all) > 0 {
		t.Errorf("a sandbox was launched: %v", all)
	}
	harness.Check(t, taken.Close())
	s.Sh("echo ran", "-p", publish).WantOut("ran\n")
	s.Sh("echo ran", "-p", "fix the bug").WantCode(125).WantErr("[ADDR:]LOCAL:PORT", "after --")
}
