// Package usage reads what a request to a model server may cost, and what its reply
// says that it did cost. It knows Anthropic's Messages, OpenAI's chat completions and
// Responses, and Gemini's generateContent and Interactions. It runs in the gateway.
// No input is an error.
package usage

import (
	"encoding/json"
	"strconv"
)

// maxFigure is far above any reply's tokens, and keeps sums from overflowing.
const maxFigure = 1 << 40

// Tokens are the token counts ("figures") of one reply. Cached is a part of Input.
type Tokens struct{ Input, Output, Cached uint64 }

// Max returns the larger of each figure.
func (t Tokens) Max(u Tokens) Tokens {
	return Tokens{max(t.Input, u.Input), max(t.Output, u.Output), max(t.Cached, u.Cached)}
}

// figures are the vendors' token counts, grouped by meaning. A stream repeats them as
// running totals, and an event may have only some, so the largest of each is kept.
type figures struct {
	input, output, total uint64
	// Anthropic counts these in addition to input_tokens.
	cacheWrite, cacheRead uint64
	// prompt is the whole input, cached tokens included.
	prompt uint64
	// Gemini counts these in addition to the prompt and the output.
	toolInput, thoughts uint64
	// OpenAI and Gemini count this within the input.
	cachedPart uint64

	// tokens is what they add up to. It never falls.
	tokens Tokens
}

type object map[string]json.RawMessage

func parseObject(text []byte) (o object) {
	if json.Unmarshal(text, &o) != nil {
		return nil
	}
	return o
}

// largest returns the largest figure under any of the keys.
func (o object) largest(keys ...string) (figure uint64) {
	for _, key := range keys {
		if n, err := strconv.ParseUint(string(o[key]), 10, 64); err == nil && n <= maxFigure {
			figure = max(figure, n)
		}
	}
	return figure
}

// withIterations returns one of Anthropic's figures for all the model calls of a reply.
// The top-level figure never includes a compaction or an advisor, and includes some or
// all of the other iterations.
func (o object) withIterations(key string, iterations []object) uint64 {
	var within, beside uint64
	for _, iteration := range iterations {
		switch string(iteration["type"]) {
		case `"compaction"`, `"advisor_message"`:
			beside += iteration.largest(key)
		default:
			within += iteration.largest(key)
		}
	}
	return max(o.largest(key), within) + beside
}

// merge parses one JSON usage object, and raises the figures to its values.
func (f *figures) merge(text []byte) {
	o := parseObject(text)
	var iterations []object
	if list := o["iterations"]; list != nil {
		_ = json.Unmarshal(list, &iterations) // the entries that are well formed still count
	}
	f.input = max(f.input, o.withIterations("input_tokens", iterations))
	f.cacheWrite = max(f.cacheWrite, o.withIterations("cache_creation_input_tokens", iterations))
	f.cacheRead = max(f.cacheRead, o.withIterations("cache_read_input_tokens", iterations))
	f.output = max(f.output, o.withIterations("output_tokens", iterations),
		o.largest("completion_tokens", "candidatesTokenCount", "responseTokenCount", "total_output_tokens"))
	f.prompt = max(f.prompt, o.largest("prompt_tokens", "promptTokenCount", "total_input_tokens"))
	f.toolInput = max(f.toolInput, o.largest("toolUsePromptTokenCount", "total_tool_use_tokens"))
	f.thoughts = max(f.thoughts, o.largest("thoughtsTokenCount", "total_thought_tokens"))
	f.cachedPart = max(f.cachedPart, o.largest("cachedContentTokenCount", "total_cached_tokens"))
	f.total = max(f.total, o.largest("total_tokens", "totalTokenCount"))
	for _, key := range []string{"prompt_tokens_details", "input_tokens_details", "input_token_details"} {
		if details := o[key]; details != nil {
			f.cachedPart = max(f.cachedPart, parseObject(details).largest("cached_tokens"))
		}
	}
	f.tokens = f.tokens.Max(f.sum())
}

func (f *figures) sum() Tokens {
	t := Tokens{Input: max(f.input+f.cacheWrite+f.cacheRead, f.prompt) + f.toolInput, Output: f.output + f.thoughts}
	// Some servers give only a total, and some leave reasoning out of the output.
	if surplus := f.total - min(f.total, t.Input+t.Output); t.Input == 0 {
		t.Input = surplus
	} else {
		t.Output += surplus
	}
	t.Cached = min(max(f.cacheRead, f.cachedPart), t.Input)
	return t
}
