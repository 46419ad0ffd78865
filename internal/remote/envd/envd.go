// Package envd serves a sandbox's commands and files as E2B's in-sandbox daemon of that name does,
// but from outside, through the supervisor. Nothing of it runs in a sandbox. It needs no privilege.
//
// As in E2B, a file call has root's rights. Its user gives only the home at which relative paths
// start, and the owner of what is made.
package envd

import (
	"context"
	"net/http"
	"strings"
	"sync"

	"connectrpc.com/connect"
	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/remote/access"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

// Service serves the sandboxes of one node.
type Service struct {
	node *node.Node
	// handlers has each path that is served.
	handlers map[string]http.Handler
	// watches counts them by sandbox, and by key.
	watches access.Counter
	// costly counts each key's requests of the kinds in turnFor.
	costly access.Counter

	// open ends at Close. It bounds the watchers, which outlive their requests.
	open     context.Context
	close    context.CancelFunc
	running  sync.WaitGroup
	mu       sync.Mutex
	watchers map[string]*watcher
}

// New returns a service. The caller calls Close after the last request.
func New(n *node.Node) *Service {
	s := &Service{node: n, watchers: map[string]*watcher{}}
	s.open, s.close = context.WithCancel(context.Background())
	s.handlers = map[string]http.Handler{
		"/health": web.Handler(func(w http.ResponseWriter, _ *http.Request) error { return web.Reply(w, http.StatusNoContent, nil) }),
		"/files":  web.Handler(transfer),
	}
	s.addProcess("/process.Process/")
	s.addFilesystem("/filesystem.Filesystem/")
	return s
}

// Close ends the watchers.
func (s *Service) Close() {
	s.mu.Lock()
	s.close()
	s.mu.Unlock()
	s.running.Wait()
}

// Serves reports whether a path is one of the service's.
func (s *Service) Serves(path string) bool { return s.handlers[path] != nil }

// call is an admitted request.
type call struct {
	*Service
	sandbox *node.Sandbox
	// root makes file calls as the sandbox's root.
	root   *client.Sandbox
	header http.Header
	// user is the one that the request names, or else the sandbox's.
	user string
	// home is that user's, once it has been read.
	home string
}

type callKey struct{}

func callIn(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

// Serve serves a request for the sandbox with an id, which is empty if the request names none. It
// returns an error only before it has written anything.
func (s *Service) Serve(w http.ResponseWriter, r *http.Request, id string) error {
	handler, note := s.handlers[r.URL.Path], web.NoteOf(r)
	if handler == nil {
		return web.Errorf(http.StatusNotImplemented, "%.200q is not a call that this server supports", r.URL.Path)
	}
	note.Route = r.URL.Path
	// Any page may call: the authority is a token, which no browser sends by itself.
	w.Header().Set("Access-Control-Allow-Origin", "*")
	w.Header().Set("Access-Control-Expose-Headers", "*")
	if r.Method == http.MethodOptions {
		w.Header().Set("Access-Control-Allow-Methods", "GET, POST")
		w.Header().Set("Access-Control-Allow-Headers", "*, Authorization")
		w.Header().Set("Access-Control-Max-Age", "7200")
		return web.Reply(w, http.StatusNoContent, nil)
	}
	sandbox, err := s.authenticate(r, id)
	if err != nil {
		return err
	}
	leave, err := s.node.Enter(r.Context(), sandbox)
	if err != nil {
		return err
	}
	defer leave()
	done, err := s.turnFor(r, sandbox.Owner)
	if err != nil {
		return err
	}
	defer done()
	// Start can try again once the supervisor has refused it, which spares most commands a call.
	if !strings.HasSuffix(r.URL.Path, "/Start") {
		if sandbox, err = access.Running(r.Context(), s.node, sandbox, r.URL.Path != "/health"); err != nil {
			return err
		}
	}
	c := &call{Service: s, sandbox: sandbox, root: sandbox.Box.As("0:0"), header: r.Header, user: userOf(r)}
	if c.user == "" {
		c.user = sandbox.Record.User
	}
	if strings.HasSuffix(r.URL.Path, "/StreamInput") {
		web.AllowIdleBody(r)
		// Or an error would wait for the end of the input.
		_ = http.NewResponseController(w).EnableFullDuplex()
	}
	// Connect's own refusal would have the SDK advise trying again later.
	if r.ContentLength > maxMessage && strings.HasSuffix(r.URL.Path, "/SendInput") {
		web.Drain(r)
		_ = connect.NewErrorWriter().Write(w, r, c.toConnect(r.Context(), web.Invalid("one call can have 6 MB of input; send it in parts"))) // The client has gone.
		return nil
	}
	if r.Header.Get(timeoutHeader) == "0" {
		r.Header.Del(timeoutHeader) // To the SDK it means none.
	}
	handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callKey{}, c)))
	return nil
}

// turnFor waits until a key has room for a request that holds much memory, or one of the supervisor's
// file calls, for as long as its client likes. All keys share those. Each kind has its own
// count, so that downloads which feed uploads cannot keep them out.
func (s *Service) turnFor(r *http.Request, key string) (done func(), _ error) {
	const turns, inputStreams, small = 16, 128, 64 << 10
	kind := r.URL.Path
	switch {
	case kind == "/files" && r.Method == http.MethodPost:
		kind = "upload"
	case kind == "/files":
	case strings.HasSuffix(kind, "/StreamInput"):
		if done, ok := s.costly.Take(key+kind, inputStreams); ok {
			return done, nil
		}
		return nil, web.Errorf(http.StatusTooManyRequests, "this key has %d streams of input, which is the most", inputStreams)
	case strings.HasSuffix(kind, "/Start"), strings.HasSuffix(kind, "/Connect"), strings.HasSuffix(kind, "/WatchDir"):
		return func() {}, nil
	case !strings.HasSuffix(kind, "/ListDir") && r.ContentLength >= 0 && r.ContentLength <= small:
		return func() {}, nil
	}
	return s.costly.Wait(r.Context(), key+kind, turns)
}

func (s *Service) authenticate(r *http.Request, id string) (*node.Sandbox, error) {
	token := r.Header.Get(access.AccessTokenHeader)
	switch {
	case token == "" && IsSigned(r):
		return Signer(r, s.node, id)
	case token == "" || id == "":
		return nil, web.Errorf(http.StatusUnauthorized, "the request must name a sandbox, and have its token in %s", access.AccessTokenHeader)
	}
	return access.Find(r.Context(), s.node, id, func(sandbox *node.Sandbox) bool { return access.Equal(token, sandbox.AccessToken) }, access.ErrGone)
}

// userOf returns the user that a request names, if any. A signature covers only the query's.
func userOf(r *http.Request) string {
	if r.URL.Path == "/files" {
		return r.URL.Query().Get("username")
	}
	user, _, _ := r.BasicAuth()
	return user
}
