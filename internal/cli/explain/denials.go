package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/quiet"
)

// Remedies says which commands the advice on refusals can offer the user.
type Remedies struct {
	// Supctl is the command that reaches the supervisor, or "" if that has gone too.
	Supctl string
	// Sandbox is the sandbox's id or name.
	Sandbox string
	// Ended means that the sandbox is gone, so only the next one can be given a rule.
	Ended bool
	// InProject means that the sandbox is an agent's, for whose project a rule can be saved.
	InProject bool
	// Unlisted names what shows further refusals if Supctl is empty. Default: --report.
	Unlisted string
}

// refusal is the denials of one host for one reason.
type refusal struct {
	*cordonv1.Denial
	destinations, rules, private []string
}

func groupDenials(denials []*cordonv1.Denial) []*refusal {
	var groups []*refusal
	for _, d := range denials {
		i := slices.IndexFunc(groups, func(g *refusal) bool {
			isRequest := g.GetMethod()+d.GetMethod() != ""
			return g.GetHost() == d.GetHost() && g.GetReason() == d.GetReason() && (!isRequest || RefusalReason(g.Denial) == RefusalReason(d))
		})
		if i < 0 {
			i, groups = len(groups), append(groups, &refusal{Denial: d})
		}
		g := groups[i]
		g.destinations = output.AppendNew(g.destinations, output.Destination(cmp.Or(d.GetHost(), output.Choose(d.GetReason() == cordonv1.EventReason_EVENT_REASON_ROUTE_FORBIDS, "a request", "other hosts")), d.GetPort(), d.GetProtocol()))
		g.rules = output.AppendNew(g.rules, d.GetSuggestedRule())
		g.private = output.AppendNew(g.private, d.GetSuggestedPrivate())
	}
	return groups
}

// WithoutQuiet returns the denials that are not for a host which the spec lists as quiet.
func WithoutQuiet(denials []*cordonv1.Denial, spec *cordonv1.Spec) []*cordonv1.Denial {
	var list quiet.List
	for _, text := range spec.GetNetwork().GetQuiet() {
		if rule, _, err := policy.Parse(text); err == nil {
			list = append(list, rule)
		}
	}
	return slices.DeleteFunc(slices.Clone(denials), func(d *cordonv1.Denial) bool {
		t, ok := policy.TargetOf(d.GetHost(), policy.TCP, uint16(d.GetPort())) //nolint:gosec // It is a port.
		return ok && (list.Has(t) || d.GetMethod() != "" && list.HasRequest(t, d.GetMethod(), d.GetPath()))
	})
}

// WithoutGranted returns the denials whose remedy is not among the grants in force.
func WithoutGranted(denials []*cordonv1.Denial, inForce *cordonv1.Policy) []*cordonv1.Denial {
	var rules []policy.Rule
	for _, r := range inForce.GetAllow() {
		if rule, _, err := policy.Parse(r.GetRule()); err == nil {
			rules = append(rules, rule)
		}
	}
	return slices.DeleteFunc(slices.Clone(denials), func(d *cordonv1.Denial) bool {
		if private, err := policy.ParsePrivate(d.GetSuggestedPrivate()); err == nil {
			return slices.ContainsFunc(inForce.GetAllowPrivate(), func(text string) bool {
				granted, err := policy.ParsePrivate(text)
				return err == nil && granted.Contains(private.Addr())
			})
		}
		wanted, _, err := policy.Parse(d.GetSuggestedRule())
		return err == nil && slices.ContainsFunc(rules, func(granted policy.Rule) bool { return granted.Covers(wanted) })
	})
}

// Denials lists the refused hosts, and then what would allow them.
func Denials(denials []*cordonv1.Denial, r Remedies) (lines []string) {
	// A port scan is one host, and must not fill the screen either.
	const maxPorts = 4
	groups := groupDenials(denials)
	var rules, private []string
	for _, g := range groups[:min(len(groups), maxExplained)] {
		where := strings.Join(g.destinations[:min(len(g.destinations), maxPorts)], ", ")
		if more := len(g.destinations) - maxPorts; more > 0 {
			where += fmt.Sprintf(" and %d more", more)
		}
		lines = append(lines, fmt.Sprintf("refused %s: %s", where, RefusalReason(g.Denial)))
		rules = output.AppendNew(rules, g.rules[:min(len(g.rules), maxPorts)]...)
		private = output.AppendNew(private, g.private[:min(len(g.private), maxPorts)]...)
	}
	id := output.ShellQuote(r.Sandbox)
	if more := len(groups) - maxExplained; more > 0 && r.Supctl == "" {
		lines = append(lines, fmt.Sprintf("refused %d more; %s lists them", more, cmp.Or(r.Unlisted, "--report")))
	} else if more > 0 {
		lines = append(lines, fmt.Sprintf("refused %d more; `%s counters %s` lists them", more, r.Supctl, id))
	}
	switch {
	case len(rules)+len(private) == 0:
	case r.Ended:
		lines = append(lines, "to allow, add:"+words(" --allow ", rules)+words(" --allow-private ", private))
		if r.Supctl != "" && r.InProject && len(rules) > 0 {
			lines = append(lines, fmt.Sprintf("to allow in this project from now on, run: %s allow %s%s --save", r.Supctl, id, words(" ", rules)))
		}
		if r.Supctl != "" {
			lines = append(lines, fmt.Sprintf("for a spec file, run: %s suggest %s", r.Supctl, id))
		}
	default:
		lines = append(lines, fmt.Sprintf("to allow, run: %s allow %s%s%s", r.Supctl, id, words(" ", rules), words(" --private ", private)))
	}
	return lines
}

// words quotes each item for a shell and puts prefix before it.
func words(prefix string, items []string) string {
	var b strings.Builder
	for _, item := range items {
		b.WriteString(prefix + output.ShellQuote(item))
	}
	return b.String()
}

// RefusalReason says why a connection was refused, without the remedy.
func RefusalReason(d *cordonv1.Denial) string {
	if d.GetReason() == cordonv1.EventReason_EVENT_REASON_NOT_ALLOWED && d.GetMethod() != "" {
		return "no rule allows " + d.GetMethod() + " " + d.GetPath()
	} else if d.GetReason() == cordonv1.EventReason_EVENT_REASON_NOT_ALLOWED {
		return "no rule allows it"
	}
	// The remedy follows in a line of its own, in the form that fits.
	message, _, _ := strings.Cut(d.GetMessage(), "; allow it with ")
	if d.GetReason() == cordonv1.EventReason_EVENT_REASON_QUOTA_REACHED {
		_, quota, _ := strings.Cut(message, "refused: ")
		return cmp.Or(quota, message) + " (--max-send, --max-send-per-host)"
	}
	return cmp.Or(message, strings.ReplaceAll(output.EnumName(d.GetReason()), "_", " "))
}
