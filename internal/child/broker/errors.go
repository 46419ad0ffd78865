package broker

import (
	"encoding/json"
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

// writeError answers with JSON from which the SDKs of Anthropic, OpenAI and Google all
// take the message.
func writeError(w http.ResponseWriter, status int, code, message string) {
	h := w.Header()
	clear(h)
	h.Set("Content-Type", "application/json")
	h.Set("Cordon-Error", code)
	if status < http.StatusInternalServerError {
		h.Set("X-Should-Retry", "false")
	}
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{ // it fails only if the client has gone
		"type":  "error",
		"error": map[string]any{"type": code, "code": status, "status": strings.ToUpper(code), "message": "cordon: " + message},
	})
}
