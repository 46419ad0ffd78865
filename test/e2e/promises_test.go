package e2e

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestPromiseFailClosed(t *testing.T) {
	setpriv := testenv.RequireTool(t, "setpriv")
	s := harness.Start(t)
	project := s.TempDir()
	marker := filepath.Join(project, "ran")
	leaveMarker := func(s *harness.Supervisor, flags ...string) harness.Result {
		return s.Sh("touch /workspace/ran", append(flags, "--workspace", project, "--allow", "a.test")...)
	}
	leaveMarker(s).OK()
	harness.Check(t, os.Remove(marker))

	// This fails in the last steps, when cgroups, init and the network all exist.
	before := s.Footprint()
	leaveMarker(s, "--mount", s.TempDir()+":/usr/no-such-place").WantCode(125).WantErr("/usr/no-such-place")
	s.AwaitFootprint(before)

	// Without the first there is no firewall; without the second, the workload's
	// bounding set cannot be emptied.
	for _, capability := range []string{"net_admin", "setpcap"} {
		weak := harness.Start(t, harness.Wrapper(setpriv, "--bounding-set", "-"+capability))
		leaveMarker(weak).WantCode(125)
		if left := weak.Processes(); len(left) != 1 {
			t.Errorf("without %s a launch left %v", capability, left)
		}
	}
	if harness.Exists(marker) {
		t.Error("a command ran although its launch had failed")
	}
}

func TestPromiseACallerGainsNothing(t *testing.T) {
	s := harness.Start(t)
	alice, bob := s.Caller, s.As(harness.Bob)
	// Anybody could read notes/ and dial the socket, if only they could get there.
	home := alice.TempDir(harness.File{Name: "notes/diary", Content: "private\n"})
	harness.Check(t, os.Chmod(home, 0o700))
	notes, socket := filepath.Join(home, "notes"), filepath.Join(home, "notes", "agent.sock")
	harness.ServeUnix(t, harness.Alice, socket, harness.Says("agent"))
	harness.Check(t, os.Chmod(socket, 0o666))

	alice.Sh("cat /m/diary", "--mount", notes+":/m").WantOut("private\n")
	bob.Sh("cat /m/diary", "--mount", notes+":/m").WantCode(125).WantErr("permission denied")

	alice.Sh("curl -sS $CORDON_BROKER_URL", "--broker", "unix:"+socket).WantOut("agent /\n")
	bob.Sh("curl -sS $CORDON_BROKER_URL", "--broker", "unix:"+socket).WantCode(125).WantErr("permission denied")

	public := alice.TempDir()
	bob.Sh("touch /m/f", "--mount", public+":/m:rw").WantFailure().WantErr("Permission denied")
	alice.Sh("touch /m/f", "--mount", public+":/m:rw").OK()

	bob.Sh("true", "--user", fmt.Sprint(harness.Alice.UID)).WantCode(125).WantErr("only root")

	box := alice.Launch()
	bob.Supctl("ls", "-q").WantOut("")
	bob.Sandbox(box.ID).Exec("true").WantCode(125).WantErr("no sandbox")
	s.As(harness.Root).Supctl("ls", "-q").WantOut(box.ID + "\n")
}

func TestPromiseSecretsStayOutside(t *testing.T) {
	const secret = "s3cr3t-value"
	s := harness.Start(t, harness.Environment("SUPERVISOR_KEY="+secret))
	home := s.TempDir(harness.File{Name: ".netrc", Content: secret})
	project := s.TempDir()
	alice := s.In(project).Env("HOME="+home, "API_KEY="+secret)
	alice.Host("sh", "-c", "git init -q && git remote add origin https://me:$API_KEY@a.test/repo").OK()

	search := "env; cat /proc/*/environ /proc/*/cmdline ~/.netrc " + home + "/.netrc .git/config; echo searched"
	alice.Sh(search, "--workspace", ".").WantOutHas("searched").WantNowhere(secret)

	// Each is found by the same search once it is exposed on purpose.
	alice.Sh(search, "--env", "API_KEY").WantOutHas(secret)
	for field, flags := range map[string][]string{
		"mounts[0]":     {"--mount", home},
		"workspace.git": {"--workspace", ".", "--git", "shared"},
	} {
		box := alice.Launch(flags...)
		box.Sh(search).WantOutHas(secret)
		if waivers := box.Inspect().Isolation.GetWaivers(); len(waivers) != 1 || waivers[0].GetField() != field {
			t.Errorf("%q is reported as %v, want one waiver for %s", flags, waivers, field)
		}
	}
}

func TestPromiseNamesDecide(t *testing.T) {
	s := harness.Start(t)
	// Both names, and the bare address, are one server.
	const allowed, refused = "yes.wild.test", "no.wild.test"
	box := s.Launch("--allow", allowed)
	box.Exec("env", "-i", "/usr/bin/curl", "-sS", "http://"+allowed+"/").WantOut(allowed + " / via " + world.ServerA + "\n")
	if harness.HostCounters(box.Counters(), allowed).GetRxBytes() == 0 {
		t.Errorf("nothing was counted for %s: %v", allowed, box.Counters())
	}

	// A silent drop would be curl's 28, a timeout.
	box.Sh("curl -sS -m 30 http://" + refused + "/").WantCode(6)
	box.Sh("curl -sS -m 30 http://" + world.ServerA + "/").WantCode(7)
	for _, host := range []string{refused, world.ServerA} {
		if e := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_REFUSED, host); e.GetReason() != cordonv1.EventReason_EVENT_REASON_NOT_ALLOWED {
			t.Errorf("the refusal of %s is %v", host, e)
		}
	}
	box.Sh("curl -sS -H 'Host: " + refused + "' http://" + allowed + "/").WantFailure()
	if slices.ContainsFunc(s.World.Queries(), func(q world.Query) bool { return q.Name == refused }) ||
		slices.ContainsFunc(s.World.Requests(), func(r world.Request) bool { return r.Host == refused }) {
		t.Errorf("%s left the machine", refused)
	}
}

func TestPromiseTheHostIsUntouched(t *testing.T) {
	testenv.RequireTool(t, "ip")
	testenv.RequireTool(t, "nft")
	project := harness.TempDir(t, harness.Alice, harness.File{Name: "vendor/kept"})
	before := describeHost(t, project)

	s := harness.Start(t)
	cache := s.TempDir()
	box := s.Launch("--workspace", project, "--allow", "a.test", "--mount", cache+":/workspace/vendor")
	box.Sh("curl -sSf http://a.test/ && ! curl -s http://" + world.ServerC).OK()
	if r := s.Sh("true", "--workspace", project, "--mount", cache+":/workspace/absent"); r.Code != 125 || !strings.Contains(r.Stderr, "create it first") {
		t.Errorf("a mount on a missing part of the workspace: %s", r)
	}

	after := describeHost(t, project)
	for _, line := range after {
		if !slices.Contains(before, line) {
			t.Errorf("the host has gained: %s", line)
		}
	}
	for _, line := range before {
		if !slices.Contains(after, line) {
			t.Errorf("the host has lost: %s", line)
		}
	}
}

// describeHost lists the host's network settings and mounts, and a tree's files.
func describeHost(t *testing.T, tree string) []string {
	t.Helper()
	const script = "ip -o link | cut -d' ' -f2; ip -o address | cut -d' ' -f2-7; " +
		"ip -4 route show table all; ip -4 rule; ip -6 route; ip -6 rule; nft list ruleset; cat /proc/self/mountinfo"
	lines := strings.Split(harness.NewCaller(t, "").As(harness.Root).Host("sh", "-ec", script).OK(), "\n")
	for _, root := range []string{"/proc/sys/net/ipv4", "/proc/sys/net/ipv6", "/proc/sys/net/core", tree} {
		harness.Check(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
			content, _ := os.ReadFile(path) // directories and write-only settings have none
			lines = append(lines, path+" "+string(content))
			return err
		}))
	}
	return lines
}

func TestPromiseReportsAreReadFromTheKernel(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := harness.Start(t)
	box := s.Launch("--pids", "50")
	if report := box.Inspect().Isolation; report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED ||
		report.GetMechanisms().GetLimits().GetPids() != 50 {
		t.Fatalf("before the change: %v", report)
	}

	limits, err := filepath.Glob(filepath.Join(s.Cgroup.Pids, "*", "*.work", box.ID, "pids.max"))
	if len(limits) != 1 {
		t.Fatalf("the sandbox's pids.max is %q: %v", limits, err)
	}
	harness.Check(t, os.WriteFile(limits[0], []byte("51"), 0))
	if report := box.Inspect().Isolation; report.GetReason() != cordonv1.IsolationReason_ISOLATION_REASON_MISMATCH ||
		report.GetMechanisms().GetLimits().GetPids() != 51 {
		t.Errorf("after the change: %v", report)
	}
}

func TestPromiseRootParsesOnlyBoundedTypedMessages(t *testing.T) {
	s := harness.Start(t)
	const host = "slow.wild.test"
	t.Cleanup(s.World.Handle(host, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprintln(w, "open")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})))
	// The first is a proper message, which shows that the others reach their reader.
	report := func(extra string) string {
		return `{"Op":"report","Reports":[{"Kind":"broker-failed","Count":1}]` + extra + "}"
	}
	for _, c := range []struct {
		name, message string
		want          cordonv1.EventType
	}{
		{"proper", report(""), cordonv1.EventType_EVENT_TYPE_BROKER_FAILED},
		{"unknown field", report(`,"Run":"sh"`), cordonv1.EventType_EVENT_TYPE_GATEWAY_DIED},
		{"too long", report(strings.Repeat(" ", gatewaymsg.MaxRequestBytes)), cordonv1.EventType_EVENT_TYPE_GATEWAY_DIED},
	} {
		box := s.Launch("--allow", host, "--broker", "unix:"+s.TempDir()+"/unused.sock")
		download := box.Background("exec", "--", "curl", "-sSN", "http://"+host+"/")
		download.AwaitOut("open")
		box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_CONNECTED, host)

		// The traffic is in the hands of a process without privilege, and of no other.
		relay := s.Helper(box, "gateway")
		if got, root := hostConnections(t, relay), hostConnections(t, s.PID()); got != 1 || root != 0 {
			t.Fatalf("the gateway holds %d of the host's TCP connections and the supervisor %d, want 1 and 0", got, root)
		}
		status, uid := harness.ProcStatus(t, relay), fmt.Sprint(harness.Alice.UID)
		if status["Uid"] != strings.Repeat(uid+" ", 3)+uid || strings.Trim(status["CapPrm"], "0") != "" || status["Seccomp"] != "2" {
			t.Fatalf("the gateway has uids %s, capabilities %s and seccomp mode %s", status["Uid"], status["CapPrm"], status["Seccomp"])
		}

		t.Log("message:", c.name)
		speakAsGateway(t, relay, c.message)
		box.AwaitEvent(c.want, "")
		box.Sh("curl -sS -o /dev/null -w '%{http_code}' -I http://" + host + "/").WantOut("200")
		box.Teardown()
	}
}

// hostConnections counts a process's TCP sockets in the host's network namespace.
func hostConnections(t *testing.T, pid int) (n int) {
	t.Helper()
	table := harness.ReadFile(t, "/proc/thread-self/net/tcp") + harness.ReadFile(t, "/proc/thread-self/net/tcp6")
	descriptors, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	harness.Check(t, err)
	for _, path := range descriptors {
		target, _ := os.Readlink(path) // it may have been closed meanwhile
		if inode, ok := strings.CutPrefix(target, "socket:["); ok && strings.Contains(table, " "+strings.TrimSuffix(inode, "]")+" ") {
			n++
		}
	}
	return n
}

// speakAsGateway sends the supervisor one frame on an idle gateway's channel.
func speakAsGateway(t *testing.T, pid int, message string) {
	t.Helper()
	process, err := unix.PidfdOpen(pid, 0)
	harness.Check(t, err)
	defer unix.Close(process)
	fd, err := unix.PidfdGetfd(process, sessionFD(t, pid, process), 0)
	harness.Check(t, err)
	channel := os.NewFile(uintptr(fd), "channel")
	defer channel.Close()

	// The supervisor stops reading a frame that is too long, so this must not wait for room.
	frame := append(binary.BigEndian.AppendUint32(nil, uint32(len(message))), message...)
	harness.Check(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 2*len(frame)+1<<20))
	_, err = channel.Write(frame)
	if len(message) <= gatewaymsg.MaxRequestBytes {
		harness.Check(t, err)
	}
}

// sessionFD finds the gateway's one packet socket besides its control socket.
func sessionFD(t *testing.T, pid, process int) int {
	t.Helper()
	const controlFD = 3
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	harness.Check(t, err)
	for _, entry := range entries {
		number, _ := strconv.Atoi(entry.Name())
		if fd, err := unix.PidfdGetfd(process, number, 0); err == nil {
			kind, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE) // not all are sockets
			harness.Check(t, unix.Close(fd))
			if number > controlFD && kind == unix.SOCK_SEQPACKET {
				return number
			}
		}
	}
	t.Fatal("the gateway has no session")
	return 0
}
