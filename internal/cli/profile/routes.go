package profile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/policy"
)

const (
	// Placeholder is what an agent has in place of its key.
	Placeholder = "cordon-placeholder"
	// brokerPort is where routes begin on a sandbox's loopback.
	brokerPort = 8787
)

func routeURL(name string) string { return fmt.Sprintf("http://127.0.0.1:%d/%s", brokerPort, name) }

// addCredentials adds the routes and the secrets that a profile declares.
func (a *applier) addCredentials(ctx context.Context, p *Profile) error {
	for _, r := range p.Routes {
		if other := a.routes[r.Name]; other != "" {
			return fmt.Errorf("the profile %s has a route named %s too; use one of them", other, r.Name)
		}
		if err := a.addRoute(ctx, p, r); err != nil {
			return err
		}
	}
	return a.addSecrets(ctx, p)
}

// addRoute gives the agent its way to the model: a login, a key at the real address, or a route. The
// profile fills in what the user's route of that name has left empty.
func (a *applier) addRoute(ctx context.Context, p *Profile, r Route) error {
	route := &cordonv1.Route{Name: r.Name}
	own := slices.IndexFunc(a.spec.Routes, func(route *cordonv1.Route) bool { return route.GetName() == r.Name })
	if own >= 0 {
		route = a.spec.Routes[own]
	}
	for _, key := range r.Keys {
		a.tokens = append(a.tokens, strings.TrimSpace(a.env.Get(key.Env)))
	}
	switch found, err := a.chooseLogin(p, r, route); {
	case err != nil:
		return err
	case found != nil:
		a.spec.Routes = slices.DeleteFunc(a.spec.Routes, func(other *cordonv1.Route) bool { return other == route })
		return a.addLogin(ctx, p, r, route, found)
	}
	ownSecret := a.ownSecret(r.Name)
	isReal := own < 0 && !a.isOffline() && !a.optional && ownSecret.GetSecret().GetOperator() == "" &&
		(a.isAgent(p) || slices.ContainsFunc(a.headers(r), header.isSecret))
	if isReal {
		route.Secret = ownSecret.GetSecret()
	}
	if err := cmp.Or(a.fillKey(route, r), a.fillUpstream(ctx, route, r)); err != nil {
		return err
	}
	var err error
	if isReal {
		err = a.addKeyAtRealAddress(p, r, route)
	} else {
		if a.routes[r.Name] = p.Name; own < 0 {
			a.spec.Routes = append(a.spec.Routes, route)
		}
		a.setEnv(r.URLEnv, routeURL(r.Name))
		err = a.addHeaders(p, r, nil)
	}
	return cmp.Or(err, a.addFiles(p, a.files, r.Files))
}

// fillKey gives a route its secret and its header, and the agent a placeholder.
func (a *applier) fillKey(route *cordonv1.Route, r Route) error {
	key, err := a.chooseKey(route, r)
	if err != nil {
		return err
	}
	a.setEnv(key.Env, Placeholder)
	if route.Header == "" && route.GetSecret().GetOperator() == "" {
		route.Header = key.Header
		form, _ := parseForm(key.Form) // Parse has checked it.
		route.Form = cmp.Or(route.Form, form)
	}
	return nil
}

// fillUpstream gives a route its requests, its URL and its certificates.
func (a *applier) fillUpstream(ctx context.Context, route *cordonv1.Route, r Route) (err error) {
	if route.Methods == nil {
		route.Methods = r.Methods
	}
	if route.Paths == nil {
		route.Paths = r.Paths
	}
	if route.GetSecret().GetOperator() != "" {
		return nil
	}
	if own := a.env.Get(r.URLEnv); route.Url == "" && own != "" {
		u, err := url.Parse(own)
		if err != nil || u.Scheme != "https" || u.User != nil {
			return fmt.Errorf("your %s is not https://HOST[/PATH], and a key is sent nowhere else; correct or unset it", r.URLEnv)
		}
		route.Url = own
		a.allowIntranet(ctx, u.Hostname())
	}
	route.Url = cmp.Or(route.Url, r.URL)
	if route.CaFile == "" {
		route.CaFile, err = a.caFile(r.CAEnv)
	}
	return err
}

// caFile returns a file with the host's certificates and those in the file that the caller's
// variable names. It returns "" if the variable is unset or leads into the repository.
func (a *applier) caFile(variable string) (string, error) {
	if a.env.Get(variable) == "" {
		return "", nil
	}
	certificates, err := a.env.Certificates(a.env.Get(variable))
	if errors.Is(err, userenv.ErrUntrusted) {
		a.Notices = append(a.Notices, fmt.Sprintf("%s is ignored: %v", variable, err))
		return "", nil
	} else if err != nil {
		return "", fmt.Errorf("%s: %w", variable, err)
	}
	return a.store.file(string(certificates))
}

// chooseKey returns the first of a route's keys that the caller has. It also sets the
// route's secret, unless the user has given one.
func (a *applier) chooseKey(route *cordonv1.Route, r Route) (Key, error) {
	own := route.GetSecret().GetSource() != nil
	var names []string
	for _, key := range r.Keys {
		switch value := a.env.Get(key.Env); {
		case own && key.Env == route.GetSecret().GetEnv():
			return key, nil
		case !own && value != "":
			route.Secret = client.SecretValue(value)
			route.Secret.ValueFrom = key.Env
			return key, nil
		}
		names = append(names, key.Env)
	}
	if own {
		return r.Keys[0], nil
	}
	if r.Login != nil && r.Login.How != "" {
		return Key{}, fmt.Errorf("there is no key and no login: outside the sandbox, %s; or export %s, or give --route name=%s,file=FILE", r.Login.How, strings.Join(names, " or "), r.Name)
	}
	return Key{}, fmt.Errorf("there is no key: export %s, or give --route name=%s,file=FILE", strings.Join(names, " or "), r.Name)
}

func (a *applier) network() *cordonv1.Network {
	if a.spec.Network == nil {
		a.spec.Network = &cordonv1.Network{}
	}
	return a.spec.Network
}

func (a *applier) isOffline() bool {
	return a.spec.GetNetwork().GetMode() == cordonv1.NetworkMode_NETWORK_MODE_NONE
}

// allow adds rules, unless the user has asked for no network.
func (a *applier) allow(rules ...string) bool {
	if a.isOffline() {
		return false
	}
	for _, rule := range rules {
		if !slices.Contains(a.network().Allow, rule) {
			a.network().Allow = append(a.network().Allow, rule)
		}
	}
	return true
}

func isLocal(addr netip.Addr) bool { return policy.IsIntranet(addr) || addr.IsLoopback() }

// resolve returns a host's addresses, or none on failure, which the gateway reports when
// the host is used.
func (a *applier) resolve(ctx context.Context, host string) []netip.Addr {
	lookup, _ := a.lookups.LoadOrStore(host, sync.OnceValue(func() []netip.Addr {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		return addresses
	}))
	return lookup.(func() []netip.Addr)()
}

// allowIntranet allows the private addresses of a host from the caller's own settings,
// such as a company's mirror.
func (a *applier) allowIntranet(ctx context.Context, host string) {
	var addresses []string
	for _, addr := range a.resolve(ctx, host) {
		if text := addr.Unmap().String(); policy.IsIntranet(addr) && !slices.Contains(a.network().AllowPrivate, text) {
			addresses = append(addresses, text)
		}
	}
	if addresses != nil {
		// Sorted, so that a repeated launch has the same spec.
		slices.Sort(addresses)
		a.network().AllowPrivate = append(a.network().AllowPrivate, addresses...)
	}
}
