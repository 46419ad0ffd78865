package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"syscall"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/model/spec"
)

// maxExplained is how many refused hosts are listed after a command.
const maxExplained = 10

func hitLimit(result *cordonv1.Result) bool {
	return result.GetOutcome() == cordonv1.Outcome_OUTCOME_OUT_OF_MEMORY ||
		result.GetUsage().GetOomKills() > 0 || result.GetUsage().GetPidLimitHits() > 0
}

// explainEnd says what the exit code alone does not: why the command could not
// start, what ended it, which limits it met and what it could not reach. limits may be nil.
func explainEnd(result *cordonv1.Result, limits *cordonv1.Limits) (lines []string) {
	memoryLimit := "the memory limit"
	if limits.GetMemoryBytes() > 0 {
		memoryLimit += " of " + specfile.FormatSize(limits.GetMemoryBytes())
	}
	switch result.GetOutcome() {
	case cordonv1.Outcome_OUTCOME_START_FAILED:
		lines = append(lines, cmp.Or(result.GetMessage(), "the command could not start"))
	case cordonv1.Outcome_OUTCOME_EXITED:
		if message := result.GetMessage(); message != "" {
			lines = append(lines, message)
		}
		if result.GetExitCode() == exitSignalBase+int32(syscall.SIGSYS) {
			lines = append(lines, fmt.Sprintf("exit code %d is a shell's report of SIGSYS; %s", result.GetExitCode(), spec.FilterAdvice))
		}
	case cordonv1.Outcome_OUTCOME_TIMED_OUT:
		lines = append(lines, cmp.Or(result.GetMessage(), "timed out")+" (--timeout)")
	case cordonv1.Outcome_OUTCOME_OUT_OF_MEMORY:
		if message := result.GetMessage(); limits.GetMemoryBytes() == 0 && message != "" || strings.Contains(message, "per_caller.") {
			lines = append(lines, result.GetMessage())
		} else {
			lines = append(lines, "out of memory: the command reached "+memoryLimit+" (--memory)")
		}
	case cordonv1.Outcome_OUTCOME_SIGNALED:
		// Like a shell, say nothing of the two signals that are routine.
		if signal := syscall.Signal(result.GetSignal()); signal != syscall.SIGINT && signal != syscall.SIGPIPE {
			lines = append(lines, cmp.Or(result.GetMessage(), "killed by "+signalName(signal)))
		}
	default:
	}
	usage := result.GetUsage()
	if kills := usage.GetOomKills(); kills > 0 && result.GetOutcome() != cordonv1.Outcome_OUTCOME_OUT_OF_MEMORY {
		lines = append(lines, fmt.Sprintf("out of memory: %s (--memory) killed %d of the command's processes", memoryLimit, kills))
	}
	if hits := usage.GetPidLimitHits(); hits > 0 {
		limit := "the limit on processes"
		if limits.GetPids() > 0 {
			limit = fmt.Sprintf("the limit of %d processes", limits.GetPids())
		}
		lines = append(lines, fmt.Sprintf("%s (--pids) refused %s", limit, plural(uint64(hits), "fork")))
	}
	// The command saw only a reset.
	failures := result.GetFailures()
	for _, f := range failures[:min(len(failures), maxExplained)] {
		lines = append(lines, f.GetMessage())
	}
	if more := len(failures) - maxExplained; more > 0 {
		lines = append(lines, fmt.Sprintf("cannot reach %d more; the sandbox's events list them", more))
	}
	return lines
}

// remedies says how the user can lift a refusal.
type remedies struct {
	// supctl is empty if the supervisor has gone too.
	supctl, sandbox string
	// ended means that the sandbox is gone, so only the next one can be given a rule.
	ended bool
	// unlisted says what shows further refusals if supctl is empty. Default: --report.
	unlisted string
}

// refusal is the denials of one host for one reason.
type refusal struct {
	*cordonv1.Denial
	destinations, rules, private []string
}

func groupDenials(denials []*cordonv1.Denial) []*refusal {
	var groups []*refusal
	for _, d := range denials {
		i := slices.IndexFunc(groups, func(g *refusal) bool { return g.GetHost() == d.GetHost() && g.GetReason() == d.GetReason() })
		if i < 0 {
			i, groups = len(groups), append(groups, &refusal{Denial: d})
		}
		g := groups[i]
		g.destinations = appendNew(g.destinations, destination(cmp.Or(d.GetHost(), choose(d.GetReason() == cordonv1.EventReason_EVENT_REASON_ROUTE_FORBIDS, "a request", "other hosts")), d.GetPort(), d.GetProtocol()))
		g.rules = appendNew(g.rules, d.GetSuggestedRule())
		g.private = appendNew(g.private, d.GetSuggestedPrivate())
	}
	return groups
}

func appendNew(list []string, items ...string) []string {
	for _, item := range items {
		if item != "" && !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

// explainDenials lists the refused hosts, and then what would allow them.
func explainDenials(denials []*cordonv1.Denial, r remedies) (lines []string) {
	// A port scan is one host, and must not fill the screen either.
	const maxPorts = 4
	groups := groupDenials(denials)
	var rules, private []string
	for _, g := range groups[:min(len(groups), maxExplained)] {
		where := strings.Join(g.destinations[:min(len(g.destinations), maxPorts)], ", ")
		if more := len(g.destinations) - maxPorts; more > 0 {
			where += fmt.Sprintf(" and %d more", more)
		}
		lines = append(lines, fmt.Sprintf("refused %s: %s", where, refusalReason(g.Denial)))
		rules = appendNew(rules, g.rules[:min(len(g.rules), maxPorts)]...)
		private = appendNew(private, g.private[:min(len(g.private), maxPorts)]...)
	}
	id := shellQuote(r.sandbox)
	if more := len(groups) - maxExplained; more > 0 && r.supctl == "" {
		lines = append(lines, fmt.Sprintf("refused %d more; %s lists them", more, cmp.Or(r.unlisted, "--report")))
	} else if more > 0 {
		lines = append(lines, fmt.Sprintf("refused %d more; `%s counters %s` lists them", more, r.supctl, id))
	}
	switch {
	case len(rules)+len(private) == 0:
	case r.ended:
		lines = append(lines, "to allow, add:"+words(" --allow ", rules)+words(" --allow-private ", private))
		if r.supctl != "" {
			lines = append(lines, fmt.Sprintf("for a spec file, run: %s suggest %s", r.supctl, id))
		}
	default:
		lines = append(lines, fmt.Sprintf("to allow, run: %s allow %s%s%s", r.supctl, id, words(" ", rules), words(" --private ", private)))
	}
	return lines
}

// words quotes each item for a shell and puts prefix before it.
func words(prefix string, items []string) string {
	var b strings.Builder
	for _, item := range items {
		b.WriteString(prefix + shellQuote(item))
	}
	return b.String()
}

func refusalReason(d *cordonv1.Denial) string {
	if d.GetReason() == cordonv1.EventReason_EVENT_REASON_NOT_ALLOWED {
		return "no rule allows it"
	}
	// The remedy follows in a line of its own, in the form that fits.
	message, _, _ := strings.Cut(d.GetMessage(), "; allow it with ")
	if d.GetReason() == cordonv1.EventReason_EVENT_REASON_QUOTA_REACHED {
		_, quota, _ := strings.Cut(message, "refused: ")
		return cmp.Or(quota, message) + " (--max-send, --max-send-per-host)"
	}
	return cmp.Or(message, strings.ReplaceAll(enumName(d.GetReason()), "_", " "))
}
