// Package access decides which sandbox a request for commands, files or a port is meant for, and
// whether it may go there. Such requests carry a sandbox's token, and no API key. It needs no privilege.
package access

import (
	"cmp"
	"context"
	"crypto/subtle"
	"net"
	"net/http"
	"strconv"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

// The headers that E2B's SDK sends.
const (
	IDHeader           = "E2b-Sandbox-Id"
	PortHeader         = "E2b-Sandbox-Port"
	AccessTokenHeader  = "X-Access-Token"
	TrafficTokenHeader = "E2b-Traffic-Access-Token"
)

// EnvdPort stands for a sandbox's commands and files.
const EnvdPort = 49983

// The SDK knows a sandbox that is not running by the status 502 and the words "was not found".
var (
	// ErrGone is also the answer to a wrong token, so that nobody can find out which ids exist.
	ErrGone   = web.Errorf(http.StatusBadGateway, "the sandbox was not found: it was killed or has timed out, or the token is not its own")
	ErrPaused = web.Errorf(http.StatusBadGateway, "the sandbox was not found running: it is paused; connect to it to resume it")
)

// Target is a port of a sandbox.
type Target struct {
	ID string
	// Port is 0 if the request has none that is valid.
	Port uint16
	// ByHost says that the request's host name gave it.
	ByHost bool
}

// TargetOf returns what a request names, by the host name PORT-ID.domain or else by its headers.
// The host name comes first, so that a page from one sandbox cannot address another as its own origin.
func TargetOf(r *http.Request, domain string) (_ Target, ok bool) {
	port := func(text string) uint16 {
		if n, err := strconv.ParseUint(text, 10, 16); err == nil {
			return uint16(n)
		}
		return 0
	}
	host, _, err := net.SplitHostPort(r.Host)
	if err != nil {
		host = r.Host
	}
	if label, ok := strings.CutSuffix(strings.TrimSuffix(strings.ToLower(host), "."), "."+domain); ok && domain != "" {
		if number, id, ok := strings.Cut(label, "-"); ok && port(number) != 0 {
			return Target{ID: id, Port: port(number), ByHost: true}, true
		}
	}
	id := r.Header.Get(IDHeader)
	return Target{ID: id, Port: port(cmp.Or(r.Header.Get(PortHeader), strconv.Itoa(EnvdPort)))}, id != ""
}

// Equal compares a token in constant time.
func Equal(given, token string) bool {
	return subtle.ConstantTimeCompare([]byte(given), []byte(token)) == 1
}

// Find returns the sandbox with an id if it accepts the request, and otherwise refusal.
func Find(ctx context.Context, n *node.Node, id string, accepts func(*node.Sandbox) bool, refusal error) (*node.Sandbox, error) {
	sandbox, err := n.Lookup(ctx, id)
	if err != nil && web.AsError(err).Status != http.StatusNotFound {
		return nil, err
	} else if err != nil || !accepts(sandbox) {
		return nil, refusal
	}
	return sandbox, nil
}

// Running returns a sandbox as it is now, or an error unless it runs. With wake, it first resumes
// one that is paused and has autoResume.
func Running(ctx context.Context, n *node.Node, sandbox *node.Sandbox, wake bool) (*node.Sandbox, error) {
	isRunning := func() bool { return sandbox.Info.GetState() == cordonv1.SandboxState_SANDBOX_STATE_RUNNING }
	sandbox, err := n.Settled(ctx, sandbox)
	if err == nil && wake && !isRunning() {
		sandbox, err = n.Wake(ctx, sandbox)
	}
	switch {
	case err == nil && isRunning():
		return sandbox, nil
	case err == nil && sandbox.Paused(), err != nil && web.AsError(err).Status == http.StatusConflict:
		return nil, ErrPaused
	case err == nil, web.AsError(err).Status == http.StatusNotFound:
		return nil, ErrGone
	}
	return nil, err
}
