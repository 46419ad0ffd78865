package fleet

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/remote/web"
)

// forward passes a request to a node, and its answer back, each as it comes.
func (f *Fleet) forward(w http.ResponseWriter, r *http.Request, to *member) {
	if to == f.self {
		f.serveHere(w, r)
		return
	}
	note := web.NoteOf(r)
	note.Route = routeForwarded
	ctx, release := drainingAtStop(r)
	defer release()
	transport, ctx, done, err := to.begin(ctx)
	if err != nil {
		fail(w, r, to.unreachable(err))
		return
	}
	defer done()
	// The other node knows whose request it is, and so how long its body may pause.
	web.AllowIdleBody(r)
	body := &clientBody{body: r.Body, control: http.NewResponseController(w)}
	body.ended.Store(r.ContentLength == 0)
	_ = body.control.EnableFullDuplex() // It fails only for a writer that is not the server's.
	defer body.abandon()
	// A connection with part of a body unread cannot take another request.
	closeIfUnread := func(header http.Header) {
		if !body.ended.Load() {
			header.Set("Connection", "close")
		}
	}
	explain := func(err error) error { return to.unreachable(cmp.Or(context.Cause(ctx), err)) }
	out := r.WithContext(ctx)
	out.Body = body
	(&httputil.ReverseProxy{
		Transport: transport, BufferPool: &f.buffers, ErrorLog: slog.NewLogLogger(f.log.Handler(), slog.LevelDebug),
		Rewrite: func(p *httputil.ProxyRequest) {
			to.address(p.Out, p.In)
			for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
				if values := p.In.Header[name]; values != nil {
					p.Out.Header[name] = values
				}
			}
		},
		ModifyResponse: func(response *http.Response) error {
			note.Quiet = true // It is in the other node's audit log.
			closeIfUnread(response.Header)
			if response.Header["Content-Type"] == nil {
				w.Header()["Content-Type"] = nil // Or one would be guessed.
			} else if isStream(response.Header) && response.ContentLength < 0 {
				response.Body = &explainedStream{ReadCloser: response.Body, explain: explain}
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			closeIfUnread(w.Header())
			fail(w, r, explain(err))
		},
	}).ServeHTTP(w, out)
}

// drainingAtStop returns the context for a forwarded request. When this server stops, a stream of
// events is not cut here, which would lose those on their way: the other node is told to end it.
func drainingAtStop(r *http.Request) (_ context.Context, release func()) {
	if !isStream(r.Header) {
		return r.Context(), func() {}
	}
	var conn atomic.Pointer[tls.Conn]
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.Context()))
	stop := context.AfterFunc(r.Context(), func() {
		if c := conn.Load(); c == nil || !errors.Is(context.Cause(r.Context()), web.ErrStopping) || c.CloseWrite() != nil {
			cancel()
		}
	})
	trace := &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) { conn.Store(got.Conn.(*tls.Conn)) }}
	return httptrace.WithClientTrace(ctx, trace), func() { stop(); cancel() }
}

func isStream(header http.Header) bool {
	return strings.HasPrefix(header.Get("Content-Type"), "application/connect+")
}

// clientBody is a request's body, which the transport may still be reading when the answer has ended.
type clientBody struct {
	body    io.Reader
	control *http.ResponseController
	// ended says that all of it has been read.
	ended atomic.Bool
	// reading is held during a Read, and for good by abandon.
	reading sync.Mutex
}

func (b *clientBody) Read(p []byte) (int, error) {
	if b.ended.Load() {
		return 0, io.EOF
	}
	if !b.reading.TryLock() {
		return 0, http.ErrBodyReadAfterClose
	}
	defer b.reading.Unlock()
	n, err := b.body.Read(p)
	b.ended.Store(err == io.EOF)
	return n, err
}

// Close is left to the server, since it would wait for a Read.
func (b *clientBody) Close() error { return nil }

// abandon interrupts a Read, and lets no other begin. Otherwise a client with no key could hold a
// connection for ever, by never ending the body of a request that has been refused.
func (b *clientBody) abandon() {
	for !b.ended.Load() {
		if b.reading.TryLock() {
			_ = b.control.SetReadDeadline(time.Now().Add(lingerTimeout))
			return
		}
		_ = b.control.SetReadDeadline(time.Now())
		time.Sleep(time.Millisecond)
	}
}

// lingerTimeout bounds the server's own reading of what is left of a body.
const lingerTimeout = time.Second

// bufferPool is an httputil.BufferPool.
type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get() []byte {
	if buffer, ok := p.pool.Get().(*[bufferSize]byte); ok {
		return buffer[:]
	}
	return make([]byte, bufferSize)
}

func (p *bufferPool) Put(buffer []byte) { p.pool.Put((*[bufferSize]byte)(buffer)) }
