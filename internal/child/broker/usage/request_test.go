package usage

import (
	"strings"
	"testing"
)

func TestRequestIsBoundedByWhatItAsksFor(t *testing.T) {
	type bounds struct{ hiddenInput, output, loop uint64 }
	for body, want := range map[string]bounds{
		`{"max_tokens":64000,"messages":[{"content":"\"max_tokens\":1","max_tokens":1}]}`: {0, 64000, 0},
		`{"max_completion_tokens":100,"n":8}`:                                             {0, 800, 0},
		`{"max_output_tokens":1e3,"previous_response_id":null}`:                           {0, 1000, 0},
		`{"generationConfig":{"maxOutputTokens":"500","candidate_count":2}}`:              {0, 1000, 0},
		`{"type":"response.create","response":{"max_output_tokens":70}}`:                  {0, 70, 0},
		`{"max_tokens":9000,"max\u005ftokens":1}`:                                         {0, 9000, 0},
		`{"max_tokens":-1}`: {0, longestOutput, 0},
		`{"input":"hi"}`:    {0, longestOutput, 0},

		`{"max_tokens":1,"tools":[{"name":"a","input_schema":{"type":"image"}},{"type":"function"},{"type":"bash_20250124"}]}`: {toolsOverhead, 1, 0},
		`{"max_tokens":1,"context_management":{"edits":[{"type":"clear_thinking_20251015"}]}}`:                                 {0, 1, 0},
		`{"max_tokens":1,"previous_response_id":"resp_1"}`:                                                                     {contextWindow, 1, 0},
		`{"max_tokens":1,"messages":[{"content":[{"type":"document"}]}]}`:                                                      {contextWindow, 1, 0},
		`{"max_tokens":1,"contents":[{"parts":[{"fileData":{}}]}]}`:                                                            {contextWindow, 1, 0},
		`{"max_tokens":1,"tools":[{"type":"web_search_20250305"}]}`:                                                            {toolsOverhead, 1, contextWindow},
		`{"max_tokens":1,"tools":[{"google_search":{}}]}`:                                                                      {toolsOverhead, 1, contextWindow},
		`{"max_tokens":1,"context_management":{"edits":[{"type":"compact_20260112"}]}}`:                                        {0, 1, contextWindow},
	} {
		r := ReadRequest(strings.NewReader(body))
		if got := (bounds{r.Input - uint64(len(body)) - promptOverhead, r.Output, r.Loop}); got != want {
			t.Errorf("%s is bounded by %+v, want %+v", body, got, want)
		}
	}
	for body, want := range map[string]Request{
		"":                                       Opaque(),
		"--boundary":                             Opaque(),
		`{"max_tokens":1,"temperature":NaN}`:     Unbounded(),
		`{"max_tokens":1`:                        Unbounded(),
		`{"a":` + strings.Repeat("[", 1_000_000): Unbounded(),
	} {
		if got := ReadRequest(strings.NewReader(body)); got != want {
			t.Errorf("%.40q is read as %+v, want %+v", body, got, want)
		}
	}
}

func FuzzEveryRequestReservesSomethingAndNoSumOverflows(f *testing.F) {
	f.Add(`{"max_tokens":1e300,"n":"1e300","tools":[{"type":"mcp"}],"response":{"prompt":[]}}`)
	f.Fuzz(func(t *testing.T, body string) {
		if r := ReadRequest(strings.NewReader(body)); r.Input == 0 || r.Output == 0 || max(r.Input, r.Output, r.Loop, r.Unseen) > maxFigure {
			t.Errorf("%q is read as %+v", body, r)
		}
	})
}
