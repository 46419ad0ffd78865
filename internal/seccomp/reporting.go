package seccomp

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/refusal"
)

// ReportingInit is [Init], except that the calls in [refusal.Calls] go to a listener,
// which must fail them or make them itself. While nobody listens, they fail with ENOSYS.
func ReportingInit() (Program, error) { return listening(initPolicy()).assemble() }

// listening is [reporting] for an init. It adds the calls with which init sets the setuid and setgid
// bits for a command. [Command] takes those away again.
func listening(p policy) policy {
	p = reporting(p)
	p.rules = slices.Concat([]rule{approvedChmod(allow), {calls: calls{unix.SYS_OPENAT2}, then: allow}}, p.rules)
	return p
}

// reporting makes p send the calls in [refusal.Calls] to a listener. Of two filters that
// do so the newer gets the call, but an errno from either would come first.
func reporting(p policy) policy {
	var rules []rule
	for _, c := range refusal.Calls() {
		r := rule{calls: calls{c.Number}, then: notify}
		for _, bits := range c.When {
			r.when = append(r.when, arg(bits.Arg).hasAny(bits.Mask))
		}
		rules = append(rules, r)
	}
	p.rules = slices.Concat(rules, p.rules)
	return p
}
