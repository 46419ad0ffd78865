// Package usage reads token counts out of the replies of model servers: Anthropic's
// Messages, OpenAI's chat completions and Responses, and Gemini. It runs in the
// gateway. No input is an error: what cannot be read counts as nothing.
package usage

import (
	"encoding/json"
	"strconv"
)

// maxFigure is far above any reply's tokens, and keeps sums from overflowing.
const maxFigure = 1 << 40

// Tokens are the figures of one reply. Cached is a part of Input.
type Tokens struct{ Input, Output, Cached uint64 }

// figures are the vendors' fields, by meaning. Streams repeat them as running
// totals, each event with any of them, so the largest of each is kept.
type figures struct {
	input, output uint64
	// Anthropic and Gemini count these beside the two above.
	cacheWrite, cacheRead, toolInput, thoughts uint64
	// OpenAI and Gemini count this within the input.
	cachedPart uint64
}

type object map[string]json.RawMessage

func parseObject(text []byte) (o object) {
	if json.Unmarshal(text, &o) != nil {
		return nil
	}
	return o
}

func (o object) raise(figure *uint64, keys ...string) {
	for _, key := range keys {
		if n, err := strconv.ParseUint(string(o[key]), 10, 64); err == nil && n <= maxFigure {
			*figure = max(*figure, n)
		}
	}
}

func (f *figures) merge(text []byte) {
	o := parseObject(text)
	o.raise(&f.input, "input_tokens", "prompt_tokens", "promptTokenCount")
	o.raise(&f.output, "output_tokens", "completion_tokens", "candidatesTokenCount", "responseTokenCount")
	o.raise(&f.cacheWrite, "cache_creation_input_tokens")
	o.raise(&f.cacheRead, "cache_read_input_tokens")
	o.raise(&f.toolInput, "toolUsePromptTokenCount")
	o.raise(&f.thoughts, "thoughtsTokenCount")
	o.raise(&f.cachedPart, "cachedContentTokenCount")
	for _, key := range []string{"prompt_tokens_details", "input_tokens_details", "input_token_details"} {
		if details := o[key]; details != nil {
			parseObject(details).raise(&f.cachedPart, "cached_tokens")
		}
	}
}

func (f *figures) tokens() Tokens {
	return Tokens{
		Input:  f.input + f.cacheWrite + f.cacheRead + f.toolInput,
		Output: f.output + f.thoughts,
		Cached: max(f.cacheRead, min(f.cachedPart, f.input)),
	}
}
