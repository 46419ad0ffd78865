package fleet

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/remote/fleet/kube"
	"github.com/cordon/cordon/test/testenv"
)

func TestARequestGoesToTheNodeThatItsIdNames(t *testing.T) {
	_, a, b, _ := startFleet(t, testenv.Patience)
	for _, call := range []string{
		"GET /sandboxes/ID", "POST /v2/sandboxes/ID/connect", "DELETE /volumes/ID", "PUT /volumecontent/ID/file",
		"GET /templates/ID/files/abc", "POST /v2/templates/name/builds/ID", "GET /templates/name/builds/ID/status",
	} {
		a.do(strings.Replace(call, "ID", b.id(), 1), "").want(200, "from b")
		a.do(strings.Replace(call, "ID", a.id(), 1), "").want(200, "from a")
		a.do(call, "").want(200, "from a")
	}
	// A workload's own paths are not the API's.
	a.do("GET /sandboxes/"+a.id(), "", idHeader, b.id()).want(200, "from b")
	a.do("GET /sandboxes/0123456789abcdef"+Tag("gone"), "").want(503, "not in the fleet now")
}

func TestTheOtherNodeSeesTheRequestAsItWasSent(t *testing.T) {
	_, a, b, _ := startFleet(t, testenv.Patience)
	b.handle(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header()["Content-Type"] = nil
		fmt.Fprintf(w, "<html>%s %s %s %v %q", r.RequestURI, body, r.Header, r.TLS != nil, strings.Split(r.RemoteAddr, ":")[0])
	})
	send := func(n *testNode) result {
		return n.do("POST /a%2Fb//c?x=1;y=%zz", "body", idHeader, b.id(), "X-Forwarded-For", "192.0.2.7").want(200, "192.0.2.7")
	}
	if direct, passed := send(b), send(a); passed.body != direct.body || passed.header["Content-Type"] != nil {
		t.Errorf("through another node: %s %v\ndirectly: %s", passed.body, passed.header, direct.body)
	}
}

func TestARequestMakesOneHopAtMost(t *testing.T) {
	_, a, b, c := startFleet(t, testenv.Patience)
	a.answers(503)
	b.answers(503)
	a.SetEndpoints([]kube.Endpoint{b.endpoint()})
	a.do("POST /v2/sandboxes", "{}").want(503, "none of 2 nodes")
	if c.calls.Load() != 0 {
		t.Error("b passed on what a had passed to it")
	}
	b.do("POST /v2/sandboxes", "{}").want(200, "from c")
}

func TestAClientCannotPoseAsANode(t *testing.T) {
	f, a, b, _ := startFleet(t, testenv.Patience)
	b.handle(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, "served for ", r.RemoteAddr) })
	for _, n := range []*testNode{a, b} {
		n.do("GET /", "", idHeader, b.id(), askHeader, askPing, clientHeader, "https 192.0.2.7:1").want(200, "served for 127.0.0.1:")
		n.do("GET /", "", idHeader, b.id(), "Connection", clientHeader).want(200, "served for 127.0.0.1:")
	}

	ping := func(certs string) error {
		config, err := a.credentials.config(Tag("b"))
		check(t, err)
		if config.Certificates = nil; certs != "" {
			pair, err := tls.LoadX509KeyPair(certs+"/tls.crt", certs+"/tls.key")
			check(t, err)
			config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
		}
		response, err := (&http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}).Get(b.peers.URL)
		if err == nil {
			_ = response.Body.Close()
		}
		return err
	}
	check(t, ping(f.certs))
	for name, certs := range map[string]string{
		"no certificate":    "",
		"another authority": newAuthority(t).issue(t, t.TempDir(), "*."+PeerDomain),
		"another name":      f.authority.issue(t, t.TempDir(), "client.test"),
	} {
		if ping(certs) == nil {
			t.Errorf("a client with %s was served on the nodes' port", name)
		}
	}
}

func TestNothingIsSentToAServerThatIsNotTheNode(t *testing.T) {
	_, a, b, c := startFleet(t, testenv.Patience)
	stranger := startNode(t, "b", newAuthority(t).issue(t, t.TempDir(), "*."+PeerDomain), testenv.Patience)
	for _, wrong := range []*testNode{c, stranger} {
		a.SetEndpoints([]kube.Endpoint{{Node: "b", Address: wrong.endpoint().Address}})
		a.do("GET /sandboxes/"+b.id(), "").want(503, "the node b cannot be reached")
		if wrong.calls.Load() != 0 {
			t.Error("the wrong server got the request")
		}
		// It has taken the address of a Pod that is gone.
		a.SetEndpoints([]kube.Endpoint{{Node: "b", Address: wrong.endpoint().Address, Ready: true}, {Node: "b", Address: b.endpoint().Address}})
		a.do("GET /sandboxes/"+b.id(), "").want(200, "from b")
	}
}

func TestCertificatesAreCheckedAtTheStartAndCanBeReplaced(t *testing.T) {
	f, a, b, _ := startFleet(t, testenv.Patience)
	if _, err := LoadCredentials(f.authority.issue(t, t.TempDir(), "node.test"), quiet); err == nil || !strings.Contains(err.Error(), PeerDomain) {
		t.Errorf("a certificate for another name gives %v", err)
	}
	next := newAuthority(t)
	newcomer := startNode(t, "d", next.issue(t, t.TempDir(), "*."+PeerDomain), testenv.Patience)
	newcomer.SetEndpoints(f.endpoints())
	newcomer.do("GET /sandboxes/"+b.id(), "").want(503)
	next.issue(t, f.certs, "*."+PeerDomain)
	for _, n := range []*testNode{a, newcomer} {
		n.do("GET /sandboxes/"+b.id(), "").want(200, "from b")
	}
}

func TestASilentNodeFailsItsOwnRequestsUntilItAnswersAgain(t *testing.T) {
	_, a, b, _ := startFleet(t, 500*time.Millisecond)
	streaming := make(chan struct{})
	b.handle(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stream" {
			fmt.Fprint(w, "begun")
			w.(http.Flusher).Flush()
			close(streaming)
			<-r.Context().Done()
		}
	})
	stream := make(chan result)
	go func() { stream <- a.do("GET /stream", "", idHeader, b.id()) }()
	<-streaming
	b.frozen.Lock()
	a.do("GET /sandboxes/"+b.id(), "").want(503, "the node b cannot be reached: it has stopped answering")
	(<-stream).want(200, "begun and then unexpected EOF")
	a.do("POST /process.Process/Start", "", idHeader, b.id(), "Connect-Protocol-Version", "1", "Content-Type", "application/connect+json").
		want(200, `"code":"unavailable"`, "the node b cannot be reached")
	a.do("GET /sandboxes/"+a.id(), "").want(200, "from a")
	b.frozen.Unlock()
	testenv.Eventually(t, "b to be used again", func() bool { return a.do("GET /sandboxes/"+b.id(), "").status == 200 })
}

func TestBodiesFlowBothWaysAtOnceAndUpgradesPass(t *testing.T) {
	_, a, b, _ := startFleet(t, testenv.Patience)
	b.handle(func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		if r.Header.Get("Upgrade") != "" {
			conn, buffered, _ := control.Hijack()
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
			_, _ = io.Copy(conn, buffered)
			return
		}
		_ = control.EnableFullDuplex()
		for lines := bufio.NewScanner(r.Body); lines.Scan(); {
			fmt.Fprintln(w, lines.Text())
			_ = control.Flush()
		}
	})
	for _, c := range []struct{ headers, frame string }{
		{"Transfer-Encoding: chunked", "4\r\n%s\n\r\n"}, {"Connection: Upgrade\r\nUpgrade: echo", "%s\n"},
	} {
		conn := a.dial()
		fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: x\r\n%s: %s\r\n%s\r\n\r\n", idHeader, b.id(), c.headers)
		lines := bufio.NewScanner(conn)
		if strings.Contains(c.headers, "Upgrade") {
			lines.Scan() // A client says nothing more before the answer.
		}
		for _, word := range []string{"one", "two"} {
			fmt.Fprintf(conn, c.frame, word)
			for lines.Text() != word {
				if !lines.Scan() {
					t.Fatalf("with %s, %q did not come back: %v", c.headers, word, lines.Err())
				}
			}
		}
	}
}

func TestARefusedClientCannotHoldItsConnectionByNeverEndingItsBody(t *testing.T) {
	_, a, b, _ := startFleet(t, testenv.Patience)
	b.handle(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Connection", "close")
		w.WriteHeader(http.StatusUnauthorized)
	})
	conn := a.dial()
	fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: x\r\n%s: %s\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n", idHeader, b.id())
	if answer, err := io.ReadAll(conn); err != nil || !strings.HasPrefix(string(answer), "HTTP/1.1 401") {
		t.Errorf("got %q and %v, want a refusal and the end of the connection", answer, err)
	}
}

func TestASignedURLFindsItsNode(t *testing.T) {
	_, a, b, c := startFleet(t, testenv.Patience)
	a.do("POST /files?signature=x", "data").want(200, "from a")
	c.signed.Store(true)
	b.peers.Close()
	a.do("POST /files?signature=x", "data").want(200, "from c")
	c.signed.Store(false)
	a.do("POST /files?signature=x", "data").want(503, "no answer from the node b")
}
