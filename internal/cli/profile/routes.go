package profile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/policy"
)

// Placeholder is what an agent has in place of its key.
const Placeholder = "cordon-placeholder"

func routeURL(name string) string { return toolchain.BrokerURL + "/" + name }

// route returns the spec's route of that name, for a profile to fill in what the
// user has left empty.
func (a *applier) route(p *Profile, name string) (*cordonv1.Route, error) {
	if other := a.routes[name]; other != "" {
		return nil, fmt.Errorf("the profile %s has a route named %s too; use one of them", other, name)
	}
	a.routes[name] = p.Name
	if i := slices.IndexFunc(a.spec.Routes, func(r *cordonv1.Route) bool { return r.GetName() == name }); i >= 0 {
		return a.spec.Routes[i], nil
	}
	route := &cordonv1.Route{Name: name}
	a.spec.Routes = append(a.spec.Routes, route)
	return route, nil
}

func (a *applier) addRoutes(ctx context.Context, p *Profile) error {
	for _, r := range p.Routes {
		route, err := a.route(p, r.Name)
		if err == nil {
			err = a.fillRoute(ctx, route, r)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (a *applier) fillRoute(ctx context.Context, route *cordonv1.Route, r Route) error {
	key, err := a.chooseKey(route, r)
	if err != nil {
		return err
	}
	for _, key := range r.Keys {
		a.secrets = append(a.secrets, strings.TrimSpace(a.env.Get(key.Env)))
	}
	a.setEnv(key.Env, Placeholder)
	if r.URLEnv != "" {
		a.setEnv(r.URLEnv, routeURL(r.Name))
	}
	limit(route, r.Methods, r.Paths)
	if route.GetSecret().GetOperator() != "" {
		return nil
	}
	if route.Header == "" {
		route.Header = key.Header
		form, _ := key.form() // Parse has checked it.
		route.Form = cmp.Or(route.Form, form)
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
	if file := a.env.Get(r.CAEnv); route.CaFile == "" && file != "" {
		certificates, err := a.env.Certificates(file)
		if errors.Is(err, userenv.ErrUntrusted) {
			a.Notices = append(a.Notices, fmt.Sprintf("%s is ignored: %v", r.CAEnv, err))
			return nil
		} else if err != nil {
			return fmt.Errorf("%s: %w", r.CAEnv, err)
		}
		route.CaFile, err = a.store.file(string(certificates))
		return err
	}
	return nil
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
			route.Secret = secretValue(value)
			return key, nil
		}
		names = append(names, key.Env)
	}
	if own {
		return r.Keys[0], nil
	}
	return Key{}, fmt.Errorf("there is no key: export %s, or give --route name=%s,file=FILE", strings.Join(names, " or "), r.Name)
}

func secretValue(value string) *cordonv1.Secret {
	return &cordonv1.Secret{Source: &cordonv1.Secret_Value{Value: value}}
}

// limit sets a route's methods and paths, unless the user has.
func limit(route *cordonv1.Route, methods, paths []string) {
	if route.Methods == nil {
		route.Methods = methods
	}
	if route.Paths == nil {
		route.Paths = paths
	}
}

func (a *applier) addToolchain(ctx context.Context, p *Profile, answer *toolchain.Answer) error {
	for _, r := range answer.Routes {
		route, err := a.route(p, r.Name)
		if err != nil {
			return err
		}
		// A token that installs can often publish too.
		limit(route, []string{http.MethodGet, http.MethodHead}, r.Paths)
		// Registries give their files' URLs in full.
		route.RewriteUrls = true
		a.secrets = append(a.secrets, r.Secret, r.Password())
		if route.GetSecret().GetOperator() != "" {
			continue
		}
		if route.GetSecret().GetSource() == nil {
			route.Secret = secretValue(r.Secret)
		}
		form, _ := Key{Form: r.Scheme}.form() // The schemes are named after the forms.
		route.Url, route.Form = cmp.Or(route.Url, r.Origin), cmp.Or(route.Form, form)
		if route.CaFile == "" && answer.Certificates != nil {
			if route.CaFile, err = a.store.file(string(answer.Certificates)); err != nil {
				return err
			}
		}
		if u, err := url.Parse(r.Origin); err == nil {
			a.allowIntranet(ctx, u.Hostname())
		}
	}
	if a.allow(answer.Hosts...) {
		for _, rule := range answer.Hosts {
			// A host that a public registry names gets no access to the caller's own
			// network.
			if registry := answer.NamedBy[rule]; registry == "" || slices.ContainsFunc(resolve(ctx, registry), isLocal) {
				host, _, _ := net.SplitHostPort(rule)
				a.allowIntranet(ctx, host)
			}
		}
	}
	for name, value := range answer.Env {
		if value != "" {
			a.setEnv(name, value)
		}
	}
	for file, content := range answer.Files {
		a.files[file] = content
	}
	for _, dir := range answer.Dirs {
		a.install.Show(dir)
	}
	a.sensitive, a.Notices = append(a.sensitive, answer.Sensitive...), append(a.Notices, answer.Notices...)
	return nil
}

func (a *applier) network() *cordonv1.Network {
	if a.spec.Network == nil {
		a.spec.Network = &cordonv1.Network{}
	}
	return a.spec.Network
}

// allow adds rules, unless the user has asked for no network.
func (a *applier) allow(rules ...string) bool {
	if a.spec.GetNetwork().GetMode() == cordonv1.NetworkMode_NETWORK_MODE_NONE {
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
func resolve(ctx context.Context, host string) []netip.Addr {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	return addresses
}

// allowIntranet allows the private addresses of a host from the caller's own settings,
// such as a company's mirror.
func (a *applier) allowIntranet(ctx context.Context, host string) {
	var addresses []string
	for _, addr := range resolve(ctx, host) {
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
