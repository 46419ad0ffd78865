package broker

import (
	"net/http"
	"strings"
)

const quotaExceeded = "quota_exceeded"

// spentStatus is the status for a spent budget or quota. No one status stops every agent at
// once: Codex, which speaks OpenAI's Responses, retries a 402, and Claude Code tries
// a request again in simpler forms after a 400.
func spentStatus(path string) int {
	if strings.HasSuffix(strings.TrimSuffix(path, "/compact"), "/responses") {
		return http.StatusBadRequest
	}
	return http.StatusPaymentRequired
}
