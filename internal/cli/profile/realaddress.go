package profile

import (
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/home"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/model/scope"
)

// An agent that is given another base URL takes it for a proxy, and turns some of its features off. So
// where it can, a profile's route becomes a secret at the upstream's real address.

// useRealAddress tells the agent to call a route's upstream itself, and returns the rules for those requests.
func (a *applier) useRealAddress(route *cordonv1.Route, r Route) []string {
	a.urls[r.Name] = route.GetUrl()
	u, _ := url.Parse(route.GetUrl()) // Parse or fillUpstream has checked it.
	requests := scope.Scope{Methods: route.GetMethods()}
	for _, pattern := range route.GetPaths() {
		requests.Paths = append(requests.Paths, strings.TrimSuffix(u.Path, "/")+pattern)
	}
	if requests.Paths == nil {
		requests.Paths = []string{strings.TrimSuffix(u.Path, "/") + "/**"}
	}
	rules := requests.Entries([]string{toolchain.HostPort(u)})
	if strings.TrimSuffix(route.GetUrl(), "/") == r.URL {
		return append(rules, r.Hosts...)
	}
	a.setEnv(r.URLEnv, route.GetUrl())
	return rules
}

// addKeyAtRealAddress adds a secret in place of a route that has been filled in.
func (a *applier) addKeyAtRealAddress(p *Profile, r Route, route *cordonv1.Route) error {
	secret := &cordonv1.HostSecret{
		Name: r.Name, Secret: route.GetSecret(), Hosts: a.useRealAddress(route, r), Header: route.GetHeader(), Form: route.GetForm(), CaFile: route.GetCaFile(),
	}
	if secret.Header == "" {
		secret.Header = "Authorization"
	}
	if err := a.addSecret(p, secret, ""); err != nil {
		return err
	}
	return a.addHeaders(p, r, secret)
}

// A header is one of the user's own for an agent's requests.
type header struct{ name, value string }

// headers returns the headers in the user's variable: "NAME: VALUE" on each line, or with commas between.
func (a *applier) headers(r Route) (headers []header) {
	for text := range strings.SplitSeq(a.env.Get(r.HeadersEnv), r.headerSeparator()) {
		if name, value, ok := strings.Cut(text, ":"); ok {
			headers = append(headers, header{strings.TrimSpace(name), strings.TrimSpace(value)})
		} else if last := len(headers) - 1; last >= 0 && r.HeadersComma {
			headers[last].value += "," + text
		}
	}
	return headers
}

func (r Route) headerSeparator() string {
	if r.HeadersComma {
		return ","
	}
	return "\n"
}

func (h header) isSecret() bool { return home.IsSecret(h.name, h.value) }

// addHeaders passes the user's headers on. One that holds a credential becomes a secret for the same
// requests as key, which is nil if those go by a route.
func (a *applier) addHeaders(p *Profile, r Route, key *cordonv1.HostSecret) error {
	var inside []string
	for i, h := range a.headers(r) {
		switch {
		case !h.isSecret():
		case key == nil:
			a.Notices = append(a.Notices, fmt.Sprintf("the header %s in your %s is left out: it may hold a secret, and the route %s can keep only its own key outside", h.name, r.HeadersEnv, r.Name))
			continue
		default:
			name, scheme := fmt.Sprintf("%s-header-%d", r.Name, i+1), ""
			if first, rest, ok := strings.Cut(h.value, " "); ok && slices.Contains([]string{"bearer", "token"}, strings.ToLower(first)) {
				scheme, h.value = first+" ", rest
			}
			secret := &cordonv1.HostSecret{
				Name: name, Secret: client.SecretValue(h.value), Placeholder: toolchain.Placeholder(name), Hosts: key.GetHosts(), CaFile: key.GetCaFile(),
			}
			if err := a.addSecret(p, secret, ""); err != nil {
				return err
			}
			h.value = scheme + secret.GetPlaceholder()
		}
		inside = append(inside, h.name+": "+h.value)
	}
	if inside != nil {
		a.setEnv(r.HeadersEnv, strings.Join(inside, r.headerSeparator()))
	}
	return nil
}
