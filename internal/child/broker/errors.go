package broker

import (
	"cmp"
	"encoding/json"
	"net/http"
	"net/url"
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

// writeError answers with JSON from which gh and the SDKs of Anthropic, OpenAI and Google all
// take the message. git and gRPC get the forms that they show.
func writeError(w http.ResponseWriter, r *http.Request, status int, code, message string) {
	h := w.Header()
	clear(h)
	h.Set("Content-Type", "application/json")
	h.Set("Cordon-Error", code)
	if status < http.StatusInternalServerError {
		h.Set("X-Should-Retry", "false")
	}
	message = "cordon: " + strings.ToValidUTF8(strings.Map(func(c rune) rune { return max(c, ' ') }, message), "?")
	switch {
	case strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc"):
		h.Set("Content-Type", "application/grpc")
		h.Set("Grpc-Status", cmp.Or(map[int]string{http.StatusForbidden: "7", http.StatusBadGateway: "14", http.StatusNotFound: "12"}[status], "8"))
		h.Set("Grpc-Message", url.PathEscape(message))
		w.WriteHeader(http.StatusOK)
		return
	case strings.HasPrefix(r.UserAgent(), "git/"):
		http.Error(w, message, status)
		return
	}
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{ // it fails only if the client has gone
		"type": "error", "message": message,
		"error": map[string]any{"type": code, "code": status, "status": strings.ToUpper(code), "message": message},
	})
}
