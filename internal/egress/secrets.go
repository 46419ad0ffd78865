package egress

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/egress/authority"
	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/keeper"
)

func authorityRecord() keeper.Record[authority.Authority] {
	return keeper.Record[authority.Authority]{Name: "authority", Version: 1}
}

// Certify gives the sandbox a certificate authority, if its rules or secrets need one that it
// lacks, and has its loopback's ports relayed. It follows Keep or Adopt, once the instance can take Config.Trust.
func (n *Network) Certify() error {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	if err := n.relayPorts(n.currentRules(), nil); err != nil {
		return err
	}
	return n.certify(n.currentRules(), n.cfg.Routes)
}

// certify makes the authority valid for the hosts whose TLS the gateway would end under rules
// and routes, and listens for the routes' ssh connections. The caller holds n.changeMu.
func (n *Network) certify(rules *ruleset.Set, routes []route.Route) error {
	if err := n.listenForGit(routes); err != nil {
		return err
	}
	hosts := authority.Hosts(rules.Policy(), routes)
	if n.authority.Covers(hosts) {
		return nil
	}
	next, err := n.signer().For(hosts)
	if err != nil {
		return err
	}
	if err := n.cfg.Trust(next.PEM()); err != nil {
		return fmt.Errorf("make the sandbox trust its certificate authority: %w", err)
	}
	err = authorityRecord().Save(n.store.Bucket(), next)
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.authority = next; n.gateway != nil {
		n.gateway.RequireInspection()
		n.gateway.SendAfterKeeper(gatewaymsg.Order{Authority: &next.Authority})
	}
	return err
}

// requireInspection ends a gateway that would ignore the methods and paths of rules. The
// caller holds n.mu.
func (n *Network) requireInspection(g *gatewayproc.Gateway) {
	if allow, deny := n.rules.Policy().BindingRules(); len(allow)+len(deny) > 0 {
		g.RequireInspection()
	}
}

// A SecretsChange adds secrets to a sandbox's routes.
type SecretsChange interface {
	// Apply returns routes with the secrets in them, and the names of those secrets.
	Apply(routes []route.Route) (next []route.Route, names []string, err error)
	// Save keeps routes for the next supervisor: those that Apply returned, or else the old ones again.
	Save(routes []route.Route, applied bool) error
}

// UpdateWithSecrets is Update for a change that comes with secrets.
func (n *Network) UpdateWithSecrets(c Change, secrets SecretsChange) (notices []string, err error) {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	old := n.cfg.Routes
	routes, names, err := secrets.Apply(slices.Clone(old))
	if err != nil {
		return nil, err
	}
	next, changes, notices, err := n.currentRules().Apply(c, n.checkFits)
	if err == nil {
		err = n.certify(next, routes)
	}
	if err != nil {
		return nil, requestError("", err)
	}
	for i, r := range old {
		if !r.IsVacant() && r.Name != routes[i].Name {
			changes = append(changes, events.Event{Type: events.RouteChanged, Route: r.Name, Message: r.Label() + ": it was removed"})
		}
	}
	for _, name := range names {
		changes = append(changes, events.Event{Type: events.RouteChanged, Route: name, Message: "secret " + name + ": it was added"})
	}
	if err = secrets.Save(routes, true); err == nil {
		err = n.commit(next, c.Allow, changes)
	}
	if err != nil {
		return nil, requestError("", errors.Join(err, secrets.Save(old, false)))
	}
	if len(routes) > 0 {
		n.setRoutes(routes)
	}
	return notices, nil
}

// serveLogin carries out a step of a login for the gateway.
func (n *Network) serveLogin(session *gatewayproc.Session, r gatewaymsg.Request) error {
	n.mu.Lock()
	routes := n.cfg.Routes
	n.mu.Unlock()
	i := slices.IndexFunc(routes, func(s route.Route) bool { return s.Login != nil && r.Login != nil && s.Name == r.Login.Secret })
	if i < 0 || r.Login.Tokens.Check() != nil {
		return errors.New("no such login, or a malformed token")
	}
	return session.ReplyLater(func(ctx context.Context) (gatewaymsg.Reply, []*os.File) {
		tokens, err := n.cfg.Login(ctx, &routes[i], *r.Login)
		if err != nil {
			return gatewaymsg.Reply{ID: r.ID, Problem: err.Error()}, nil
		}
		if r.Login.Tokens.Access != "" {
			n.cfg.Record(events.Event{Type: events.RouteChanged, Route: routes[i].Name, Message: routes[i].Label() + ": its login has new tokens"})
		}
		return gatewaymsg.Reply{ID: r.ID, OK: true, Tokens: tokens}, nil
	})
}
