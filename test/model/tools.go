package model

import (
	"fmt"
	"regexp"
	"strings"
)

// call is a use of one of the agent's tools.
type call struct {
	name  string
	input object
	// code is the input of a tool that takes a program in place of arguments.
	code string
}

// chooseCall turns a reply into a call of the tool that the request offers for it. It returns nil for a
// reply of text, and for a request with no such tool, as when an agent asks for a session's title.
func chooseCall(reply Reply, body string) *call {
	var choices []call
	switch {
	case reply.Tool != "":
		choices = []call{{name: reply.Tool, input: object{}}}
	case reply.Shell != "":
		command := object{"command": reply.Shell}
		choices = []call{
			// Codex's default models reach its other tools only through JavaScript.
			{name: "exec", code: fmt.Sprintf("text((await tools.exec_command(%s)).output)", encode(object{"cmd": reply.Shell, "yield_time_ms": 30000}))},
			{name: "exec_command", input: object{"cmd": reply.Shell}},
			{name: "Bash", input: command},
			{name: "run_shell_command", input: command},
			{name: "bash", input: with(command, object{"description": "Run a command"})},
		}
	case reply.Fetch != "":
		choices = []call{
			{name: "WebFetch", input: object{"url": reply.Fetch, "prompt": "Quote it"}},
			{name: "webfetch", input: object{"url": reply.Fetch, "format": "text"}},
			{name: "web_fetch", input: object{"url": reply.Fetch}},
		}
		if strings.Contains(body, `"functionDeclarations"`) {
			choices = []call{{name: "web_fetch", input: object{"prompt": "Quote " + reply.Fetch}}}
		}
	}
	// Claude Code offers its rarer tools only once the model has searched for them.
	if reply.Shell == "" && choices != nil {
		choices = append(choices, call{name: "ToolSearch", input: object{"query": "select:" + choices[0].name, "max_results": 1}})
	}
	for _, c := range choices {
		if strings.Contains(body, fmt.Sprintf(`"name":%q`, c.name)) {
			return &c
		}
	}
	return nil
}

// ToolResult returns the part of a request from the last tool's result on, or "" if there is none. The result
// of a search for tools does not count.
func ToolResult(body string) string {
	starts := regexp.MustCompile(`"(tool_result|function_call_output|custom_tool_call_output|functionResponse)"|"role":"tool"`).FindAllStringIndex(body, -1)
	if len(starts) <= strings.Count(body, `"tool_reference"`) {
		return ""
	}
	return body[starts[len(starts)-1][0]:]
}
