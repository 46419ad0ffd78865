package fleet

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/remote/fleet/kube"
)

const (
	// checksPerTimeout is how often a node is pinged within the fleet's timeout, while a request waits for it.
	checksPerTimeout = 5
	maxIdle          = 64
	idleTimeout      = 90 * time.Second
	bufferSize       = 64 << 10
)

var (
	errNoAddress = errors.New("it has no running API server")
	errSilent    = errors.New("it has stopped answering")
)

// member is a node, and the connections to it.
//
// A request may rightly wait for hours, so it has no timeout of its own. Instead the node is
// pinged while any request waits. If a ping times out, those requests fail, and so does each new
// one at once, until a ping is answered.
type member struct {
	fleet     *Fleet
	name, tag string

	mu sync.Mutex
	// addresses has the best first. There are two while the API server is being replaced.
	addresses []string
	ready     bool
	transport *http.Transport
	// waiting cancels each request in progress.
	waiting  map[context.Context]context.CancelCauseFunc
	checking bool
	silent   bool
	// refused is when the node last had no room.
	refused time.Time
}

func (m *member) setEndpoints(endpoints []kube.Endpoint) {
	rank := func(e kube.Endpoint) int {
		// One that is leaving still serves, and one that is not ready may not listen yet.
		return slices.Index([]bool{e.Ready, e.Terminating, true}, true)
	}
	endpoints = slices.DeleteFunc(slices.Clone(endpoints), func(e kube.Endpoint) bool { return e.Address == "" })
	slices.SortFunc(endpoints, func(a, b kube.Endpoint) int { return cmp.Or(rank(a)-rank(b), cmp.Compare(a.Address, b.Address)) })
	var addresses []string
	for _, endpoint := range endpoints {
		addresses = append(addresses, endpoint.Address)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ready = len(endpoints) > 0 && endpoints[0].Ready
	if slices.Equal(addresses, m.addresses) {
		return
	}
	// No new request may take a connection to a server that is about to stop.
	if m.transport != nil {
		m.transport.CloseIdleConnections()
	}
	m.addresses, m.transport, m.silent = addresses, nil, false
	if len(addresses) > 0 {
		// HTTP/1.1 carries WebSocket, and lets no tenant's slow stream hold up another's.
		m.transport = &http.Transport{
			DialTLSContext:      func(ctx context.Context, _, _ string) (net.Conn, error) { return m.dial(ctx, addresses) },
			MaxIdleConnsPerHost: maxIdle, IdleConnTimeout: idleTimeout, DisableCompression: true,
		}
	}
}

func (m *member) dial(ctx context.Context, addresses []string) (conn net.Conn, first error) {
	config, err := m.fleet.credentials.config(m.tag)
	if err != nil {
		return nil, err
	}
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: m.fleet.timeout / time.Duration(len(addresses))}, Config: config}
	for _, address := range addresses {
		if conn, err = dialer.DialContext(ctx, "tcp", address); err == nil {
			return conn, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, first
}

// begin returns the transport for a request, and a context that ends if the node stops answering.
// The caller calls done when it has read the answer.
func (m *member) begin(ctx context.Context) (_ *http.Transport, _ context.Context, done func(), _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.transport == nil:
		return nil, nil, nil, errNoAddress
	case m.silent:
		return nil, nil, nil, errSilent
	}
	ctx, cancel := context.WithCancelCause(ctx)
	if m.waiting == nil {
		m.waiting = map[context.Context]context.CancelCauseFunc{}
	}
	m.waiting[ctx] = cancel
	if !m.checking {
		m.checking = true
		m.fleet.checkers.Go(m.check)
	}
	return m.transport, ctx, func() {
		cancel(nil)
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.waiting, ctx)
	}, nil
}

// check pings the node for as long as a request waits for it, or it is silent.
func (m *member) check() {
	for {
		select {
		case <-m.fleet.life.Done():
			return
		case <-time.After(m.fleet.timeout / checksPerTimeout):
		}
		m.mu.Lock()
		transport, needed := m.transport, m.silent || len(m.waiting) > 0
		m.checking = needed
		m.mu.Unlock()
		if !needed {
			return
		}
		m.setSilent(transport, transport == nil || m.timesOut(transport))
	}
}

// timesOut pings the node. A refusal is an answer too: a server that is stopping takes no new
// connection, but finishes its requests.
func (m *member) timesOut(transport *http.Transport) bool {
	ctx, cancel := context.WithTimeout(m.fleet.life, m.fleet.timeout)
	defer cancel()
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+m.tag, nil) // The tag is hex.
	request.Header.Set(askHeader, askPing)
	response, err := transport.RoundTrip(request)
	if err == nil {
		_ = response.Body.Close()
	}
	return isSilence(err)
}

func (m *member) setSilent(pinged *http.Transport, silent bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.transport != pinged {
		return
	}
	if was := m.silent; pinged != nil && silent != was {
		m.silent = silent
		m.fleet.log.Warn(map[bool]string{true: "a node has stopped answering", false: "a node answers again"}[silent], "node", m.name)
		pinged.CloseIdleConnections()
	}
	if silent {
		for _, cancel := range m.waiting {
			cancel(errSilent)
		}
	}
}

// willing reports whether the node should be offered a new sandbox, and when it last refused one.
func (m *member) willing() (bool, time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.ready && !m.silent, m.refused
}

func (m *member) noteRefusal() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.refused = time.Now()
}
