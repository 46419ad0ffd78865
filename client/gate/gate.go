// Package gate decides whether an agent's tool call runs, goes to a person for
// review, or is refused.
//
// The gate is a convenience: it spares a person the routine calls and stops
// well-known slips. The sandbox is the boundary. A script can hide what it does
// from any reading of its text, and the gate does not try to prevent that.
//
// The package is pure. It stands apart from package client so that only its own
// importers link a shell parser.
package gate

import (
	"cmp"
	"fmt"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// Verdict is what is to become of a call. Its zero value refuses.
type Verdict int

// The verdicts.
const (
	Deny Verdict = iota
	Review
	Allow
)

func (v Verdict) String() string {
	switch v {
	case Allow:
		return "allow"
	case Review:
		return "review"
	default:
		return "deny"
	}
}

// Kind is what a tool can do. A tool of no known kind needs review.
type Kind int

// The kinds of tool.
const (
	// KindReadOnly changes nothing.
	KindReadOnly Kind = iota + 1
	// KindFile changes files inside the sandbox.
	KindFile
	// KindShell runs commands inside the sandbox.
	KindShell
	// KindNetwork reaches other hosts by itself, as a fetch or a search does.
	KindNetwork
)

// Preset gives the verdicts of the tools that have no [Setting].
type Preset string

// The presets.
const (
	// ReviewShell allows read-only and file tools. Shell and network tools need review.
	ReviewShell Preset = "review-shell"
	// AllowShell is ReviewShell with shell tools allowed too.
	AllowShell Preset = "allow-shell"
)

// ParsePreset returns the preset of that name.
func ParsePreset(name string) (Preset, error) {
	if p := Preset(name); p == ReviewShell || p == AllowShell {
		return p, nil
	}
	return "", fmt.Errorf("%q is not %s or %s", name, ReviewShell, AllowShell)
}

// Setting overrides the preset for one tool.
type Setting string

// The settings.
const (
	// ToolAllow needs no review, unless the sandbox is not confirmed or the command cannot
	// be read. Destructive commands, sudo and downloaded scripts are still denied.
	ToolAllow Setting = "allow"
	// ToolAsk sends each call for review.
	ToolAsk Setting = "ask"
	// ToolDeny refuses each call.
	ToolDeny Setting = "deny"
	// ToolHidden refuses each call, and the tool is not to be offered.
	ToolHidden Setting = "hidden"
)

// ParseSetting returns the setting of that name.
func ParseSetting(name string) (Setting, error) {
	switch s := Setting(name); s {
	case ToolAllow, ToolAsk, ToolDeny, ToolHidden:
		return s, nil
	default:
		return "", fmt.Errorf("%q is not %s, %s, %s or %s", name, ToolAllow, ToolAsk, ToolDeny, ToolHidden)
	}
}

// Gate is a set of choices. Its zero value is the preset [ReviewShell].
type Gate struct {
	Preset Preset
	// Tools holds settings by tool name. An unknown setting denies.
	Tools map[string]Setting
}

// Call is one use of a tool.
type Call struct {
	Tool string
	Kind Kind
	// Script is the shell text that the call would run, if any.
	Script string
	// Argv is the program and arguments that it would run with no shell, if any.
	Argv []string
	// Stdin is the command's input, if that is known. A shell with no script runs it.
	Stdin string
	// Dir is where the command starts, absolute or relative to Workspace.
	Dir string
	// Workspace is the workspace's path inside the sandbox, which is the target in
	// its spec once it runs. Default: /workspace.
	Workspace string
}

// Decision is a verdict with its reason, which is for people and for the model.
type Decision struct {
	Verdict Verdict
	Reason  string
}

// Visible reports whether the tool is to be offered to the model.
func (g Gate) Visible(tool string) bool { return g.Tools[tool] != ToolHidden }

// Decide judges a call, given a fresh report on the sandbox in which it would
// run. A nil report is one that does not say sandboxed.
func (g Gate) Decide(call Call, report *cordonv1.Isolation) Decision {
	setting := g.Tools[call.Tool]
	if setting != "" && setting != ToolAllow && setting != ToolAsk {
		return Decision{Deny, fmt.Sprintf("the tool %s is set to %s", call.Tool, setting)}
	}
	harm, unreadable := inspect(call)
	switch {
	case harm != "":
		return Decision{Deny, "the command " + harm}
	case report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED:
		return Decision{Review, "the sandbox is not confirmed: " + cmp.Or(report.GetMessage(), "nothing says that commands are confined")}
	case unreadable != nil:
		return Decision{Review, "the command cannot be checked: " + unreadable.Error()}
	case setting == ToolAsk:
		return Decision{Review, fmt.Sprintf("the tool %s is set to ask", call.Tool)}
	case setting == ToolAllow:
		return Decision{Allow, fmt.Sprintf("the tool %s is set to allow", call.Tool)}
	case call.Kind == KindReadOnly, call.Kind == KindFile, call.Kind == KindShell && g.Preset == AllowShell:
		return Decision{Allow, "the preset allows it"}
	case call.Kind == KindShell:
		return Decision{Review, "shell commands need review"}
	case call.Kind == KindNetwork:
		return Decision{Review, "network tools need review"}
	default:
		return Decision{Review, "tools of an unknown kind need review"}
	}
}
