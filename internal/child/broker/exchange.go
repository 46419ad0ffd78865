package broker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
)

// An exchange is one request to a route, with its reply.
type exchange struct {
	*endpoint
	path      string
	request   *http.Request
	account   *account
	allowance allowance
	report    func(Report)
	buffers   *bufferPool
	readAhead *atomic.Int64

	// The rest is set once the request has been let through.
	reservation *reservation
	ctx         context.Context
	cancel      context.CancelFunc
	body        *requestBody
	response    *http.Response // nil until there is one
	finished    sync.Once
}

// refuse answers a request that may not pass.
func (x *exchange) refuse(w http.ResponseWriter, outcome Outcome, err error) {
	atomic.AddUint64(&x.account.usage.RefusedRequests, 1)
	x.report(Report{Outcome: outcome, Route: x.Name, Detail: err.Error(), Err: err})
	status, code := http.StatusForbidden, "route_forbids"
	switch outcome {
	case OverBudget:
		status, code = spentStatus(x.path), "budget_exceeded"
	case OverQuota:
		status, code = spentStatus(x.path), quotaExceeded
	}
	writeError(w, status, code, "route "+x.Name+": "+err.Error())
}

func (x *exchange) countSent(n int)     { atomic.AddUint64(&x.account.usage.TxBytes, uint64(n)) }
func (x *exchange) countReceived(n int) { atomic.AddUint64(&x.account.usage.RxBytes, uint64(n)) }

// sending charges and counts n bytes of the request body before they are sent. If it
// returns an error, they must not be sent.
func (x *exchange) sending(n int, last bool) error {
	if err := x.allowance.spend(int64(n)); err != nil {
		return err
	}
	x.countSent(n)
	x.reservation.sent(n, last)
	return nil
}

func (x *exchange) run(w http.ResponseWriter, body io.ReadCloser) {
	x.ctx, x.cancel = context.WithCancel(x.request.Context())
	defer x.cancel()
	defer context.AfterFunc(x.link.open, x.cancel)()
	defer x.finish(cutShort) // also when a broken reply ends the handler with a panic

	ctx := x.ctx
	if x.allowance.quota != nil {
		// The request's head is prepaid. Count it as spent only once the upstream is reached.
		spendHead := sync.OnceFunc(func() { _ = x.allowance.spend(headSize(x.request)) })
		ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { spendHead() }})
	}
	x.body = &requestBody{ReadCloser: body, sending: x.sending}
	r := x.request.WithContext(ctx)
	r.Body = x.body
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/1 and HTTP/2 both support it
	proxy := httputil.ReverseProxy{
		Transport: x.link.transport, FlushInterval: -1, BufferPool: x.buffers,
		Rewrite:        func(r *httputil.ProxyRequest) { x.rewrite(r, x.path) },
		ModifyResponse: x.answer,
		ErrorHandler:   x.fail,
	}
	proxy.ServeHTTP(replyWriter{w, x}, r)
}

// answer prepares the upstream's reply for the workload.
func (x *exchange) answer(res *http.Response) error {
	x.response = res
	if res.StatusCode >= http.StatusMultipleChoices {
		x.reservation.close(unserved)
	}
	if location := res.Header.Get("Location"); location != "" {
		res.Header.Set("Location", x.relocate(location))
	}
	if res.StatusCode != http.StatusSwitchingProtocols {
		res.Body = x.replyBody()
		return nil
	}
	conn, ok := res.Body.(io.ReadWriteCloser)
	if !ok || res.Request.Header.Get("Upgrade") == "" {
		return errors.New("it switched protocols unasked")
	}
	// Clean the headers here: a 101 response is written straight to the connection, bypassing
	// replyWriter.
	x.cleanHeader(res.Header)
	res.Status, res.Body = "", newSocket(x, conn)
	return nil
}

func (x *exchange) replyBody() io.ReadCloser {
	body, h := newReply(x), x.response.Header
	if !x.RewriteURLs || !hasLinks(x.response) {
		return body
	}
	body.decompress = true
	h.Del("Content-Encoding")
	h.Del("Content-Length")
	return &urlRewriter{ReadCloser: body, from: []byte(x.URL), to: []byte("http://" + x.request.Host + "/" + x.Name)}
}

func (x *exchange) cleanHeader(h http.Header) {
	// Drop cookies: a session cookie is a credential too.
	h.Del("Set-Cookie")
	x.secrets.maskHeader(h)
}

// relocate rewrites a redirect's Location. A location under the route's URL becomes a path
// through the route, and any other becomes an absolute URL.
func (x *exchange) relocate(location string) string {
	from, err := url.Parse(x.URL + x.path)
	if err != nil {
		return location
	}
	to, err := from.Parse(location)
	if err != nil {
		return location
	}
	if rest, ok := strings.CutPrefix(to.String(), x.URL); ok && (rest == "" || strings.ContainsAny(rest[:1], "/?#")) {
		return "/" + x.Name + rest
	}
	if strings.HasPrefix(location, "/") || strings.HasPrefix(location, ".") {
		return to.String()
	}
	return location
}

// fail answers a request that got no reply.
func (x *exchange) fail(w http.ResponseWriter, _ *http.Request, err error) {
	if x.request.Context().Err() != nil {
		// A client that has only half-closed must not take silence for a success.
		panic(http.ErrAbortHandler)
	}
	x.reservation.close(unserved)
	if refused := x.allowance.err(); refused != nil {
		x.refuse(w, OverQuota, refused)
		return
	}
	if x.link.open.Err() != nil {
		err = errors.New("the operator has changed or withdrawn the route")
	}
	detail := x.failed(err)
	status, code := http.StatusBadGateway, "upstream_failed"
	if errors.Is(err, ErrForbidden) {
		status, code = http.StatusForbidden, "route_forbids"
	}
	writeError(w, status, code, fmt.Sprintf("route %s: cannot reach %s: %s", x.Name, x.Target(), detail))
}

// failed reports an error, and returns a description that is safe to show the
// workload.
func (x *exchange) failed(err error) string {
	// Cut the error at its first quotation. net/http quotes unparsable input truncated and
	// escaped, so masking would miss a secret there.
	detail, _, _ := strings.Cut(err.Error(), ` "`)
	detail = x.secrets.maskText(detail)
	x.report(Report{Outcome: Failed, Route: x.Name, Detail: detail, Err: err})
	return detail
}

// finish settles the request's charges for tokens and bytes. Only the first call
// counts.
func (x *exchange) finish(how ending) {
	x.finished.Do(func() {
		if x.response == nil && !x.body.ended.Load() {
			how = unserved
		}
		x.reservation.close(how)
		if x.response != nil {
			if refused := x.allowance.err(); refused != nil && x.response.StatusCode != http.StatusSwitchingProtocols {
				x.report(Report{Outcome: OverQuota, Route: x.Name, Detail: refused.Error(), Err: refused})
			}
			x.report(Report{Outcome: Answered, Route: x.Name, Detail: strconv.Itoa(x.response.StatusCode)})
		}
	})
}

// A replyWriter cleans the headers of every response to the workload, including 1xx responses.
type replyWriter struct {
	http.ResponseWriter
	x *exchange
}

func (w replyWriter) WriteHeader(status int) {
	h, r := w.Header(), w.x.request
	w.x.cleanHeader(h)
	if status >= http.StatusOK {
		if r.ProtoMajor == 1 && r.ContentLength != 0 && !w.x.body.ended.Load() {
			// Close the connection: the unread rest of the body would be taken for the next request.
			h.Set("Connection", "close")
		}
		if h["Content-Type"] == nil {
			h["Content-Type"] = nil // or net/http would guess one
		}
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w replyWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// A bufferPool reuses the copy buffer, which is each request's largest allocation. The
// gateway's heap is so small that these would otherwise cause most of its collections.
type bufferPool struct{ pool sync.Pool }

type copyBuffer = [32 << 10]byte

func (p *bufferPool) Get() []byte {
	if buffer, ok := p.pool.Get().(*copyBuffer); ok {
		return buffer[:]
	}
	return new(copyBuffer)[:]
}

func (p *bufferPool) Put(buffer []byte) { p.pool.Put((*copyBuffer)(buffer)) }
