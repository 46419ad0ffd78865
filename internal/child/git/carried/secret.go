package carried

import (
	"regexp"
	"slices"
	"strings"
	"sync"
)

// secretForms matches the ways in which a command is given a credential: a URL's login, a named
// variable or header with a literal value, curl's user flag, a webhook's address, or a key.
var secretForms = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)https?://[^/\s]+@|(token|secret|pass(wd|word)?|key|authorization|credentials?)\w*["']?(=|:\s*)["']?[\w+/]` +
		`|bearer\s+\w|\s(-u|--user)[\s=]*["']?\w\S*:\w|--(token|password|secret|api-?key)\s+["']?\w|https?://\S*hook|PRIVATE KEY-----`)
})

// MayHoldSecret reports whether a line of a script or an alias may have a credential in it. It errs on the side of yes.
func MayHoldSecret(line string) bool {
	if secretForms().MatchString(line) {
		return true
	}
	const emptyTree, minTokenLength = "4b825dc642cb6eb9a060e54bf8d69288fbee4904", 20
	for word := range strings.FieldsSeq(strings.ReplaceAll(line, emptyTree, "")) {
		if strings.Contains(word, "/nix/store/") || strings.Contains(word, "/gnu/store/") {
			continue
		}
		for run := range strings.FieldsFuncSeq(word, func(r rune) bool { return !isDigit(r) && !isLetter(r) && r != '_' }) {
			if len(run) >= minTokenLength && strings.ContainsFunc(run, isDigit) && strings.ContainsFunc(run, isLetter) {
				return true
			}
		}
	}
	return false
}

func isDigit(r rune) bool  { return '0' <= r && r <= '9' }
func isLetter(r rune) bool { return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' }

// LogMessage returns the message of one of the host's reflog entries as a sandbox is shown it. Git writes the
// arguments of pull, fetch and clone there, with any credential in them, so most messages keep only their first word.
func LogMessage(message string) string {
	// These go on with the names of commits, or with a commit's subject.
	for _, prefix := range []string{"checkout: moving from ", "reset: moving to ", "commit: ", "commit (", "rebase (", "cherry-pick: ", "revert: ", "branch: "} {
		if strings.HasPrefix(message, prefix) && !strings.Contains(message, "://") {
			return message
		}
	}
	if end := strings.IndexAny(message, " :"); end > 0 && slices.Contains([]string{"pull", "fetch", "clone", "merge", "commit", "rebase", "am"}, message[:end]) {
		return message[:end] + ": on the host"
	}
	return "moved on the host"
}
