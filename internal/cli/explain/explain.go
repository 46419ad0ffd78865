// Package explain words the advice that follows a command: why it ended, what was refused
// and how to allow it, and which of the host's files the sandbox lacks. It runs with the
// user's rights, and looks at the host's files without running any.
package explain

import (
	"cmp"
	"fmt"
	"strings"
	"syscall"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/model/spec"
)

// maxExplained is how many refused hosts are listed after a command.
const maxExplained = 10

// HitLimit reports whether a command reached the limit on memory or on processes.
func HitLimit(result *cordonv1.Result) bool {
	return result.GetOutcome() == cordonv1.Outcome_OUTCOME_OUT_OF_MEMORY ||
		result.GetUsage().GetOomKills() > 0 || result.GetUsage().GetPidLimitHits() > 0
}

// End says what the exit code alone does not: why the command could not
// start, what ended it, which limits it met and what it could not reach. limits may be nil.
func End(result *cordonv1.Result, limits *cordonv1.Limits) (lines []string) {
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
		if result.GetExitCode() == cmdline.ExitSignalBase+int32(syscall.SIGSYS) {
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
			lines = append(lines, cmp.Or(result.GetMessage(), "killed by "+output.SignalName(signal)))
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
		lines = append(lines, fmt.Sprintf("%s (--pids) refused %s", limit, output.Plural(uint64(hits), "fork")))
	}
	// To the command, a connection that could not be made looked like a reset.
	failures := result.GetFailures()
	for _, f := range failures[:min(len(failures), maxExplained)] {
		lines = append(lines, f.GetMessage())
	}
	if more := len(failures) - maxExplained; more > 0 {
		lines = append(lines, fmt.Sprintf("cannot reach %d more; the sandbox's events list them", more))
	}
	return lines
}
