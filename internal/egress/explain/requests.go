package explain

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// explainRequest is Explain for what happened on a route, or to a request whose TLS the
// gateway ended. A route needs no rule, so its host stays out of the History.
func (x Explainer) explainRequest(o gatewaymsg.Occurrence) (e events.Event, err error) {
	t, label := o.Target, ""
	switch i := slices.IndexFunc(x.Routes, func(r route.Route) bool { return r.Name == o.Route }); {
	case i >= 0 && !t.HasHost():
		t, label = x.Routes[i].Target(), x.Routes[i].Label()+": "
	case i >= 0:
		label = x.Routes[i].Label() + ": "
	case o.Route != "":
		return e, errors.New("there is no such route")
	case t.HasHost():
	case o.Kind == gatewaymsg.RouteAnswered:
		return events.Event{Type: events.RouteUsed, Message: "too many requests to list"}, nil
	default:
		return events.Event{Type: events.Refused, Reason: events.RouteForbids, Message: o.Detail}, nil
	}
	switch o.Kind {
	case gatewaymsg.RouteAnswered:
		e = About(t, events.RouteUsed, "%s", strings.TrimSpace(o.Method+" "+o.Path+" answered with status "+o.Detail))
		status, _ := strconv.ParseUint(o.Detail, 10, 16)
		e.Status = uint16(status)
	case gatewaymsg.Connected:
		if e = About(t, events.Connected, "connected to %s", t); o.Detail != "" {
			e.Message += " " + o.Detail
		}
	case gatewaymsg.UpstreamFailed:
		e = About(t, events.UpstreamFailed, "the request to %s failed: %s", t, o.Detail)
		if strings.Contains(o.Detail, "unknown authority") && o.Route != "" {
			e.Message += "; if the host has a private CA, name its file in ca"
		} else if strings.Contains(o.Detail, "unknown authority") {
			e.Message += "; if the host has a private CA, the operator can add it to the supervisor's SSL_CERT_FILE"
		}
	case gatewaymsg.RefusedRoute:
		e = Refusal(t, events.RouteForbids, "%s", o.Detail)
	case gatewaymsg.RefusedRequest:
		e = x.refusedRequest(o)
	case gatewaymsg.RefusedPush:
		if e = Refusal(t, events.RouteForbids, "%s", o.Detail); o.Path != "" {
			e.Addf("; grant it with %w", advice.Field("network.git_push", o.Path))
		}
		o.Path = ""
	case gatewaymsg.RefusedBudget:
		e = Refusal(t, events.BudgetSpent, "%s", o.Detail)
	case gatewaymsg.RefusedHostQuota:
		e = Refusal(t, events.QuotaReached, "sending to %s was refused: it would exceed the quota of %d bytes for each host", t, x.MaxSendBytesPerHost)
	case gatewaymsg.RefusedTotalQuota:
		e = Refusal(t, events.QuotaReached, "sending to %s was refused: it would exceed the quota of %d bytes for all hosts", t, x.MaxSendBytes)
	case gatewaymsg.RefusedByRules:
		e = x.whyNot(t)
	case gatewaymsg.RefusedByGuard:
		if e = x.refusedByGuard(o); e.SuggestedPrivate != "" && x.Rules.Mode() == policy.None {
			// A suggestion is for a live change too, and this mode takes none.
			e.SuggestedPrivate, e.Message = "", e.Message+" at the next launch"
		}
	default:
		return e, errors.New("an unknown kind of report")
	}
	if o.Address.IsValid() {
		e.Address = o.Address.String()
	}
	e.Route, e.Method, e.Path, e.Message = o.Route, o.Method, o.Path, label+e.Message
	return e, nil
}

// refusedRequest explains why the rules do not allow a request, and what would. Detail is its scheme.
func (x Explainer) refusedRequest(o gatewaymsg.Occurrence) events.Event {
	request := fmt.Sprintf("%s %s://%s%s", o.Method, o.Detail, o.Target, o.Path)
	rule, _, err := policy.Parse(request)
	if o.Path == "/" {
		rule, _, err = policy.Parse(request + ".")
	}
	e := Refusal(o.Target, events.NotAllowed, "%s %s on %s is not allowed", o.Method, o.Path, o.Target)
	secret := slices.IndexFunc(x.Routes, func(r route.Route) bool {
		return !r.Operator && r.Login == nil && r.Git == nil && r.Headers == nil && slices.ContainsFunc(r.Rules, func(own policy.Rule) bool { return own.Reaches(o.Target) })
	})
	if slices.ContainsFunc(x.Routes, func(r route.Route) bool {
		return r.Git != nil && slices.ContainsFunc(r.Rules, func(own policy.Rule) bool { return own.Covers(rule) })
	}) {
		secret = -1 // the remote's credential serves it, and its pushes are checked
	}
	switch d := x.Rules.Policy().DecideRequest(o.Target, o.Method, o.Path); {
	case d.Denied():
		e.Reason, e.Rule = events.DenyRule, d.Rule.String()
		e.Message = fmt.Sprintf("%s %s on %s is denied by the rule %q", o.Method, o.Path, o.Target, d.Rule)
	case err != nil || !rule.Binds() || strings.Contains(o.Path, "*"):
		// No rule names just this request.
	case !x.Rules.Grantor().Permits(rule):
		e.Reason = events.OperatorDenied
		e.Message += ", and the operator does not permit a rule for it"
	case secret >= 0 && o.Detail == "https":
		// An allow rule would let the request out without the token that it most likely needs.
		e.Reason = events.RouteForbids
		e.Addf("; to let it use the secret, add %w", advice.Field("secrets", "name="+x.Routes[secret].Name+",host="+rule.String()))
	default:
		e.SuggestedRule = rule.String()
		e.Addf("; allow it with %w", advice.Field("network.allow", e.SuggestedRule))
	}
	return e
}
