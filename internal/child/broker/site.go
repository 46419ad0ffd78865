package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/broker/graphql"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
)

// A Site is a host at its real address, as one connection of the workload's has reached it.
type Site interface {
	Target() policy.Target
	// Begin is called for each request, before anything is decided about it.
	Begin()
	// Admit applies the sandbox's rules to a request, and reports a refusal itself. Unless it
	// fails, done must be called when the request is over.
	Admit(method, path string) (done func(), err error)
	// StillAllows reports whether one of rules, or a part of one, is in force and allows a request.
	StillAllows(rules []policy.Rule, method, path string) bool
	// Dial connects to the host, beneath TLS.
	Dial() (net.Conn, error)
}

// A siteConn is what a request knows of the connection that it came on.
type siteConn struct {
	Site
	secure bool
}

// siteKey is the context key of a request's *siteConn.
type siteKey struct{}

func siteOf(ctx context.Context) *siteConn {
	site, _ := ctx.Value(siteKey{}).(*siteConn)
	return site
}

// ServeSite serves a connection to a host's real address, and returns once it is closed.
// handshake ends its TLS, and is nil if it has none. Its error is ServeSite's.
func (b *Broker) ServeSite(conn net.Conn, site Site, handshake func(net.Conn) (net.Conn, error)) (err error) {
	closed := make(chan struct{})
	conn = OnClose(conn, func() { close(closed) })
	if handshake != nil {
		if conn, err = handshake(conn); err != nil {
			return err
		}
	}
	b.sites.Store(conn, &siteConn{site, handshake != nil})
	defer b.sites.Delete(conn)
	b.incoming.hand(conn, closed)
	return nil
}

// withSite adds a connection's site, if it has one, to the context of its requests.
func (b *Broker) withSite(ctx context.Context, conn net.Conn) context.Context {
	if site, ok := b.sites.Load(conn); ok {
		return context.WithValue(ctx, siteKey{}, site)
	}
	return ctx
}

// serveSite serves a request to a host's real address. path is as the client wrote it.
func (b *Broker) serveSite(w http.ResponseWriter, r *http.Request, site *siteConn, path string) {
	site.Begin()
	x := b.newExchange(r, path)
	x.site, x.target, x.account, x.endpoint = site, site.Target(), b.unnamed, b.anonymous
	slots := b.secretsFor(site)
	err := checkRequest(r, path)
	if err == nil {
		x.host, err = checkHost(r, x.target)
	}
	if err != nil {
		x.refuse(w, Forbidden, err)
		return
	}
	done, err := site.Admit(r.Method, path)
	if err != nil {
		for _, s := range slots {
			atomic.AddUint64(&s.account.usage.RefusedRequests, 1)
		}
		x.writeRefusal(w, Forbidden, err)
		return
	}
	defer done()
	b.pass(w, x, func() error { return b.chooseSecrets(x, slots) })
}

// checkHost returns the host of a request's URL, or an error if the request names another host
// than the one that was dialled, which may be another site of the same server.
func checkHost(r *http.Request, t policy.Target) (string, error) {
	if !strings.HasPrefix(r.RequestURI, "/") {
		return "", errors.New("write the request's path alone, with no host")
	}
	u, port := url.URL{Host: cmp.Or(r.Host, t.String())}, strconv.Itoa(int(t.Port))
	named, _ := policy.TargetOf(u.Hostname(), policy.TCP, t.Port)
	isLoopback := t.Name == policy.Localhost && named.Addr.IsLoopback()
	if named != t && !isLoopback || cmp.Or(u.Port(), port) != port {
		return "", fmt.Errorf("its Host is %.100s, which is not the host that was dialled", r.Host)
	}
	return named.String(), nil
}

// secretsFor returns the secrets for a site. Where the operator has one, the caller's do not count:
// their roots could lead it astray, and masking them could uncover it.
func (b *Broker) secretsFor(site *siteConn) (slots []*slot) {
	var operators []*slot
	for _, s := range *b.slots.Load() {
		switch e := s.endpoint.Load(); {
		case e.Operator && e.AtRealAddress() && e.target == site.Target():
			operators = append(operators, s)
		case !e.Operator && site.secure && slices.ContainsFunc(e.Rules, func(r policy.Rule) bool { return r.Reaches(site.Target()) }):
			slots = append(slots, s)
		}
	}
	if operators != nil {
		return operators
	}
	return slots
}

// covers returns an error unless a secret may be used for a request to one of its hosts.
func (e *endpoint) covers(x *exchange) error {
	method := x.request.Method
	if !x.site.secure || e.Operator && e.target != x.target || !e.hasRuleFor(x.target, method, x.path) {
		var rules []string
		for _, r := range e.Rules[:min(len(e.Rules), 8)] {
			rules = append(rules, r.String())
		}
		return fmt.Errorf("it is only for %s", strings.Join(rules, ", "))
	}
	if !e.Operator && !x.site.StillAllows(e.Rules, method, x.path) {
		return errors.New("its rule for this host has been revoked, or has expired; the user can add the host to the secret again")
	}
	_, base := e.Split()
	if !(scope.Scope{Paths: []string{base + "/**"}}).PermitsPath(x.path) || !strings.HasPrefix(x.path, base) {
		return fmt.Errorf("it is only for %s/**", e.URL)
	}
	if err := e.permits(method, x.path[len(base):]); err != nil || !e.NoMutations {
		return err
	}
	return graphql.CheckReadOnly(x.request, x.replay.whole)
}

// chooseSecrets works out which of a host's secrets a request gets. The first of them, or one that
// has a budget, becomes the exchange's endpoint and account.
func (b *Broker) chooseSecrets(x *exchange, slots []*slot) error {
	x.slot, x.endpoint, x.account, x.swaps, x.refresh, x.secrets, x.headers = nil, b.anonymous, b.unnamed, nil, nil, nil, nil
	// A reply is searched for every secret of its host, which may have stored one.
	defer func() {
		for _, s := range slots {
			x.secrets = slices.Concat(x.secrets, s.endpoint.Load().secrets, s.login.secrets())
		}
	}()
	var used, ruled []*slot
	var rules []*route.Route
	plain := slices.DeleteFunc(slices.Clone(slots), func(s *slot) bool { e := s.endpoint.Load(); return e.Git != nil || e.Headers != nil })
	for _, s := range slots {
		e := s.endpoint.Load()
		if x.link == b.anonymous.link && !e.Operator && e.CA != nil {
			x.endpoint = &endpoint{link: e.link} // the host needs these roots, with the secret or without
		}
		if e.Headers != nil && e.hasRuleFor(x.target, x.request.Method, x.path) {
			ruled, rules = append(ruled, s), append(rules, &e.Route)
		}
		if e.Git != nil || e.Headers != nil {
			continue
		}
		swap := swap{endpoint: e, secret: string(e.Secret), placeholder: e.placeholderIn(x.request.Header, len(plain) == 1)}
		// The operator's secret is all that lets a sandbox past the ceiling to its host.
		isAsked := swap.placeholder != "" || e.Operator
		if e.isTokenRequest(x) {
			x.refresh, used = s, append(used, s)
			continue
		}
		if !isAsked && e.Header == "" || !e.Operator && e.Header != "" && x.setsHeaderNamed(e.Header) {
			continue
		}
		err := e.covers(x)
		if err == nil && e.Login != nil {
			swap.secret, err = s.login.accessToken()
		}
		if err != nil && isAsked {
			x.use(s, e)
			return err
		} else if err == nil && swap.secret != "" {
			x.swaps, used = append(x.swaps, swap), append(used, s)
		}
	}
	if len(used) == 0 {
		if err := x.lendGit(slots); err != nil || x.slot != nil || len(ruled) == 0 {
			return err
		}
	}
	x.headers = route.MergeHeaders(rules, x.target)
	return x.useAll(append(used, ruled...))
}

// useAll charges the exchange to the first of its secrets that has a budget, or else to the first,
// and counts it as a request of the others.
func (x *exchange) useAll(used []*slot) error {
	first := used[max(0, slices.IndexFunc(used, func(s *slot) bool { return s.account.hasBudget() }))]
	x.use(first, first.endpoint.Load())
	for _, swap := range x.swaps {
		if swap.Name == x.Name {
			x.endpoint = swap.endpoint
		}
	}
	// Whoever chooses the roots could learn a secret.
	if i := slices.IndexFunc(used, func(s *slot) bool { return !slices.Equal(s.endpoint.Load().CA, x.CA) }); i >= 0 {
		return fmt.Errorf("it cannot share a request with the secret %s, which has other certificates; give both the same ca, or leave one out", used[i].name)
	}
	for _, s := range used {
		if s != first {
			atomic.AddUint64(&s.account.usage.Requests, 1)
		}
	}
	return nil
}
