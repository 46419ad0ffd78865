package fleet

import (
	"net/http"
	"strings"

	"github.com/cordon/cordon/internal/remote/web"
)

// The headers between nodes. They are read only on the peers' port, and a client's are never passed on.
// Nodes of two releases meet during an upgrade, so their meanings must not change.
const (
	// askHeader makes a request a question about itself, which is not carried out.
	askHeader = "Cordon-Fleet-Ask"
	askPing   = "ping"
	askMade   = "made"
	askSigned = "signed"
	// clientHeader has the client's scheme, a space, and its address.
	clientHeader = "Cordon-Fleet-Client"
)

// address makes out, a copy of the client's request in, one for the node.
func (m *member) address(out, in *http.Request) {
	out.URL.Scheme, out.URL.Host, out.URL.RawQuery, out.Host = "https", m.tag, in.URL.RawQuery, in.Host
	scheme := "http"
	if in.TLS != nil {
		scheme = "https"
	}
	out.Header.Del(askHeader)
	out.Header.Set(clientHeader, scheme+" "+in.RemoteAddr)
}

// Peers returns the handler for other nodes' requests, to be served with [Fleet.PeerTLS]. observe is
// put around the node's own handler, and sees each request as its client sent it.
func (f *Fleet) Peers(observe func(http.Handler) http.Handler) http.Handler {
	own := observe(http.HandlerFunc(f.serveHere))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		scheme, client, _ := strings.Cut(r.Header.Get(clientHeader), " ")
		r.Header.Del(clientHeader)
		if r.RemoteAddr = client; scheme != "https" {
			r.TLS = nil
		}
		if question := r.Header.Get(askHeader); question == "" {
			own.ServeHTTP(w, r)
		} else if yes, err := f.answer(question, r); err != nil {
			web.Fail(w, r, err)
		} else {
			_ = web.Reply(w, http.StatusOK, yes) // A bool always encodes.
		}
	})
}

// answer says whether a request is this node's to serve.
func (f *Fleet) answer(question string, r *http.Request) (bool, error) {
	switch question {
	case askPing:
		return true, nil
	case askMade:
		if f.isCreating(r) {
			return true, nil
		}
		return f.local.Made(r)
	case askSigned:
		return f.local.Signed(r)
	}
	return false, web.Errorf(http.StatusNotImplemented, "this node's release does not know the question %.32q", question)
}
