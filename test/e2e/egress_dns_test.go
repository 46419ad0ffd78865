package e2e

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// Both programs tell "no such name" from a resolver that failed or kept silent.
const (
	egressResolveC = `#include <netdb.h>
#include <stdio.h>
int main(int argc, char **argv) {
	for (int i = 1; i < argc; i++) {
		struct addrinfo hints = {.ai_flags = AI_ADDRCONFIG, .ai_socktype = SOCK_STREAM}, *found;
		int err = getaddrinfo(argv[i], NULL, &hints, &found);
		puts(err == 0 ? "found" : err == EAI_NONAME ? "no such name" : gai_strerror(err));
	}
}
`
	egressResolveGo = `package main
import ("fmt"; "net"; "os")
func main() {
	for _, name := range os.Args[1:] {
		if _, err := net.LookupHost(name); err == nil {
			fmt.Println("found")
		} else if err.(*net.DNSError).IsNotFound {
			fmt.Println("no such name")
		} else {
			fmt.Println(err)
		}
	}
}
`
)

func TestEgressNamesResolveWithEveryResolverLibrary(t *testing.T) {
	s := harness.Start(t)
	for library, build := range map[string][]string{
		"glibc": {"gcc", "-o", "resolve", "resolve.c"},
		"musl":  {"musl-gcc", "-static", "-o", "resolve", "resolve.c"},
		"go":    {"go", "build", "-buildvcs=false", "-o", "resolve", "resolve.go"},
	} {
		t.Run(library, func(t *testing.T) {
			user := s.T(t)
			dir := user.TempDir(harness.File{Name: "resolve.c", Content: egressResolveC}, harness.File{Name: "resolve.go", Content: egressResolveGo})
			compiler := exec.CommandContext(t.Context(), testenv.RequireTool(t, build[0]), build[1:]...)
			compiler.Dir, compiler.Env = dir, append(os.Environ(), "CGO_ENABLED=0", "GOPROXY=off")
			if out, err := compiler.CombinedOutput(); err != nil {
				t.Fatalf("%v: %v\n%s", build, err, out)
			}
			harness.Check(t, os.Chmod(filepath.Join(dir, "resolve"), 0o755))

			box := egressLaunch(t, user, "--workspace", dir, "--allow", "a.test", "--allow", "v6.test")
			box.Exec("./resolve", "a.test", "A.TEST.", "v6.test", "localhost", "unlisted.wild.test").
				WantOut("found\nfound\nfound\nfound\nno such name\n").WantErr("refused unlisted.wild.test")
			egressWantUnasked(t, "unlisted.wild.test")
			user.Run("--workspace", dir, "--", "./resolve", "localhost", "a.test").WantOut("found\nno such name\n")
		})
	}
}

func TestEgressResolverAnswersAlikeOverUDPAndTCP(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "quiet.wild.test")
	for _, transport := range []string{"udp", "tcp"} {
		// A denial with no authority record is one that no cache keeps.
		box.python(`
A, TXT, AAAA, HTTPS = 1, 16, 28, 65
tcp = sys.argv[1] == 'tcp'
for kind in A, AAAA, HTTPS, TXT:
    say(*query('quiet.wild.test', kind, tcp)[:2], *query('secret.wild.test', kind, tcp))
`, transport).WantOut("NOERROR 1 NXDOMAIN 0 0\nNOERROR 0 NXDOMAIN 0 0\nNOERROR 0 NXDOMAIN 0 0\nNOERROR 0 NXDOMAIN 0 0\n")
	}
	egressWantUnasked(t, "secret.wild.test")
}

// egressRecordsJS makes the lookups of a mongodb+srv client, and of a mail sender.
const egressRecordsJS = `
const dns = require("dns").promises;
(async () => {
	for (const [name, type] of [["_mongodb._tcp.db.test", "SRV"], ["db.test", "TXT"], ["db.test", "MX"], ["alias.test", "MX"],
		["db.test", "SRV"], ["_ldap._tcp.db.test", "SRV"]])
		console.log(name, type, JSON.stringify(await dns.resolve(name, type).catch(e => e.code)));
})()`

func TestEgressServiceRecordsOfAnAllowedNameAreAsOutside(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/node")
	s := harness.Start(t)
	var members []dnsmessage.ResourceBody
	for i := range uint16(40) { // too many for a datagram
		members = append(members, &dnsmessage.SRVResource{Priority: i, Weight: 5, Port: 27017, Target: dnsmessage.MustNewName("c.test.")})
	}
	defer s.World.SetRecords("_mongodb._tcp.db.test", members...)()
	defer s.World.SetRecords("db.test", &dnsmessage.TXTResource{TXT: []string{"replicaSet=rs0", "&authSource=admin"}},
		&dnsmessage.MXResource{Pref: 10, MX: dnsmessage.MustNewName("b.test.")})()
	defer s.World.SetCNAME("alias.test", "db.test")()

	outside := s.Host("/usr/bin/node", "-e", egressRecordsJS).WantOutHas(`"priority":39`, "replicaSet=rs0", `"exchange":"b.test"`, "ENODATA", "ENOTFOUND")
	box := s.Launch("--allow", "db.test", "--allow", "alias.test")
	box.Exec("/usr/bin/node", "-e", egressRecordsJS).WantOut(outside.Stdout)
	box.Sh("getent hosts c.test").WantFailure() // a record allows nothing
}

func TestEgressOutsideResolverIsAHostLikeAnyOther(t *testing.T) {
	const script = `
def resolver(): return sys.argv[1], 53
for tcp in False, True:
    try:
        say(query('direct.wild.test', tcp=tcp)[0])
    except (ConnectionRefusedError, PermissionError):
        say('refused')
`
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test")
	harness.World(t).ResetLogs()
	box.python(script, world.Resolver).WantOut("refused\nrefused\n")
	egressWantUnasked(t, "direct.wild.test")
	box.Supctl("allow", world.Resolver+":53", world.Resolver+":53/udp").OK()
	box.python(script, world.Resolver).WantOut("NOERROR\nNOERROR\n")
}

func TestEgressUsesTheHostsFileAndALoopbackStub(t *testing.T) {
	s := harness.Start(t)
	// The address that systemd-resolved has, which is also the sandbox's own resolver's.
	stub, err := net.ListenPacket("udp", "127.0.0.53:53")
	harness.Check(t, err)
	var serving sync.WaitGroup
	t.Cleanup(func() { _ = stub.Close(); serving.Wait() })
	serving.Go(func() { egressForwardQueries(stub) })
	egressReplace(t, s.World.ResolvConf, "nameserver 127.0.0.53\nsearch wild.test\n")
	egressReplace(t, s.World.HostsFile, world.DefaultHosts+world.ServerC+" filed.test\n")

	box := egressLaunch(t, s.Caller, "--allow", "a.test", "--allow", "filed.test", "--allow", "short.test")
	box.Exec(egressCurl("http://a.test/", "http://filed.test/")...).
		WantOut("a.test / via " + world.ServerA + "\nfiled.test / via " + world.ServerC + "\n")
	// With the search suffix this would be a name under wild.test, which resolves.
	box.Exec(egressCurl("http://short.test/")...).WantFailure()
	box.AwaitEvent(egressFailed, "short.test")
}

func egressForwardQueries(stub net.PacketConn) {
	for buf := make([]byte, 4096); ; {
		n, client, err := stub.ReadFrom(buf)
		if err != nil {
			return
		}
		upstream, err := net.Dial("udp", world.Resolver+":53")
		if err != nil {
			return
		}
		_ = upstream.SetDeadline(time.Now().Add(testenv.Patience))
		_, _ = upstream.Write(buf[:n]) // a failure shows in the read
		if n, err := upstream.Read(buf); err == nil {
			_, _ = stub.WriteTo(buf[:n], client)
		}
		_ = upstream.Close()
	}
}

func TestEgressFollowsANameThatMoves(t *testing.T) {
	s := harness.Start(t)
	t.Cleanup(s.World.SetAddresses("moving.test", world.ServerA))
	box := egressLaunch(t, s.Caller, "--allow", "moving.test")
	// Like many clients, this one goes on using the address that it was first given.
	client, proceed := box.converse(`
address = socket.gethostbyname('moving.test')
for _ in range(3):
    with socket.create_connection((address, 80)) as s:
        s.send(b'GET / HTTP/1.0\r\nHost: moving.test\r\n\r\n')
        say(s.makefile().read().split()[-1])
    input()
`)
	client.AwaitOut(world.ServerA)
	s.World.SetAddresses("moving.test", world.ServerC)
	proceed()
	client.AwaitOut(world.ServerC)
	s.World.SetCNAME("moving.test", "v6.test")
	proceed()
	proceed()
	client.Wait().WantOut(world.ServerA + "\n" + world.ServerC + "\n" + world.ServerV6 + "\n")

	box.refuses("v6.test", egressNotAllowed, "http://v6.test/")
	s.World.SetAddresses("moving.test", world.ServerPrivate)
	box.refuses("moving.test", egressGuard, "http://moving.test/")
}

func TestEgressNameThatDoesNotResolveFailsAlone(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test", "--allow", "gone.test")
	box.Exec(egressCurl("http://gone.test/")...).WantFailure()
	egressEqual(t, "rule", box.AwaitEvent(egressFailed, "gone.test").GetRule(), "gone.test")
	box.reaches("http://a.test/")
	box.refuses("b.test", egressNotAllowed, "http://b.test/")
}

// The client sees only a reset, since its lookup and its connect have succeeded.
func TestEgressUnreachableHostIsExplainedAfterTheCommand(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test", "--allow", "gone.test")
	box.Exec(egressCurl("http://gone.test/")...).WantFailure().WantErr("gone.test", "does not resolve")
	box.Exec(egressCurl("http://a.test:81/")...).WantFailure().WantErr("a.test:81", "connection refused")
	box.Exec(egressCurl("http://a.test/")...).WantCode(0).WantNowhere("supctl:")
}
