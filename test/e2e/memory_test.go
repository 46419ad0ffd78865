package e2e

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// pythonKernel runs the lines that it is sent on port 3000 in one process, and answers with the last one's value.
const pythonKernel = `
import http.server
scope = {}
class Kernel(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        *lines, last = self.rfile.read(int(self.headers["Content-Length"])).decode().split("\n")
        try:
            exec("\n".join(lines), scope)
            answer = eval(last, scope)
        except Exception as e:
            answer = repr(e)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(answer).encode())
    def log_message(self, *args): pass
http.server.HTTPServer(("127.0.0.1", 3000), Kernel).serve_forever()
`

// underGVisor returns the flags of a kept sandbox whose memory can be saved.
func underGVisor(t *testing.T, flags ...string) []string {
	t.Helper()
	harness.Runsc(t)
	return append([]string{"--isolation", "gvisor", "--keep", "--disk", "32MiB"}, flags...)
}

func detachIn(box harness.Sandbox, argv ...string) (id string) {
	return strings.TrimSpace(box.Supctl("exec", append([]string{"--detach", "--"}, argv...)...).OK())
}

func startKernel(box harness.Sandbox) (id string) {
	id = detachIn(box, "python3", "-c", pythonKernel)
	box.Sh("until curl -sd 1 127.0.0.1:3000; do sleep 0.05; done", "--timeout", "1m").OK()
	return id
}

func evaluate(box harness.Sandbox, code string) harness.Result {
	return box.Exec("curl", "-sS", "--data-binary", code, "127.0.0.1:3000")
}

func forkOnce(c harness.Caller, box harness.Sandbox, flags ...string) harness.Sandbox {
	return c.Sandbox(strings.TrimSpace(box.Supctl("fork", flags...).OK()))
}

func TestMemoryGoesOnInForksStartsAndLaunchesFromASnapshot(t *testing.T) {
	flags := underGVisor(t)
	s := harness.Start(t)
	before := s.Footprint()
	box := s.Launch(flags...)
	id := startKernel(box)
	evaluate(box, "x = 1; log = open('log', 'w', 1); gone = open('gone', 'w+', 1); gone.write('unnamed'); import os; os.remove('gone'); log.write('a\\n')\nx").WantOut("1")
	box.Sh("echo shared >/dev/shm/f; setsid sleep 600 >/dev/null 2>&1 &").OK()
	s.Supctl("snapshot", "save", box.ID, "warm").OK()
	forks := strings.Fields(box.Supctl("fork", "-n", "2").OK())
	evaluate(box, "x += 1; log.write('parent\\n')\nx").WantOut("2")

	copies := []harness.Sandbox{s.Sandbox(forks[0]), s.Sandbox(forks[1]), s.Launch("--from", "warm")}
	for n, copied := range copies {
		evaluate(copied, fmt.Sprintf("x += %d; log.write('copy %[1]d\\n'); gone.seek(0)\nx, gone.read()", 10+n)).WantOut(fmt.Sprintf("(%d, 'unnamed')", 11+n))
		copied.Sh("cat log /dev/shm/f; pgrep -c sleep; test $(uname -n) = $(cat /etc/hostname)").WantCode(0).WantOut(fmt.Sprintf("a\ncopy %d\nshared\n1\n", 10+n))
		copied.Supctl("ps").WantOutHas(id, "python3")
	}
	grandchild := forkOnce(s.Caller, copies[0])
	evaluate(grandchild, "x").WantOut("11")

	box.Supctl("stop").OK()
	if !box.Inspect().Sandbox.GetHasMemory() {
		t.Error("the stopped sandbox is not said to have memory")
	}
	ofStopped := forkOnce(s.Caller, box)
	evaluate(ofStopped, "x").WantOut("2")
	for _, other := range append(copies, grandchild, ofStopped) {
		other.Teardown()
	}
	s.AwaitFootprint(before)
	s.PowerOff()
	s.Restart()
	box.Supctl("start").OK()
	evaluate(box, "x += 1; log.write('again\\n')\nx").WantOut("3")
	box.Sh("cat log").WantOut("a\nparent\nagain\n")
	crashAndRestart(s)
	stopAndStart(box)
	evaluate(box, "x").WantOut("3")

	// Each call can do without the processes, and memory that has gone on is not used twice.
	s.Supctl("snapshot", "save", box.ID, "cold", "--files-only").OK()
	plain := []harness.Sandbox{forkOnce(s.Caller, box, "--files-only"), s.Launch("--from", "warm", "--files-only"), s.Launch("--from", "cold"), box}
	box.Supctl("stop", "--files-only").OK()
	box.Supctl("start").OK()
	for _, other := range plain {
		other.Sh("head -1 log; ! pgrep python3").WantOut("a\n")
	}
}

func TestMemoryOfASandboxThatIsRootGoesOn(t *testing.T) {
	flags := underGVisor(t, "--image", imageArchive(t, imageSaying(t, "")), "--root")
	s := harness.Start(t)
	box := s.Launch(flags...)
	id := strings.TrimSpace(box.Supctl("exec", "--detach", "--user", "1234", "--", "sh", "-c", `word=kept; until test -e /go; do sleep 0.05; done; echo $word $(id -u)`).OK())
	fork := forkOnce(s.Caller, box)
	stopAndStart(box)
	for _, copied := range []harness.Sandbox{fork, box} {
		copied.Sh(": >/go").OK()
		copied.Supctl("attach", id).WantOut("kept 1234\n")
	}
}

func TestMemoryCarriesCommandsWithoutLosingOrRepeatingAByte(t *testing.T) {
	flags := underGVisor(t)
	s := harness.Start(t)
	box := s.Launch(flags...)
	ended := detachIn(box, "sh", "-c", "echo early; exit 3")
	box.Supctl("wait", ended).WantCode(3)
	// It writes as fast as it can, and its last line says how many came before.
	counting := detachIn(box, "python3", "-uc", "import os\nn = 0\nwhile not os.path.exists('enough'):\n print('\\n'.join(map(str, range(n, n + 500)))); n += 500\nprint(n)")
	reading := strings.TrimSpace(box.Supctl("exec", "--detach", "--open-stdin", "--", "sh", "-c", "read a; echo got $a; read b; echo $a $b; cat").OK())
	shell := strings.TrimSpace(box.Supctl("exec", "--detach", "--open-stdin", "-t", "--", "sh", "-c", "read a; echo got $a; read b; echo $a $b $(stty size)").OK())
	send := func(to harness.Sandbox, id string, input *cordonv1.Input) {
		t.Helper()
		harness.Check(t, s.Client().Sandbox(to.ID).SendInput(t.Context(), id, input))
	}
	for _, id := range []string{reading, shell} {
		send(box, id, &cordonv1.Input{Input: &cordonv1.Input_Stdin{Stdin: []byte("one\n")}})
	}
	attached := box.Background("exec", "--", "sh", "-c", "echo waiting; until test -e enough; do sleep 0.05; done; echo done")
	attached.AwaitOut("waiting")

	fork := forkOnce(s.Caller, box)
	crashAndRestart(s)
	stopAndStart(fork)
	for _, copied := range []harness.Sandbox{fork, box} {
		if got := copied.Supctl("attach", ended).WantCode(3); got.Stdout != "early\n" {
			t.Errorf("the command that had ended: %v", got)
		}
		send(copied, shell, &cordonv1.Input{Input: &cordonv1.Input_Resize{Resize: &cordonv1.TerminalSize{Columns: 99, Rows: 33}}})
		for _, id := range []string{reading, shell} {
			send(copied, id, &cordonv1.Input{Input: &cordonv1.Input_Stdin{Stdin: []byte("two\n")}})
		}
		send(copied, reading, &cordonv1.Input{Input: &cordonv1.Input_StdinEnd{StdinEnd: &cordonv1.StdinEnd{}}})
		copied.Supctl("attach", reading).WantCode(0).WantOut("got one\none two\n")
		copied.Supctl("attach", shell).WantCode(0).WantOutHas("got one\r\n", "one two 33 99\r\n")

		copied.Sh(": >enough").OK()
		copied.Supctl("wait", counting).OK()
		wantWholeCount(t, s, copied, counting)
	}
	attached.Wait().WantCode(0).WantOut("waiting\ndone\n")
	// In the copy it has no caller, and is detached.
	commands, err := s.Client().Sandbox(fork.ID).Commands(t.Context())
	harness.Check(t, err)
	fork.Supctl("attach", commands[4].GetId()).WantCode(0).WantOut("waiting\ndone\n")
}

func TestMemoryCarriesHowMuchOutputWasSent(t *testing.T) {
	flags := underGVisor(t)
	s := harness.Start(t)
	box := s.Launch(flags...)
	id := detachIn(box, "sh", "-c", "echo before; echo no >&2")
	box.Supctl("attach", id).WantOut("before\n")
	fork := forkOnce(s.Caller, box)
	stopAndStart(box)
	for _, copied := range []harness.Sandbox{fork, box} {
		commands, err := s.Client().Sandbox(copied.ID).Commands(t.Context())
		harness.Check(t, err)
		if c := commands[0]; c.GetStdoutOffset() != 7 || c.GetStderrOffset() != 3 {
			t.Errorf("%s has %v", copied.ID, c)
		}
	}
}

// wantWholeCount checks that a command has written each number once, up to that of its last line. Only the end of
// its output is kept, so the stream's length stands for the rest.
func wantWholeCount(t *testing.T, s *harness.Supervisor, box harness.Sandbox, id string) {
	t.Helper()
	stream, err := s.Stub().Attach(t.Context())
	harness.Check(t, err)
	harness.Check(t, stream.Send(&cordonv1.AttachRequest{Request: &cordonv1.AttachRequest_Start{Start: &cordonv1.AttachStart{Sandbox: box.ID, CommandId: id}}}))
	var tail, whole []byte
	var length uint64
	for resp, err := stream.Recv(); resp.GetResult() == nil; resp, err = stream.Recv() {
		if harness.Check(t, err); resp.GetStdout() != nil {
			tail, length = append(tail, resp.GetStdout().GetData()...), resp.GetStdout().GetOffset()+uint64(len(resp.GetStdout().GetData()))
		}
	}
	last, err := strconv.Atoi(string(bytes.TrimSpace(tail[bytes.LastIndexByte(tail[:len(tail)-1], '\n'):])))
	harness.Check(t, err)
	for n := range last + 1 {
		whole = append(strconv.AppendInt(whole, int64(n), 10), '\n')
	}
	if length != uint64(len(whole)) || !bytes.HasSuffix(whole, tail) {
		t.Errorf("counting to %d takes %d bytes, and %s has had %d, or other ones", last, len(whole), box.ID, length)
	}
}

func TestMemoryKeepsItsAddressesPlaceholdersAndAuthorityAndHasNoSecret(t *testing.T) {
	up := routeServe(t, nil)
	flags := underGVisor(t, up.secret(), "--allow", "a.test", "--allow", "b.test")
	s, user := startTrusting(t)
	box := user.Launch(flags...)
	startKernel(box)
	// The process takes its addresses, its placeholder and its roots once, and looks none up again.
	evaluate(box, `import os, socket, ssl
known = {name: socket.gethostbyname(name) for name in ["b.test", "`+up.host+`", "a.test"]}
token, roots = os.environ["TOKEN"], ssl.create_default_context()
def get(name, tls):
    with socket.create_connection((known[name], 443 if tls else 80)) as plain:
        conn = roots.wrap_socket(plain, server_hostname=name) if tls else plain
        conn.sendall(f"GET / HTTP/1.1\r\nHost: {name}\r\nAuthorization: Bearer {token}\r\nConnection: close\r\n\r\n".encode())
        return conn.makefile().read()
get("b.test", False)`).WantOutHas("b.test / via")
	authority := box.Sh("cat /run/cordon/trust/ca.pem").OK()
	user.Supctl("snapshot", "save", box.ID, "warm").OK()
	box.Supctl("stop").OK()
	wantNoSecretIn(t, s.StateDir, authority)
	s.PowerOff()
	s.Restart()
	copies := []harness.Sandbox{forkOnce(user, box), user.Launch(append(flags, "--from", "warm")...), box}
	box.Supctl("start").OK()
	crashAndRestart(s)
	for _, copied := range copies {
		evaluate(copied, `get("a.test", False)`).WantOutHas("a.test / via")
		evaluate(copied, `get("`+up.host+`", True)`).WantOutHas(up.host + " / via")
		up.wantLast("Authorization", "Bearer "+realToken)
		copied.Sh("curl -sS " + withToken + up.url("/new")).WantOutHas("/new")
		up.wantLast("Authorization", "Bearer "+realToken)
		counters := copied.Counters()
		if own, earlier := harness.HostCounters(counters, "a.test"), harness.HostCounters(counters, "b.test"); own.GetRxBytes() == 0 || (earlier.GetRxBytes() > 0) != (copied.ID == box.ID) {
			t.Errorf("%s has counted %v", copied.ID, counters)
		}
	}
}

// wantNoSecretIn searches all that is stored for the real token, and the records for the key of an authority, in the forms that JSON would give it.
func wantNoSecretIn(t *testing.T, stateDir, certificatePEM string) {
	t.Helper()
	block, _ := pem.Decode([]byte(certificatePEM))
	certificate, err := x509.ParseCertificate(block.Bytes)
	harness.Check(t, err)
	isKey := func(raw []byte) bool {
		key, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), raw)
		return err == nil && key.PublicKey.Equal(certificate.PublicKey)
	}
	sawPlaceholder, sawSealed := false, false
	harness.Check(t, filepath.WalkDir(stateDir+"/kept/v1", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || entry.Name() == "program" || !strings.Contains(name, "/memory/") {
			return err
		}
		content := harness.ReadFile(t, name)
		if strings.Contains(content, realToken) || strings.Contains(content, base64.StdEncoding.EncodeToString([]byte(realToken))) {
			t.Errorf("%s has the token", name)
		}
		if entry.Name() != "record.json" {
			sawPlaceholder = sawPlaceholder || strings.Contains(content, "TOKEN=ghp_")
			return nil
		}
		for _, word := range regexp.MustCompile(`[A-Za-z0-9+/]{43,}=*`).FindAllString(content, -1) {
			raw, _ := base64.StdEncoding.DecodeString(word)
			for at := 0; at+32 <= len(raw) && len(raw) < 256; at++ {
				if isKey(raw[at : at+32]) {
					t.Errorf("%s has the authority's key", name)
				}
			}
		}
		sawSealed = sawSealed || strings.Contains(content, `"sealed_key"`)
		return nil
	}))
	if !sawPlaceholder || !sawSealed {
		t.Errorf("the search saw the processes' memory: %v, and a sealed key: %v", sawPlaceholder, sawSealed)
	}
}

// changedCopy returns the path of a program that differs from another in a byte that nothing reads.
func changedCopy(t *testing.T, program string) string {
	t.Helper()
	copied := filepath.Join(harness.TempDir(t, harness.Root), filepath.Base(program))
	harness.Check(t, os.WriteFile(copied, []byte(harness.ReadFile(t, program)+"\n"), 0o755))
	return copied
}

func TestMemoryThatCannotGoOnIsRefusedAndItsFilesAreOffered(t *testing.T) {
	flags := underGVisor(t)
	s := harness.Start(t, harness.Release(filepath.Dir(changedCopy(t, harness.Binary(t, "supervisor")))))
	box := s.Launch(flags...)
	startKernel(box)
	evaluate(box, "x = open('f', 'w').write('file')\nx").WantOut("4")
	s.Supctl("snapshot", "save", box.ID, "warm").OK()
	box.Supctl("stop").OK()
	s.Supctl("launch", "--from", "warm", "--isolation", "native").WantCode(125).WantErr("only gVisor", "--files-only")
	s.Supctl("launch", "--from", "warm", "--mount", s.TempDir()+":/extra").WantCode(125).WantErr(`"/extra"`, "--files-only")

	// Cordon's own upgrade is no obstacle.
	s.Upgrade()
	upgraded := forkOnce(s.Caller, box)
	evaluate(forkOnce(s.Caller, upgraded), "x").WantOut("4")

	s.Reload(fmt.Sprintf("gvisor: {runsc: %s}", harness.ChangedRunsc(t, "gvisor-bin/gvisor_sentry", func(program string) string { return program + "\n" })))
	box.Supctl("start").WantCode(125).WantErr("runsc has changed", "supctl start "+box.ID+" --files-only")
	box.Supctl("fork").WantCode(125).WantErr("runsc has changed", "--files-only")
	s.Supctl("launch", "--from", "warm").WantCode(125).WantErr("runsc has changed", "--files-only")
	s.Sh("cat f", "--from", "warm", "--files-only").WantOut("file")

	// A start that fails leaves the memory for one that works.
	s.Reload(fmt.Sprintf("gvisor: {runsc: %s}", harness.Runsc(t)))
	box.Supctl("start").OK()
	evaluate(box, "x").WantOut("4")
	box.Supctl("stop").OK()
	box.Supctl("start", "--files-only").OK()
	box.Sh("cat f; ! pgrep python3").WantOut("file")
}

func TestMemoryCountsAgainstItsOwnersRoom(t *testing.T) {
	flags := underGVisor(t)
	s := harness.Start(t, harness.Config("disks: {max_size_per_caller: 128MiB}"))
	box := s.Launch(flags...)
	startKernel(box)
	evaluate(box, "import os; x = os.urandom(56 << 20)\nlen(x) >> 20").WantOut("56")
	s.Supctl("snapshot", "save", box.ID, "first").OK()
	s.Supctl("snapshot", "ls").WantOutHas("yes")
	s.Supctl("snapshot", "save", box.ID, "second").WantCode(125).WantErr("no room for the memory")
	box.Supctl("stop").WantCode(125).WantErr("runs on", "no room", "--files-only")
	sandbox := s.Client().Sandbox(box.ID)
	setLifetime := func(to *cordonv1.Lifetime) {
		_, err := sandbox.Update(t.Context(), &cordonv1.UpdateSandboxRequest{Lifetime: to})
		harness.Check(t, err)
	}
	setLifetime(&cordonv1.Lifetime{EndTime: timestamppb.Now(), EndAction: cordonv1.EndAction_END_ACTION_SUSPEND})
	awaitState(t, s.Caller, box, cordonv1.SandboxState_SANDBOX_STATE_PAUSED)
	setLifetime(&cordonv1.Lifetime{})
	box.Supctl("resume").OK()
	evaluate(box, "len(x) >> 20").WantOut("56")
	s.Supctl("snapshot", "rm", "first").OK()
	stopAndStart(box)
	evaluate(box, "len(x) >> 20").WantOut("56")
	if left, _ := filepath.Glob(s.StateDir + "/kept/v1/*/*/memory*"); len(left) > 0 {
		t.Errorf("%q is left", left)
	}
}

func TestMemoryIsSavedOfAPausedSandboxAtAnEndTimeAndDespiteACrash(t *testing.T) {
	flags := underGVisor(t)
	s := harness.Start(t)
	box := s.Launch(flags...)
	startKernel(box)
	evaluate(box, "import os; x = os.urandom(64 << 20)\nlen(x) >> 20").WantOut("64")
	box.Supctl("pause").OK()
	crashAndRestart(s)
	evaluate(forkOnce(s.Caller, box), "len(x) >> 20").WantOut("64")
	awaitState(t, s.Caller, box, cordonv1.SandboxState_SANDBOX_STATE_PAUSED)
	box.Supctl("resume").OK()
	// Both need gVisor to change the processes' mappings, which the host's freezer would have broken.
	evaluate(box, "y = bytes(8 << 20) + b'1'\nlen(y) >> 20").WantOut("8")

	// Wherever the kill strikes, the parent runs on under the next supervisor.
	saving := s.Env("CORDON_RECONNECT=0").Background("snapshot", "save", box.ID, "cut")
	testenv.Eventually(t, "the checkpoint to begin", func() bool {
		written, _ := filepath.Glob(s.StateDir + "/kept/v1/*/*/memory*/image/pages.img")
		return len(written) > 0
	})
	crashAndRestart(s)
	saving.Wait()
	evaluate(box, "len(x) >> 20").WantOut("64")

	sandbox := s.Client().Sandbox(box.ID)
	_, err := sandbox.Update(t.Context(), &cordonv1.UpdateSandboxRequest{Lifetime: &cordonv1.Lifetime{
		EndTime: timestamppb.New(time.Now().Add(time.Second)), EndAction: cordonv1.EndAction_END_ACTION_SUSPEND,
	}})
	harness.Check(t, err)
	awaitState(t, s.Caller, box, stopped)
	_, err = sandbox.Start(t.Context(), &cordonv1.StartSandboxRequest{Lifetime: &cordonv1.Lifetime{}})
	harness.Check(t, err)
	evaluate(box, "len(x) >> 20").WantOut("64")
}

func TestAWorkloadCanNeitherReachNorEndTheGuest(t *testing.T) {
	flags := underGVisor(t)
	box := harness.Start(t).Launch(flags...)
	// Each of these works on a process of its own.
	const try = `for do in "kill -CONT $p" "ls /proc/$p/fd" "readlink /proc/$p/fd/0"; do if $do >/dev/null 2>&1; then echo works; else echo fails; fi; done`
	box.Sh("sleep 600 & p=$!; " + try).WantOut(strings.Repeat("works\n", 3))
	box.Sh("p=1; " + try).WantOut(strings.Repeat("fails\n", 3))
	box.Sh("kill -KILL -1; ls -l /proc/self/fd/ | grep -c socket; true").WantOut("0\n")
}

func TestTheGuestEnforcesTheLimitsAndTheSandboxRunsOn(t *testing.T) {
	flags := underGVisor(t, "--memory", "256MiB", "--pids", "16")
	box := harness.Start(t).Launch(flags...)
	// The larger lies between the guest's limit and the host's, so no race decides which of them acts.
	box.Exec("python3", "-c", "x = b'1' * (100 << 20)").OK()
	box.Exec("python3", "-c", "import time; x = b'1' * (245 << 20); time.sleep(600)").WantCode(137).WantErr("out of memory")
	box.Sh("for n in $(seq 32); do sleep 600 & done").WantFailure().WantErr("limit of 16 processes")
	testenv.Eventually(t, "another command runs", func() bool { return box.Exec("true").Code == 0 })
}

func TestMemoryIsNotSavedWithANetworkThatGVisorCannotRestore(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch(underGVisor(t, "--image", imageDirectory(t, s.User, imageBase(t)...), "--root")...)
	inNamespace := func(setUp string) (id string) {
		id = detachIn(box, "busybox", "unshare", "-n", "sh", "-ec", setUp+"; touch /ready; exec sleep 1000")
		box.Sh("until rm /ready; do sleep 0.05; done", "--timeout", "1m").OK()
		return id
	}
	wantRefused := func() {
		t.Helper()
		box.Supctl("stop").WantCode(125).WantErr("runs on", "a network of its own making", "--files-only")
		box.Supctl("fork").WantCode(125).WantErr("a network of its own making", "--files-only")
		box.Supctl("pause").OK()
		s.Supctl("snapshot", "save", box.ID, "warm").WantCode(125).WantErr("a network of its own making", "--files-only")
		box.Supctl("resume").OK()
	}
	wantSaved := func() {
		t.Helper()
		box.Supctl("stop").OK()
		box.Supctl("start").OK()
	}
	// Chromium's sandbox makes a namespace with nothing in it.
	inNamespace("true")
	wantSaved()
	id := inNamespace("busybox ip link set lo up")
	wantRefused()
	box.Supctl("kill", id).OK()
	box.Supctl("wait", id)
	wantSaved()
	box.Sh("busybox ip address add 192.0.0.9/32 dev lo").OK()
	wantRefused()
	box.Supctl("stop", "--files-only").OK()
}

func TestFilesFromUnderGVisorStayUnderItUnlessTheSpecSaysOtherwise(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch(underGVisor(t)...)
	s.Supctl("snapshot", "save", box.ID, "warm").OK()
	s.Supctl("snapshot", "save", box.ID, "cold", "--files-only").OK()
	for _, flags := range [][]string{{"--from", "warm", "--files-only"}, {"--from", "cold", "--workspace", s.TempDir()}} {
		wantKernel(t, s.Launch(flags...), cordonv1.IsolationMode_ISOLATION_MODE_GVISOR)
	}
	wantKernel(t, s.Launch("--from", "cold", "--isolation", "native"), cordonv1.IsolationMode_ISOLATION_MODE_NATIVE)
}

func TestMemoryGoesOnWithANetworkOrWithout(t *testing.T) {
	s := harness.Start(t)
	const fetch = "import urllib.request\nurllib.request.urlopen('http://a.test/').read()"
	closed := s.Launch(underGVisor(t)...)
	startKernel(closed)
	s.Supctl("snapshot", "save", closed.ID, "closed").OK()
	open := s.Launch("--from", "closed", "--disk", "32MiB", "--allow", "a.test")
	evaluate(open, fetch).WantOutHas("a.test / via")
	s.Supctl("snapshot", "save", open.ID, "open").OK()
	evaluate(s.Launch("--from", "open"), fetch).WantOutHas("URLError")
}

func TestAForkNamesTheOpenFileThatItLacks(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir()
	box := s.Launch(underGVisor(t, "--workspace", dir)...)
	startKernel(box)
	evaluate(box, "log = open('server.log', 'w')\n1").WantOut("1")
	box.Supctl("fork").WantCode(125).WantErr("a process has "+dir+"/server.log open", "--files-only")
}
