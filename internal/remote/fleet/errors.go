package fleet

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"syscall"

	"connectrpc.com/connect"

	"github.com/cordon/cordon/internal/remote/web"
)

// isSilence reports whether an error means that nothing came from the node.
func isSilence(err error) bool {
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return true
	}
	return errors.Is(err, errSilent) || errors.Is(err, context.DeadlineExceeded) ||
		errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH)
}

// unreachable words a failure to reach the node for a client, who is told no address.
//
// Its status is 503. The SDK would take 404 for a sandbox that has ended, and 502 too.
func (m *member) unreachable(err error) error {
	reason := "the connection to it failed"
	switch {
	case isSilence(err):
		reason = errSilent.Error()
	case errors.Is(err, errNoAddress), errors.Is(err, syscall.ECONNREFUSED):
		reason = errNoAddress.Error()
	case errors.Is(err, context.Canceled):
		return err
	default:
		m.fleet.complain.Do(func() { m.fleet.log.Warn("a request to another node failed", "node", m.name, "error", err) })
	}
	return web.Errorf(http.StatusServiceUnavailable, "the node %s cannot be reached: %s; what it holds may still be there", m.name, reason)
}

func unknownNode(id string) error {
	return web.Errorf(http.StatusServiceUnavailable, "%s belongs to a node that is not in the fleet now; it may return, or may have been removed", id)
}

// incomplete is the error for an answer that needed some nodes which gave none.
func incomplete(what string, nodes []string) error {
	return web.Errorf(http.StatusServiceUnavailable, "%s: no answer from the node %.300s", what, strings.Join(nodes, ", "))
}

// fail answers with an error, in the form in which the request's client reads one.
func fail(w http.ResponseWriter, r *http.Request, err error) {
	if r.Header.Get("Connect-Protocol-Version") == "" {
		web.Fail(w, r, err)
		return
	}
	web.NoteOf(r).Error = err.Error()
	_ = connect.NewErrorWriter().Write(w, r, connect.NewError(connect.CodeUnavailable, err)) // The client has gone.
}
