package mcpserver

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

const (
	// maxPending bounds the questions that a client has not come back with.
	maxPending = 256
	questionID = "review"
)

// reviews asks the user to approve calls. A call's result carries the question, and the
// client repeats the call with the answer; for older clients the SDK repeats it. An answer
// counts once, and only for the call that the user was shown.
type reviews struct {
	mu      sync.Mutex
	pending []question
}

type question struct {
	state string
	call  [sha256.Size]byte
}

// review returns a question for the user, a refusal, or neither if the user has agreed.
func (r *reviews) review(req *mcp.CallToolRequest, reason string, arguments any) (*mcp.CallToolResult, error) {
	if !canAsk(req.ClientCapabilities()) {
		return nil, fmt.Errorf("not run: %s, and this MCP client cannot ask the user, since it lacks form elicitation. "+
			"If the client has approvals of its own, the user can start `supctl mcp` with `--tool %s=allow`", reason, req.Params.Name)
	}
	shown, err := show(req.Params.Name, arguments)
	if err != nil {
		return nil, err
	}
	q := question{state: req.Params.RequestState, call: sha256.Sum256([]byte(shown))}
	if answer, ok := req.Params.InputResponses[questionID].(*mcp.ElicitResult); ok && r.take(q) {
		if answer.Action != "accept" {
			return nil, errors.New("not run: the user did not approve this call")
		}
		return nil, nil
	}
	q.state = rand.Text()
	r.put(q)
	return &mcp.CallToolResult{RequestState: q.state, InputRequests: mcp.InputRequestMap{questionID: &mcp.ElicitParams{
		Mode:            "form",
		Message:         fmt.Sprintf("Allow this call? Cordon asks because %s.\n\n%s", reason, shown),
		RequestedSchema: json.RawMessage(`{"type": "object", "properties": {}}`),
	}}}, nil
}

// canAsk reports whether the client can show the user a form.
func canAsk(client *mcp.ClientCapabilities) bool {
	// An older client names neither mode, and supports forms.
	return client != nil && client.Elicitation != nil && (client.Elicitation.Form != nil || client.Elicitation.URL == nil)
}

// show renders a whole call for the user, with unprintable characters escaped so that none
// can hide the rest.
func show(tool string, arguments any) (string, error) {
	var encoded, shown strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(arguments); err != nil {
		return "", err
	}
	for _, c := range tool + " " + strings.TrimSpace(encoded.String()) {
		if c == '\n' || unicode.IsPrint(c) {
			shown.WriteRune(c)
		} else {
			fmt.Fprintf(&shown, `\u%04x`, c)
		}
	}
	return shown.String(), nil
}

func (r *reviews) put(q question) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending = append(r.pending[max(0, len(r.pending)+1-maxPending):], q)
}

func (r *reviews) take(q question) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.Index(r.pending, q)
	if i >= 0 {
		r.pending = slices.Delete(r.pending, i, i+1)
	}
	return i >= 0
}
