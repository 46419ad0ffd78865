package hotkey

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/model/policy"
)

const (
	// maxHosts is how many hosts the menu lists: one for each digit.
	maxHosts = 9
	// listTimeout keeps a supervisor that is down from holding up the rest of the menu.
	listTimeout = 3 * time.Second
)

// A host is an entry of the menu: a connection that waits, or a refusal that a grant would lift.
type host struct {
	title, status string
	// outcome is empty until the user has decided.
	outcome string
	// rule and private are the allow rule and the private range to grant. Either may be empty.
	rule, private string
	// ask is nil for a refusal.
	ask *cordonv1.Ask
}

func allDecided(hosts []host) bool {
	return !slices.ContainsFunc(hosts, func(h host) bool { return h.outcome == "" })
}

// listHosts returns the connections that wait, and then the refusals, newest first.
func (f *Filter) listHosts() (hosts []host, messages []string) {
	ctx, cancel := context.WithTimeout(f.ctx, listTimeout)
	defer cancel()
	record, err := f.Sandbox.Get(ctx)
	var counters *cordonv1.Counters
	if err == nil {
		counters, err = f.Sandbox.Counters(ctx)
	}
	if err != nil {
		return nil, []string{"Cannot list the refused hosts: " + err.Error()}
	}
	if record.GetPolicy().GetMode() == cordonv1.NetworkMode_NETWORK_MODE_NONE {
		return nil, []string{"This sandbox has no network, and cannot be given one."}
	}
	for _, ask := range record.GetAsks() {
		rule := output.Destination(ask.GetHost(), ask.GetPort(), "")
		hosts = append(hosts, host{title: rule, status: "waiting", rule: rule, ask: ask})
	}
	for _, denial := range slices.Backward(explain.WithoutGranted(explain.WithoutQuiet(counters.GetDenials(), f.Spec), record.GetPolicy())) {
		h := refused(denial)
		if h.title != "" && !slices.ContainsFunc(hosts, func(other host) bool { return other.rule == h.rule && other.private == h.private }) {
			hosts = append(hosts, h)
		}
	}
	if more := len(hosts) - maxHosts; more > 0 {
		return hosts[:maxHosts], []string{fmt.Sprintf("%d more; `%s counters %s` lists them.", more, f.Supctl(), f.Sandbox.ID())}
	}
	return hosts, nil
}

// refused returns the entry for a denial. It has no title if no grant would help.
func refused(d *cordonv1.Denial) host {
	if private := d.GetSuggestedPrivate(); private != "" {
		return host{title: "the private address " + private, status: "refused for " + d.GetHost(), private: private}
	}
	wanted, _, err := policy.Parse(d.GetSuggestedRule())
	if err != nil {
		return host{}
	}
	h := host{title: wanted.String(), status: "refused", rule: wanted.String()}
	if h.rule == wanted.Host() {
		h.title += " (on any port)"
	}
	return h
}

// An answer is one of the things that the user can do about a host.
type answer struct {
	key            byte
	title, outcome string
	do             func(context.Context, *session.Session) error
}

func (f *Filter) answersFor(h *host) (answers []answer) {
	allow := func(ctx context.Context, sess *session.Session) error {
		return sess.UpdatePolicy(ctx, f.Sandbox.ID(), &cordonv1.UpdatePolicyRequest{
			Allow: output.AppendNew(nil, h.rule), AllowPrivate: output.AppendNew(nil, h.private),
		})
	}
	settle := func(approve, always bool) func(context.Context, *session.Session) error {
		return func(ctx context.Context, _ *session.Session) error {
			return f.Sandbox.AnswerAsk(ctx, &cordonv1.AnswerAskRequest{Host: h.ask.GetHost(), Port: h.ask.GetPort(), Approve: approve, Always: always})
		}
	}
	answers = []answer{{'y', "yes, until this run ends", "allowed", allow}}
	if h.ask != nil {
		answers = []answer{
			{'y', "yes, the connections that wait", "let through", settle(true, false)},
			{'a', "yes, until this run ends", "allowed", allow},
		}
	}
	if f.Remember != nil && h.rule != "" {
		answers = append(answers, answer{'p', "yes, and in this project from now on", "allowed for the project", func(ctx context.Context, sess *session.Session) error {
			if err := allow(ctx, sess); err != nil {
				return err
			}
			if err := f.Remember(h.rule); err != nil {
				return fmt.Errorf("it is allowed for this run, but was not saved: %w", err)
			}
			return nil
		}})
	}
	if h.ask != nil {
		answers = append(answers, answer{'n', "no", "rejected", settle(false, false)}, answer{'v', "no, and do not ask again", "rejected", settle(false, true)})
	}
	return answers
}

// carryOut does what an answer says, and returns the notices and the error that it gave.
func (f *Filter) carryOut(h *host, a answer) (messages []string) {
	ctx, cancel := context.WithTimeout(f.ctx, session.CleanupTimeout)
	defer cancel()
	var said strings.Builder
	sess := *f.Session
	sess.Stderr = &said
	if err := a.do(ctx, &sess); err != nil {
		sess.Sayf("%v", err)
	} else {
		h.outcome = a.outcome
	}
	return strings.FieldsFunc(said.String(), func(c rune) bool { return c == '\n' })
}
