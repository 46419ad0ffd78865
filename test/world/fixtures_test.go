package world

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cordon/cordon/test/testenv"
)

func dial(t *testing.T, network, address, port string) net.Conn {
	t.Helper()
	conn := must(new(net.Dialer).DialContext(bounded(t), network, net.JoinHostPort(address, port)))(t)
	t.Cleanup(func() { check(t, conn.Close()) })
	check(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	return conn
}

type response struct {
	status      int
	proto, body string
	header      http.Header
}

// fetch makes one request on a connection of its own.
func fetch(t *testing.T, method, url, body string) response {
	t.Helper()
	transport := &http.Transport{TLSClientConfig: Get(t).ClientTLS(), ForceAttemptHTTP2: true}
	defer transport.CloseIdleConnections()
	resp, err := transport.RoundTrip(must(http.NewRequestWithContext(bounded(t), method, url, strings.NewReader(body)))(t))
	check(t, err)
	defer func() { check(t, resp.Body.Close()) }()
	return response{resp.StatusCode, resp.Proto, string(must(io.ReadAll(resp.Body))(t)), resp.Header}
}

// lookup returns the sorted addresses of name, or the kind of failure.
func lookup(t *testing.T, name string) string {
	t.Helper()
	addresses, err := (&net.Resolver{PreferGo: true}).LookupHost(bounded(t), name+".")
	if dnsErr, ok := errors.AsType[*net.DNSError](err); ok {
		return dnsErr.Err
	}
	check(t, err)
	slices.Sort(addresses)
	return strings.Join(addresses, " ")
}

func TestEveryNameReachesItsServerOverHTTPAndH2(t *testing.T) {
	for host, address := range map[string]string{
		"a.test": ServerA, "B.Test": ServerA, "x.y.wild.test": ServerA, "c.test": ServerC,
		"mirror.test": ServerPrivate, "v6.test": ServerV6, ServerC: ServerC, "[" + ServerV6 + "]": ServerV6,
	} {
		for scheme, proto := range map[string]string{"http": "HTTP/1.1", "https": "HTTP/2.0"} {
			got := fetch(t, http.MethodGet, scheme+"://"+host+"/some/path?q=1", "")
			equal(t, scheme+" body", got.body, host+" /some/path?q=1 via "+address+"\n")
			equal(t, scheme+" protocol", got.proto, proto)
		}
	}
}

func TestCurlResolvesAndTrustsTheWorldOverHTTP1(t *testing.T) {
	w := Get(t)
	curl := exec.CommandContext(bounded(t), testenv.RequireTool(t, "curl"),
		"-q", "-sS", "--http1.1", "--cacert", w.CAFile, "-w", "%{http_version}", "https://c.test/")
	out, err := curl.CombinedOutput()
	equal(t, "output", string(out), "c.test / via "+ServerC+"\n1.1")
	check(t, err)
}

func TestBodiesOfAnySizeGoBothWays(t *testing.T) {
	got := fetch(t, http.MethodPost, "http://a.test/mb/3", strings.Repeat("x", 5_000_000))
	equal(t, "bytes downloaded", len(got.body), 3<<20)
	equal(t, "bytes uploaded", got.header.Get(BodyBytesHeader), "5000000")
	equal(t, "status of a bad size", fetch(t, http.MethodGet, "http://a.test/mb/-1", "").status, http.StatusBadRequest)
}

func TestLogsShowWhatReachedTheInternet(t *testing.T) {
	w := Get(t)
	fetch(t, http.MethodGet, "http://a.test/forgotten", "")
	w.ResetLogs()
	fetch(t, http.MethodPut, "https://c.test/seen", "body")

	requests := w.Requests()
	if len(requests) != 1 {
		t.Fatalf("got the requests %+v, want one", requests)
	}
	r := requests[0]
	equal(t, "request", fmt.Sprintln(r.Method, r.Host, r.Path, r.Proto, r.ServerName, r.Address, r.Header.Get("Content-Length")),
		"PUT c.test /seen HTTP/2.0 c.test "+ServerC+" 4\n")
	equal(t, "all connections", w.Connections(), 1)
	equal(t, "connections to 443", w.Connections(ServerC+":443"), 1)
	equal(t, "connections to 80", w.Connections(ServerC+":80"), 0)
	if queries := w.Queries(); !slices.Contains(queries, Query{"c.test", dnsmessage.TypeA, "udp"}) {
		t.Errorf("the lookup is not among %v", queries)
	}
}

func TestHandlerTakesOverOneHostUntilUndone(t *testing.T) {
	undo := Get(t).Handle("git.wild.test", http.NotFoundHandler())
	equal(t, "its host", fetch(t, http.MethodGet, "https://Git.wild.test:443/", "").status, http.StatusNotFound)
	equal(t, "another", fetch(t, http.MethodGet, "https://npm.wild.test/", "").status, http.StatusOK)
	undo()
	equal(t, "afterwards", fetch(t, http.MethodGet, "https://git.wild.test/", "").status, http.StatusOK)
}

func TestEveryServerGreetsCountsAndEchoes(t *testing.T) {
	Get(t)
	for _, address := range Servers() {
		equal(t, "greeting", string(must(io.ReadAll(dial(t, "tcp", address, "2222")))(t)), Greeting)

		counter, ok := dial(t, "tcp", address, "7000").(*net.TCPConn)
		if !ok {
			t.Fatal("not a TCP connection")
		}
		must(counter.Write(make([]byte, 1_000_000)))(t)
		check(t, counter.CloseWrite())
		equal(t, "count", string(must(io.ReadAll(counter))(t)), "1000000\n")

		echo, buf := dial(t, "udp", address, "7"), make([]byte, 16)
		must(io.WriteString(echo, "ping"))(t)
		equal(t, "echo", string(buf[:must(echo.Read(buf))(t)]), "ping")
	}
}

func TestZoneChangesShowAtOnceAndCanBeUndone(t *testing.T) {
	w := Get(t)
	const missing = "no such host"
	equal(t, "parent of a wildcard", lookup(t, "wild.test"), missing)

	undo := w.SetAddresses("A.Test.", ServerC, ServerV6)
	equal(t, "moved", lookup(t, "a.test"), ServerC+" "+ServerV6)
	undo()
	equal(t, "moved back", lookup(t, "a.test"), ServerA)

	t.Cleanup(w.SetCNAME("first.test", "second.test"))
	t.Cleanup(w.SetCNAME("second.test", "c.test"))
	equal(t, "chain of aliases", lookup(t, "first.test"), ServerC)

	t.Cleanup(w.RemoveName("c.test"))
	equal(t, "removed", lookup(t, "c.test"), missing)
	equal(t, "dangling alias", lookup(t, "first.test"), missing)

	t.Cleanup(w.SetCNAME("c.test", "first.test"))
	equal(t, "loop of aliases", lookup(t, "first.test"), "server misbehaving")
}

func TestLongAnswerComesOverTCP(t *testing.T) {
	w := Get(t)
	var addresses []string
	for i := range 60 {
		addresses = append(addresses, fmt.Sprint("192.0.2.", 100+i))
	}
	t.Cleanup(w.SetAddresses("many.test", addresses...))
	equal(t, "addresses", lookup(t, "many.test"), strings.Join(addresses, " "))
	if queries := w.Queries(); !slices.Contains(queries, Query{"many.test", dnsmessage.TypeA, "tcp"}) {
		t.Errorf("no query over TCP among %v", queries)
	}
}

func TestResolverSurvivesGarbage(t *testing.T) {
	Get(t)
	must(io.WriteString(dial(t, "udp", Resolver, "53"), "garbage"))(t)
	stream := dial(t, "tcp", Resolver, "53")
	must(io.WriteString(stream, "\x00\x03bad"))(t)
	equal(t, "reply", string(must(io.ReadAll(stream))(t)), "")
	equal(t, "next lookup", lookup(t, "a.test"), ServerA)
}
