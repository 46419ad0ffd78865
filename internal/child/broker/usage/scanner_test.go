package usage

import (
	"slices"
	"strings"
	"testing"
)

func samples() map[string]Tokens {
	return map[string]Tokens{
		// Anthropic.
		`{"content":[{"text":"hi"}],"usage":{"input_tokens":10,"cache_creation_input_tokens":200,"cache_read_input_tokens":3000,"cache_creation":{"ephemeral_5m_input_tokens":200},"output_tokens":5}}`: {3210, 5, 3000},
		"event: message_start\ndata: {\"message\":{\"content\":[],\"usage\":{\"input_tokens\":25,\"output_tokens\":1}}}\n\n: ping\n\n" +
			"event: message_delta\ndata: {\"usage\":{\"output_tokens\":9}}\n\ndata: {\"usage\":{\"input_tokens\":25,\"output_tokens\":15}}\n\n": {25, 15, 0},
		// A compaction and an advisor are beside the top-level figures, and the other iterations within them.
		`{"usage":{"input_tokens":23000,"output_tokens":1000,"iterations":[{"type":"compaction","input_tokens":180000,"output_tokens":3500},{"type":"message","input_tokens":23000,"output_tokens":1000}]}}`:                                                                          {203000, 4500, 0},
		`{"usage":{"input_tokens":10,"output_tokens":5,"iterations":[{"type":"message","input_tokens":10,"output_tokens":2},{"type": "advisor_message","input_tokens":100,"output_tokens":50},{"type":"message","input_tokens":20,"cache_read_input_tokens":10,"output_tokens":3}]}}`: {140, 55, 10},
		`{"usage":{"input_tokens":12,"output_tokens":9,"iterations":[{"type":"message","input_tokens":10,"output_tokens":1},{"type":"fallback_message","input_tokens":12,"output_tokens":9}]}}`:                                                                                       {22, 10, 0},
		`{"usage":{"input_tokens":12,"output_tokens":9,"iterations":null}}`:                                       {12, 9, 0},
		`{"usage":{"input_tokens":12,"output_tokens":9,"iterations":[7,{"type":"compaction","input_tokens":1}]}}`: {13, 9, 0},
		"data: {\"message\":{\"usage\":{\"input_tokens\":900,\"output_tokens\":1}}}\n\n" +
			`data: {"usage":{"input_tokens":50,"output_tokens":7,"iterations":[{"type":"compaction","input_tokens":900,"output_tokens":40},{"type":"message","input_tokens":50,"output_tokens":7}]}}`: {950, 47, 0},
		// Servers that imitate OpenAI.
		`{"usage":{"prompt_tokens":110,"completion_tokens":5,"cache_read_input_tokens":100}}`: {110, 5, 100},
		`{"usage":{"prompt_tokens":10,"completion_tokens":5,"total_tokens":45}}`:              {10, 35, 0},
		`{"usage":{"total_tokens":45}}`: {45, 0, 0},
		// Gemini's Interactions.
		`{"object":"interaction","usage":{"total_input_tokens":7,"initial_input_tokens":6,"total_cached_tokens":3,"total_output_tokens":20,"total_thought_tokens":22,"total_tool_use_tokens":4,"total_tokens":53,"input_tokens_by_modality":[{"modality":"text","tokens":7}]}}`: {11, 42, 3},
		`data: {"event_type":"step.delta","metadata":{"total_usage":{"total_input_tokens":11,"total_output_tokens":2}}}`:                                                                                                                                                        {11, 2, 0},
		`data: {"event_type":"step.stop","step_usage":{"total_output_tokens":4},"usage":{"total_input_tokens":11,"total_output_tokens":4}}` + "\n\n" +
			`data: {"interaction":{"usage":{"total_input_tokens":11,"total_output_tokens":90,"total_thought_tokens":245,"total_tokens":346}},"event_type":"interaction.completed"}`: {11, 335, 0},
		// OpenAI.
		`{"usage":{"prompt_tokens":19,"completion_tokens":10,"total_tokens":29,"prompt_tokens_details":{"cached_tokens":4},"completion_tokens_details":{"reasoning_tokens":6}}}`:                  {19, 10, 4},
		"data: {\"choices\":[{}],\"usage\":null}\n\ndata:{\"choices\":[],\"usage\":{\"prompt_tokens\":8,\"completion_tokens\":2}}\n\ndata: [DONE]\n\n":                                            {8, 2, 0},
		"data: {\"response\":{\"usage\":null}}\n\ndata: {\"response\":{\"output\":[{}],\"usage\":{\"input_tokens\":37,\"input_tokens_details\":{\"cached_tokens\":7},\"output_tokens\":11}}}\n\n": {37, 11, 7},
		// Gemini.
		"\ufeff {\n \"usageMetadata\" : {\"promptTokenCount\": 9, \"candidatesTokenCount\": 4, \"thoughtsTokenCount\": 20, \"toolUsePromptTokenCount\": 1, \"cachedContentTokenCount\": 2}}": {10, 24, 2},
		`[{"usageMetadata":{"promptTokenCount":9,"candidatesTokenCount":1}},{"usageMetadata":{"promptTokenCount":9,"candidatesTokenCount":6}}]`:                                              {9, 6, 0},
		"data: {\"usageMetadata\":{\"promptTokenCount\":9}}\r\n\r\ndata: {\"usageMetadata\":\r\ndata: {\"candidatesTokenCount\":6}}\r\r":                                                     {9, 6, 0},

		// What the model wrote is no figure.
		`{"content":[{"input":{"usage":{"input_tokens":99}}}],"text":"\"usage\":{\"input_tokens\":99}\\","usage":{"input_tokens":1}}`: {1, 0, 0},
		"event: {\"usage\":{\"input_tokens\":99}}\n\n": {},
		// A bad figure is 0, and spoils no other.
		`{"usage":{"input_tokens":-5,"output_tokens":7}}`:                                         {0, 7, 0},
		`{"usage":{"input_tokens":"5","output_tokens":1.5,"prompt_tokens":null}}`:                 {},
		`{"usage":{"input_tokens":18446744073709551615,"output_tokens":{},"prompt_tokens":1e99}}`: {},
		`{"usage":[{"input_tokens":5}]}`:                                                          {},
		`{"usage":{"input_tokens":5,`:                                                             {},
		"data: {\"usage\":{\"broken\n\ndata: {\"usage\":{\"output_tokens\":3}}\n\n":               {0, 3, 0},
		`{"usage":{"pad":"` + strings.Repeat("x", maxUsageBytes) + `","input_tokens":5}}`:         {},
	}
}

func TestFiguresAreReadFromEachVendorsReplies(t *testing.T) {
	for reply, want := range samples() {
		var s Scanner
		if s.Scan([]byte(reply)); s.Reading().Tokens != want {
			t.Errorf("read %+v, want %+v, from %.300s", s.Reading().Tokens, want, reply)
		}
	}
}

func FuzzReadingNeverFallsNorDependsOnHowTheReplyIsCut(f *testing.F) {
	for reply := range samples() {
		f.Add([]byte(reply[:min(len(reply), 1000)]), uint8(0))
	}
	f.Fuzz(func(t *testing.T, reply []byte, size uint8) {
		var whole, cut Scanner
		whole.Scan(reply)
		for part := range slices.Chunk(reply, int(size)+1) {
			before := cut.Reading()
			cut.Scan(part)
			if now := cut.Reading(); now.Input < before.Input || now.Output < before.Output || now.Cached < before.Cached || now.Cached > now.Input {
				t.Fatalf("%+v became %+v", before, now)
			}
		}
		if whole.Reading() != cut.Reading() {
			t.Errorf("whole it reads %+v, and in pieces %+v", whole.Reading(), cut.Reading())
		}
	})
}
