package usage

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
)

const (
	// longestOutput is the output limit assumed for a request that sets none.
	longestOutput = 128 << 10
	// longReply is Request.Unseen for a request that sets no output limit.
	longReply = 16 << 10
	// contextWindow is the size assumed for input whose size a request does not show.
	contextWindow = 1 << 20
	// The servers add text of their own around a prompt, and more to describe tools.
	promptOverhead, toolsOverhead = 256, 4 << 10

	maxDepth   = 200
	maxChoices = 1 << 10
)

var errTooDeep = errors.New("it is nested too deeply")

// A Request is what the body of a request says about its cost.
type Request struct {
	// Input and Output bound one call of the model. Loop is what to allow for the
	// further calls of a request that has the server run tools.
	Input, Output, Loop uint64
	// Unseen is the output to charge if the reply is generated but never read.
	Unseen uint64
	// Limited is set if the request has its own limit on output.
	Limited bool
	// Stream is set if the request asks for events, and Background if it asks for a reply to
	// be fetched later.
	Stream, Background bool
	// Typed is set for a WebSocket message that names its type, and Creates if that type asks
	// for a reply.
	Typed, Creates bool
}

// Opaque returns the bounds of a request that is not JSON, such as a form with a recording.
func Opaque() Request { return Request{Input: contextWindow, Output: longestOutput} }

// Unbounded returns the bounds of a request that may ask for anything.
func Unbounded() Request {
	return Request{Input: contextWindow, Output: longestOutput, Loop: maxFigure, Unseen: longReply}
}

// ReadRequest reads a body to the end of its first JSON value, or until it proves not
// to be a JSON object.
func ReadRequest(body io.Reader) Request {
	w := requestWalker{decoder: json.NewDecoder(body)}
	w.decoder.UseNumber()
	first, err := w.decoder.Token()
	if _, notJSON := errors.AsType[*json.SyntaxError](err); notJSON || errors.Is(err, io.EOF) || err == nil && first != json.Delim('{') {
		return Opaque()
	}
	if err != nil || w.members(nil, first) != nil {
		return Unbounded() // the server's parser may accept what this one rejects
	}
	r := w.request
	if r.Limited = r.Output > 0; !r.Limited {
		r.Output = longestOutput
	}
	r.Output = min(r.Output, maxFigure/maxChoices) * min(max(w.choices, 1), maxChoices)
	if r.Unseen = longReply; r.Limited {
		r.Unseen = r.Output
	}
	// Count a token for each byte of the body: no token is shorter than a byte.
	r.Input += uint64(w.decoder.InputOffset()) + promptOverhead //nolint:gosec // An offset is not negative.
	return r
}

// A requestWalker visits every value of a request. Unmarshal would see only the last
// of two members with one name, and the server may take the first.
type requestWalker struct {
	decoder *json.Decoder
	request Request
	// choices is how many answers are asked for.
	choices uint64
}

// members visits the contents of the object or array that open begins. path has the
// names that lead there, in lower case and without underscores, as Google takes both
// spellings. The elements of an array have the name "".
func (w *requestWalker) members(path []string, open json.Token) error {
	if len(path) > maxDepth {
		return errTooDeep
	}
	path = append(path, "")
	for w.decoder.More() {
		if open == json.Delim('{') {
			token, err := w.decoder.Token()
			if err != nil {
				return err
			}
			name, _ := token.(string)
			path[len(path)-1] = strings.ToLower(strings.ReplaceAll(name, "_", ""))
		}
		value, err := w.decoder.Token()
		if err != nil {
			return err
		}
		if value != nil {
			w.visit(path, value)
		}
		if _, nested := value.(json.Delim); nested {
			if err := w.members(path, value); err != nil {
				return err
			}
		}
	}
	_, err := w.decoder.Token()
	return err
}

func (w *requestWalker) visit(path []string, value json.Token) {
	// A WebSocket message may wrap the request, and Gemini has its settings in a member.
	if len(path) > 1 && (path[0] == "response" || path[0] == "interaction") {
		path = path[1:]
	} else if len(path) == 1 && (path[0] == "type" || path[0] == "eventtype") {
		w.request.Typed = true
		w.request.Creates = w.request.Creates || value == "response.create" || value == "interaction.create"
	}
	name := path[len(path)-1]
	switch top := path[0]; {
	case len(path) == 1 || len(path) == 2 && top == "generationconfig":
		w.setting(name, value)
	case top == "tools":
		if len(path) == 3 && runsOnServer(name, value) {
			w.request.Loop = contextWindow
		}
	case top == "contextmanagement":
		if kind, _ := value.(string); name == "type" && strings.HasPrefix(kind, "compact") {
			w.request.Loop = contextWindow
		}
	case isMedia(name, value):
		w.request.Input = contextWindow
	}
}

func (w *requestWalker) setting(name string, value json.Token) {
	r := &w.request
	switch name {
	case "maxtokens", "maxcompletiontokens", "maxoutputtokens":
		r.Output = max(r.Output, cmp.Or(count(value), longestOutput))
	case "n", "bestof", "candidatecount":
		w.choices = max(w.choices, count(value))
	case "stream":
		r.Stream = value == true
	case "background":
		r.Background = r.Background || value == true
	case "tools":
		r.Input = max(r.Input, toolsOverhead)
	case "previousresponseid", "previousinteractionid", "conversation", "cachedcontent":
		r.Input = contextWindow
	case "mcpservers", "websearchoptions", "fallbacks", "agent":
		r.Loop = contextWindow
	case "prompt":
		if _, isText := value.(string); !isText { // a stored prompt, or a list of prompts
			r.Loop = contextWindow
		}
	}
}

// count returns a positive number, which some servers also take as a string, or else 0.
func count(value json.Token) uint64 {
	if n, _ := strconv.ParseFloat(fmt.Sprint(value), 64); n >= 1 {
		return uint64(min(n, maxFigure))
	}
	return 0
}

// runsOnServer reports whether a member of a tool's definition shows that the server
// runs the tool, and then calls the model again.
func runsOnServer(name string, value json.Token) bool {
	if kind, _ := value.(string); name == "type" {
		clients := []string{"function", "custom", "namespace", "bash", "text_editor", "computer", "memory", "local_shell", "apply_patch"}
		return !slices.ContainsFunc(clients, func(prefix string) bool { return strings.HasPrefix(kind, prefix) })
	}
	return slices.Contains([]string{"googlesearch", "googlesearchretrieval", "googlemaps", "urlcontext", "codeexecution", "filesearch", "retrieval", "mcpservers"}, name)
}

// isMedia reports whether a member of a prompt marks input that may have more tokens
// than bytes: a picture, a recording, a document, or something that the server stores.
func isMedia(name string, value json.Token) bool {
	if kind, _ := value.(string); name == "type" {
		return slices.Contains([]string{"image", "audio", "video", "document", "file", "item_reference"}, strings.TrimPrefix(kind, "input_"))
	}
	return slices.Contains([]string{"imageurl", "fileid", "filedata", "inlinedata"}, name)
}
