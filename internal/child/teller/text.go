package teller

import (
	"strings"

	"github.com/cordon/cordon/internal/model/initmsg"
)

// Text words a refusal for whoever reads a failed tool's output, which may be a model.
func Text(r initmsg.Refusal) string {
	// What follows a semicolon is advice for a launch, and this sandbox is running.
	reason, _, _ := strings.Cut(r.Reason, "; ")
	text := "cordon: refused by the sandbox's network policy: " + reason + "."
	var grant string
	if r.Rule != "" {
		grant += " " + quote(r.Rule)
	}
	if r.Private != "" {
		grant += " --private " + r.Private
	}
	if grant != "" {
		text += " Only the user can allow it, from outside the sandbox: ask them to run `supctl allow " + r.Sandbox + grant + "`, then try again."
		text = strings.TrimSpace(text + " " + r.Hint)
	}
	return strings.Map(func(c rune) rune {
		if c < ' ' || c >= 0x7f && c < 0xa0 {
			return '?'
		}
		return c
	}, text) + "\n"
}

// quote quotes a rule for a shell. A rule has no quotation mark.
func quote(rule string) string {
	if strings.ContainsAny(rule, "*[ ") {
		return "'" + rule + "'"
	}
	return rule
}
