package fleet

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/remote/fleet/kube"
	"github.com/cordon/cordon/internal/remote/web"
	"github.com/cordon/cordon/test/testenv"
)

const idHeader = "E2b-Sandbox-Id"

var quiet = slog.New(slog.DiscardHandler)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type authority struct {
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

func newAuthority(t *testing.T) authority {
	t.Helper()
	return authority{}.sign(t, &x509.Certificate{IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign})
}

func (a authority) sign(t *testing.T, template *x509.Certificate) authority {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template.NotAfter, template.Subject.CommonName = time.Now().Add(time.Hour), rand.Text()
	if a.key == nil {
		a = authority{template, key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, key.Public(), a.key)
	check(t, err)
	cert, err := x509.ParseCertificate(der)
	check(t, err)
	return authority{cert, key}
}

// issue writes in dir the files of a Secret for a name.
func (a authority) issue(t *testing.T, dir, name string) string {
	t.Helper()
	leaf := a.sign(t, &x509.Certificate{DNSNames: []string{name}})
	key, err := x509.MarshalPKCS8PrivateKey(leaf.key)
	check(t, err)
	for file, block := range map[string]*pem.Block{
		"ca.crt": {Type: "CERTIFICATE", Bytes: a.cert.Raw}, "tls.crt": {Type: "CERTIFICATE", Bytes: leaf.cert.Raw}, "tls.key": {Type: "PRIVATE KEY", Bytes: key},
	} {
		check(t, os.WriteFile(filepath.Join(dir, "new"), pem.EncodeToMemory(block), 0o600))
		check(t, os.Rename(filepath.Join(dir, "new"), filepath.Join(dir, file)))
	}
	return dir
}

// testNode is a real Fleet around a handler of the test's.
type testNode struct {
	*Fleet
	t            *testing.T
	name         string
	front, peers *httptest.Server
	// serve is the node's own handler. The default says the node's name.
	serve atomic.Pointer[http.HandlerFunc]
	// calls counts the requests that it got.
	calls        atomic.Int32
	made, signed atomic.Bool
	// frozen is locked while the node's port for peers says nothing.
	frozen sync.RWMutex
}

type testFleet struct {
	nodes     []*testNode
	authority authority
	certs     string
}

// startFleet starts the nodes a, b and c.
func startFleet(t *testing.T, timeout time.Duration) (_ *testFleet, a, b, c *testNode) {
	t.Helper()
	f := &testFleet{authority: newAuthority(t)}
	f.certs = f.authority.issue(t, t.TempDir(), "*."+PeerDomain)
	for _, name := range []string{"a", "b", "c"} {
		f.nodes = append(f.nodes, startNode(t, name, f.certs, timeout))
	}
	for _, n := range f.nodes {
		n.SetEndpoints(f.endpoints())
	}
	return f, f.nodes[0], f.nodes[1], f.nodes[2]
}

func (f *testFleet) endpoints() (endpoints []kube.Endpoint) {
	for _, n := range f.nodes {
		endpoints = append(endpoints, n.endpoint())
	}
	return endpoints
}

func (n *testNode) endpoint() kube.Endpoint {
	return kube.Endpoint{Node: n.name, Address: n.peers.Listener.Addr().String(), Ready: true}
}

func startNode(t *testing.T, name, certs string, timeout time.Duration) *testNode {
	t.Helper()
	credentials, err := LoadCredentials(certs, quiet)
	check(t, err)
	n := &testNode{t: t, name: name}
	n.answers(http.StatusOK)
	n.Fleet = New(name, Local{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			n.calls.Add(1)
			(*n.serve.Load())(w, r)
		}),
		Draining:  func() bool { return false },
		IsSigned:  func(r *http.Request) bool { return r.URL.Query().Has("signature") },
		Admit:     func(*http.Request) (string, error) { return "key", nil },
		SandboxOf: func(r *http.Request) (string, bool) { return r.Header.Get(idHeader), r.Header.Get(idHeader) != "" },
		Made:      func(*http.Request) (bool, error) { return n.made.Load(), nil },
		Signed:    func(*http.Request) (bool, error) { return n.signed.Load(), nil },
	}, credentials, timeout, quiet)
	observe := func(next http.Handler) http.Handler {
		return web.Observe(next, testenv.Patience, func(*http.Request, *web.Note, time.Duration) {})
	}
	peers := n.Peers(observe)
	n.front = httptest.NewServer(observe(n.Fleet))
	n.peers = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n.frozen.RLock()
		n.frozen.RUnlock() //nolint:gocritic,staticcheck // It only waits.
		peers.ServeHTTP(w, r)
	}))
	n.peers.TLS, n.peers.Config.ErrorLog = n.PeerTLS(), log.New(io.Discard, "", 0)
	n.peers.StartTLS()
	t.Cleanup(func() {
		n.front.Close()
		n.Close()
		n.peers.Close()
	})
	return n
}

func (n *testNode) handle(h http.HandlerFunc) { n.serve.Store(&h) }

// answers makes the node answer everything with a status and its name.
func (n *testNode) answers(status int) {
	n.handle(func(w http.ResponseWriter, _ *http.Request) {
		_ = web.Reply(w, status, web.Error{Status: status, Message: "from " + n.name})
	})
}

func (n *testNode) id() string { return "0123456789abcdef" + Tag(n.name) }

// result is what a client got.
type result struct {
	t      *testing.T
	status int
	header http.Header
	body   string
}

// do sends the node a client's request, such as "GET /x", with headers as name and value in turn.
func (n *testNode) do(call, body string, headers ...string) result {
	method, path, _ := strings.Cut(call, " ")
	request, _ := http.NewRequestWithContext(n.t.Context(), method, n.front.URL+path, strings.NewReader(body))
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	response, err := n.front.Client().Do(request)
	if err != nil {
		return result{t: n.t, body: err.Error()}
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		text = fmt.Append(text, " and then ", err)
	}
	return result{n.t, response.StatusCode, response.Header, string(text)}
}

func (r result) want(status int, texts ...string) result {
	r.t.Helper()
	for _, text := range append(texts, "") {
		if r.status != status || !strings.Contains(r.body, text) {
			r.t.Fatalf("got %d %s, want %d with %q", r.status, r.body, status, texts)
		}
	}
	return r
}

// dial returns a client's raw connection to the node.
func (n *testNode) dial() net.Conn {
	conn, err := net.Dial("tcp", n.front.Listener.Addr().String())
	check(n.t, err)
	check(n.t, conn.SetDeadline(time.Now().Add(testenv.Patience/2)))
	n.t.Cleanup(func() { _ = conn.Close() })
	return conn
}
