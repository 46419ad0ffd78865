package model

import (
	"maps"
	"net/http"
)

// with returns a copy of base with some members replaced.
func with(base, changes object) object {
	merged := maps.Clone(base)
	maps.Copy(merged, changes)
	return merged
}

func (x *exchange) messages() {
	block, stop := object{"type": "text", "text": x.Text}, "end_turn"
	if x.call != nil {
		block, stop = object{"type": "tool_use", "id": "toolu_" + x.id, "name": x.call.name, "input": x.call.input}, "tool_use"
	}
	message := object{
		"id": "msg_" + x.id, "type": "message", "role": "assistant", "model": x.Model, "content": []object{block},
		"stop_reason": stop, "stop_sequence": nil, "usage": object{"input_tokens": InputTokens, "output_tokens": OutputTokens},
	}
	if !x.Stream {
		x.whole(http.StatusOK, message)
		return
	}
	x.event("message_start", object{"message": with(message, object{
		"content": []object{}, "stop_reason": nil, "usage": object{"input_tokens": InputTokens, "output_tokens": 1},
	})})
	delta := func(delta object) { x.event("content_block_delta", object{"index": 0, "delta": delta}) }
	if x.call != nil {
		x.event("content_block_start", object{"index": 0, "content_block": with(block, object{"input": object{}})})
		delta(object{"type": "input_json_delta", "partial_json": encode(x.call.input)})
	} else {
		x.event("content_block_start", object{"index": 0, "content_block": with(block, object{"text": ""})})
		x.words(func(word string) { delta(object{"type": "text_delta", "text": word}) })
	}
	x.event("content_block_stop", object{"index": 0})
	x.event("message_delta", object{"delta": object{"stop_reason": stop, "stop_sequence": nil}, "usage": object{"output_tokens": OutputTokens}})
	x.event("message_stop", object{})
}

func (x *exchange) chat() {
	base := object{"id": "chatcmpl-" + x.id, "object": "chat.completion", "created": 1, "model": x.Model}
	usage := object{"prompt_tokens": InputTokens, "completion_tokens": OutputTokens, "total_tokens": InputTokens + OutputTokens}
	message, stop := object{"role": "assistant", "content": x.Text}, "stop"
	if x.call != nil {
		function := object{"name": x.call.name, "arguments": encode(x.call.input)}
		calls := []object{{"index": 0, "id": "call_" + x.id, "type": "function", "function": function}}
		message, stop = with(message, object{"content": nil, "tool_calls": calls}), "tool_calls"
	}
	if !x.Stream {
		choice := object{"index": 0, "message": message, "finish_reason": stop}
		x.whole(http.StatusOK, with(base, object{"choices": []object{choice}, "usage": usage}))
		return
	}
	base["object"] = "chat.completion.chunk"
	chunk := func(delta object, finish any) {
		x.data(encode(with(base, object{"choices": []object{{"index": 0, "delta": delta, "finish_reason": finish}}})))
	}
	if x.call != nil {
		chunk(message, nil)
	} else {
		chunk(object{"role": "assistant", "content": ""}, nil)
		x.words(func(word string) { chunk(object{"content": word}, nil) })
	}
	chunk(object{}, stop)
	// As the real API does, a stream reports usage only when asked to.
	if x.StreamOptions.IncludeUsage {
		x.data(encode(with(base, object{"choices": []object{}, "usage": usage})))
	}
	x.data("[DONE]")
}

func (x *exchange) responses() {
	part := object{"type": "output_text", "text": x.Text, "annotations": []object{}}
	item := object{"id": "msg_" + x.id, "type": "message", "role": "assistant", "status": "completed", "content": []object{part}}
	if x.call != nil {
		item = object{
			"id": "fc_" + x.id, "type": "function_call", "call_id": "call_" + x.id, "status": "completed",
			"name": x.call.name, "arguments": encode(x.call.input),
		}
		if x.call.code != "" {
			item = with(item, object{"id": "ctc_" + x.id, "type": "custom_tool_call", "input": x.call.code})
			delete(item, "arguments")
		}
	}
	response := object{
		"id": "resp_" + x.id, "object": "response", "created_at": 1, "model": x.Model, "status": "completed", "output": []object{item},
		"usage": object{
			"input_tokens": InputTokens, "input_tokens_details": object{"cached_tokens": 0},
			"output_tokens": OutputTokens, "output_tokens_details": object{"reasoning_tokens": 0},
			"total_tokens": InputTokens + OutputTokens,
		},
	}
	if !x.Stream {
		x.whole(http.StatusOK, response)
		return
	}
	x.event("response.created", object{"response": with(response, object{"status": "in_progress", "output": []object{}, "usage": nil})})
	if x.Generate != nil && !*x.Generate {
		x.event("response.completed", object{"response": with(response, object{"output": []object{}})})
		return
	}
	if x.call == nil {
		at := object{"item_id": item["id"], "output_index": 0, "content_index": 0}
		x.event("response.output_item.added", object{"output_index": 0, "item": with(item, object{"status": "in_progress", "content": []object{}})})
		x.event("response.content_part.added", with(at, object{"part": with(part, object{"text": ""})}))
		x.words(func(word string) { x.event("response.output_text.delta", with(at, object{"delta": word})) })
		x.event("response.output_text.done", with(at, object{"text": x.Text}))
	}
	x.event("response.output_item.done", object{"output_index": 0, "item": item})
	x.event("response.completed", object{"response": response})
}

func (x *exchange) gemini() {
	candidate := func(part object) object {
		return object{"index": 0, "content": object{"role": "model", "parts": []object{part}}}
	}
	wrap := func(reply object) object {
		if x.wrapped {
			return object{"response": reply, "traceId": x.id}
		}
		return reply
	}
	last := object{"text": x.Text}
	switch {
	case x.call != nil:
		last = object{"functionCall": object{"name": x.call.name, "args": x.call.input}}
	case x.Stream:
		// Each chunk repeats the totals so far.
		x.words(func(word string) {
			x.data(encode(wrap(object{
				"candidates":    []object{candidate(object{"text": word})},
				"usageMetadata": object{"promptTokenCount": InputTokens, "totalTokenCount": InputTokens},
			})))
		})
		last = object{"text": ""}
	}
	reply := object{
		"responseId": x.id, "candidates": []object{with(candidate(last), object{"finishReason": "STOP"})},
		"usageMetadata": object{"promptTokenCount": InputTokens, "candidatesTokenCount": OutputTokens, "totalTokenCount": InputTokens + OutputTokens},
	}
	if x.Stream {
		x.data(encode(wrap(reply)))
	} else {
		x.whole(http.StatusOK, wrap(reply))
	}
}
