package broker

import (
	"cmp"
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

	"github.com/cordon/cordon/internal/child/broker/refuse"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// An exchange is one request to a route or a site, with its reply.
type exchange struct {
	// path is as the client wrote it, less a route's name.
	path    string
	request *http.Request
	replay  *replayedBody
	// site is nil on a route. host is its name and port, as the request has them.
	site   *siteConn
	host   string
	target policy.Target

	// The endpoint and the account are those of slot, which is nil if the request gets no secret.
	slot *slot
	*endpoint
	account *account
	swaps   []swap
	headers map[string]route.Secret // those of header rules
	// refresh is the login whose token endpoint the request is for, if any.
	refresh *slot
	// secrets are what the reply is searched for.
	secrets secrets

	allowance allowance
	report    func(Report)
	buffers   *bufferPools
	readAhead *atomic.Int64

	// The rest is set once the request has been let through.
	reservation *reservation
	ctx         context.Context
	cancel      context.CancelFunc
	body        *requestBody
	response    *http.Response // nil until there is one
	finished    sync.Once
}

func (x *exchange) use(s *slot, e *endpoint) { x.slot, x.endpoint, x.account = s, e, &s.account }

// tell reports what has come of the request.
func (x *exchange) tell(outcome Outcome, detail string, err error) {
	r := Report{Outcome: outcome, Route: x.Name, Method: x.request.Method, Path: x.secrets.maskText(cmp.Or(x.path, "/")), Detail: detail, Err: err}
	if x.site != nil {
		r.Site = x.target
	}
	x.report(r)
}

// subject names the request in an error for the workload.
func (x *exchange) subject() string {
	if x.site == nil {
		return x.Label()
	}
	request := fmt.Sprintf("%.20s %.200s on %s", x.request.Method, x.path, x.target)
	if x.slot == nil {
		return request
	}
	return request + ", with the " + x.Label()
}

// refuse reports and answers a request that may not pass.
func (x *exchange) refuse(w http.ResponseWriter, outcome Outcome, err error) {
	atomic.AddUint64(&x.account.usage.RefusedRequests, 1)
	if x.site != nil {
		x.tell(outcome, fmt.Sprintf("%.20s %.80s was refused: %v", x.request.Method, x.path, err), err)
	} else {
		x.tell(outcome, err.Error(), err)
	}
	x.writeRefusal(w, outcome, err)
}

func (x *exchange) writeRefusal(w http.ResponseWriter, outcome Outcome, err error) {
	status, code := http.StatusForbidden, x.forbidsCode()
	switch outcome {
	case OverBudget:
		status, code = spentStatus(x.path), "budget_exceeded"
	case OverQuota:
		status, code = spentStatus(x.path), quotaExceeded
	}
	refuse.Write(w, x.request, status, code, x.subject()+": "+err.Error())
}

func (x *exchange) forbidsCode() string {
	if x.site != nil {
		return "rule_forbids"
	}
	return "route_forbids"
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

func (x *exchange) run(w http.ResponseWriter) {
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
	x.body = &requestBody{ReadCloser: x.replay, sending: x.sending}
	r := x.request.WithContext(ctx)
	r.Body = x.body
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/1 and HTTP/2 both support it
	proxy := httputil.ReverseProxy{
		Transport: x.transport(), FlushInterval: -1, BufferPool: replyBuffer{x},
		Rewrite:        x.rewrite,
		ModifyResponse: x.answer,
		ErrorHandler:   x.fail,
	}
	proxy.ServeHTTP(&replyWriter{ResponseWriter: w, x: x}, r)
}

// answer prepares the upstream's reply for the workload.
func (x *exchange) answer(res *http.Response) error {
	x.response = res
	if res.StatusCode == http.StatusUnauthorized && x.Git != nil && x.Secret != "" {
		x.tell(Failed, "the server rejected your git credential; check that git can fetch on the host", nil)
	}
	if res.StatusCode >= http.StatusMultipleChoices {
		x.reservation.close(unserved)
	}
	if location := res.Header.Get("Location"); location != "" && x.site == nil {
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
	if x.slot == nil && len(x.secrets) == 0 {
		return &plainReply{x.response.Body, x} // there is nothing to count or to search for
	}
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
	if x.slot != nil && (x.Headers == nil || len(x.secrets) > 0) {
		h.Del("Set-Cookie") // a session that a secret has opened is a credential too
	}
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
		status, code = http.StatusForbidden, x.forbidsCode()
	}
	refuse.Write(w, x.request, status, code, fmt.Sprintf("%s: the request to %s failed: %s", x.subject(), x.target, detail))
}

// failed reports an error, and returns a description that is safe to show the
// workload.
func (x *exchange) failed(err error) string {
	// Cut the error at its first quotation. net/http quotes unparsable input truncated and
	// escaped, so masking would miss a secret there.
	detail, _, _ := strings.Cut(err.Error(), ` "`)
	detail = x.secrets.maskText(detail)
	x.tell(Failed, detail, err)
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
				x.tell(OverQuota, refused.Error(), refused)
			}
			x.tell(Answered, strconv.Itoa(x.response.StatusCode), nil)
		}
	})
}
