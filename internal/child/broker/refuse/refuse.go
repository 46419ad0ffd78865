// Package refuse writes the broker's own answer to a request that it did not pass on, in a form that
// the client shows to its user. It runs in the gateway, without privilege.
package refuse

import (
	"cmp"
	"encoding/json"
	"net/http"
	"net/url"
	"strings"
)

// Write answers with JSON from which gh and the SDKs of Anthropic, OpenAI and Google all
// take the message. git, npm and gRPC get the forms that they show.
func Write(w http.ResponseWriter, r *http.Request, status int, code, message string) {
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
	var detail any = map[string]any{"type": code, "code": status, "status": strings.ToUpper(code), "message": message}
	if strings.Contains(r.UserAgent(), "npm/") {
		detail = message
	}
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"type": "error", "message": message, "error": detail}) // it fails only if the client has gone
}
