//go:build upgrade

package upgrade

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// echoer prints and sends back each line that a.test sends it, and exits with 7 at "end".
const echoer = `
import socket, sys
s = socket.create_connection(('a.test', int(sys.argv[1])))
for line in s.makefile():
    print(line, end='', flush=True)
    s.sendall(line.encode())
    if line == 'end\n':
        sys.exit(7)
`

// connect starts echoer in box. say sends a line and waits for it to come back.
func connect(t *testing.T, box harness.Sandbox) (command string, say func(line string)) {
	listener, err := harness.World(t).Listen("tcp", world.ServerA+":0")
	harness.Check(t, err)
	defer listener.Close()
	defer time.AfterFunc(testenv.Patience, func() { _ = listener.Close() }).Stop()
	command = box.Supctl("exec", "--detach", "--", "/usr/bin/python3", "-c", echoer, fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)).OK()
	conn, err := listener.Accept()
	harness.Check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	replies := bufio.NewScanner(conn)
	return command, func(line string) {
		t.Helper()
		harness.Check(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
		_, err := fmt.Fprintln(conn, line)
		if err != nil || !replies.Scan() || replies.Text() != line {
			t.Fatalf("sent %q (%v) and got %q (%v)", line, err, replies.Text(), replies.Err())
		}
	}
}

func TestASandboxOfTheReleaseRunsOnWithItsCommandAndConnection(t *testing.T) {
	withEachSupctl(t, func(t *testing.T, s *harness.Supervisor, before, after harness.Caller) {
		t.Cleanup(s.World.Handle("api.wild.test", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = fmt.Fprintln(w, "has the key:", r.Header.Get("X-Api-Key") == "a-key-kept-outside")
		})))
		const useRoute = "curl -sS $CORDON_BROKER_URL/api/"
		box := before.Env("KEY=a-key-kept-outside").Launch("--name", "dev", "--env", "MODE=quiet", "--allow", "a.test", "--allow", "*.wild.test",
			"--route", "name=api,url=https://api.wild.test,header=x-api-key,env=KEY,ca="+s.World.CAFile)
		box.Sh("echo private >/tmp/f; " + useRoute).WantOut("has the key: true\n")
		box.Sh("curl -sS http://b.test/").WantCode(6)
		command, say := connect(t, box)
		say("before")
		events, sent := box.Events(), harness.HostCounters(box.Counters(), "a.test").GetTxBytes()

		s.End(syscall.SIGTERM)
		say("between")
		s.Upgrade()
		say("after")
		say("end")

		box = after.Sandbox("dev")
		if got := box.Supctl("attach", command).WantCode(7).Stdout; got != "before\nbetween\nafter\nend\n" {
			t.Errorf("the command's output is %q", got)
		}
		box.Sh("cat /tmp/f; echo $MODE $PWD").WantOut("private\nquiet /workspace\n")
		if got := box.Inspect().Isolation; got.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED {
			t.Errorf("the isolation report is %v", got)
		}
		if got := harness.HostCounters(box.Counters(), "a.test").GetTxBytes(); got <= sent {
			t.Errorf("%d bytes had been sent, and now %d", sent, got)
		}
		if got := box.Events(); len(got) <= len(events) || !proto.Equal(got[0], events[0]) {
			t.Errorf("the events were\n%v\nand are\n%v", events, got)
		}

		// First through the release's gateway, and then through its replacement.
		useNetwork := func(newName string) {
			box.Sh(useRoute).WantOut("has the key: true\n")
			box.Sh("curl -sS http://" + newName + "/").WantOut(newName + " / via 192.0.2.10\n")
			box.Sh("curl -sS http://b.test/").WantCode(6)
			box.Sh("curl -sS http://localhost:8080/").WantOut("host /\n")
		}
		local := &http.Server{Handler: harness.Says("host"), ReadHeaderTimeout: testenv.Patience}
		listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:8080")
		harness.Check(t, err)
		defer local.Close()
		go func() { _ = local.Serve(listener) }()
		box.Supctl("allow", "localhost:8080").OK()
		useNetwork("first.wild.test")
		box.Supctl("allow", "c.test").OK()
		box.Sh("curl -sS http://c.test/").WantOut("c.test / via 192.0.2.11\n")
		harness.Check(t, syscall.Kill(s.Helper(s.Sandbox(box.Inspect().Sandbox.GetId()), "gateway"), syscall.SIGKILL))
		box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_GATEWAY_DIED, "")
		useNetwork("second.wild.test")
		box.Teardown()
	})
}

func TestSandboxesOfTheReleaseGiveTheirWorkBackToThisOne(t *testing.T) {
	withEachSupctl(t, func(t *testing.T, s *harness.Supervisor, before, after harness.Caller) {
		edited, committed := repository(before), repository(before)
		editor := before.Launch("--workspace", edited, "--cow")
		editor.Sh(edit).OK()
		committer := before.Launch("--workspace", committed, "--git", "private")
		committer.Sh(commit).OK()
		imaged := before.Launch("--image", imageDirectory(t, before), "--root")
		imaged.Sh("echo changed >>/says").OK()

		s.Kill()
		s.Upgrade()

		wantEditApplies(after, editor.ID, edited)
		after.Sandbox(editor.ID).Sh("echo three >>a").OK()
		after.Sandbox(editor.ID).Teardown()
		after.Supctl("apply", editor.ID).OK()
		after.In(edited).Host("cat", "a").WantOut("one\ntwo\nthree\n")

		after.Sandbox(committer.ID).Supctl("inspect").WantOutHas("unguarded")
		after.Sandbox(committer.ID).Teardown()
		wantCommitArrived(after, committer.ID, committed)

		after.Supctl("images", "prune").OK()
		after.Sandbox(imaged.ID).Exec("cat", "/says").WantOut("stored\nchanged\n")
		after.Supctl("cp", imaged.ID+":/says", edited).OK()
		after.In(edited).Host("cat", "says").WantOut("stored\nchanged\n")
	})
}

func TestTheReleasesSupctlRunGoesOnAcrossTheUpgrade(t *testing.T) {
	s, released := startRelease(t)
	theirs, ours, err := os.Pipe()
	harness.Check(t, err)
	defer theirs.Close()
	defer ours.Close()
	run := released.Stdin(theirs).Background("run", "--", "sh", "-c", `echo before; read line; echo "$line"; exit 7`)
	run.AwaitOut("before")

	s.End(syscall.SIGTERM)
	s.Upgrade()
	_, err = ours.WriteString("after\n")
	harness.Check(t, err)

	if got := run.Wait().WantCode(7).Stdout; got != "before\nafter\n" {
		t.Errorf("its output is %q", got)
	}
	released.Sh("curl -sS http://a.test/", "--allow", "a.test").WantOut("a.test / via 192.0.2.10\n")
	if left := s.List(); len(left) > 0 {
		t.Errorf("the runs left %v", left)
	}
}
