// Package advice attaches what can be done about an error, an event, a notice or a result
// to its text, as data. The text gives the advice in the API's terms, and a client may put
// its own commands and flags in their place. The package is pure.
package advice

import (
	"fmt"
	"slices"
	"strings"
)

// Kind is a sort of advice, spelt as in the API's AdviceKind.
type Kind string

// The API's AdviceKind says what each one means, and which values it has.
const (
	SetField      Kind = "SET_FIELD"
	CallMethod    Kind = "CALL_METHOD"
	AddMount      Kind = "ADD_MOUNT"
	TakeCommits   Kind = "TAKE_COMMITS"
	SyncSubmodule Kind = "SYNC_SUBMODULE"
	Connect       Kind = "CONNECT"
)

// Values are the named values of an Advice. They are not quoted, and may be a workload's.
type Values = map[string]string

// Advice is one thing that can be done. It is part of stored formats.
type Advice struct {
	Kind Kind `json:"kind"`
	// Text is the part of a message that gives this advice.
	Text   string `json:"text"`
	Values Values `json:"values,omitempty"`
}

// Message is a text with the advice that it gives. It is an error, so that
// %w puts it into another error or Message without the loss of its advice.
type Message struct {
	Text   string
	Advice []Advice
}

func (m Message) Error() string { return m.Text }

// New returns a message that is one piece of advice.
func New(kind Kind, text string, values Values) Message {
	return Message{text, []Advice{{kind, text, values}}}
}

// Field advises setting a field of the spec. value may be empty.
func Field(path, value string) Message {
	return New(SetField, "`"+strings.TrimSuffix(path+": "+value, ": ")+"`", Values{"field": path, "value": value})
}

// Call advises calling a method of the API. sandbox may be empty.
func Call(method, sandbox string) Message { return CallWith(method, sandbox, "") }

// CallWith is Call with one more field of the request to be set.
func CallWith(method, sandbox, field string) Message {
	text := fmt.Sprintf("`%s(%s)`", method, strings.Trim(sandbox+", "+field, ", "))
	return New(CallMethod, text, Values{"method": method, "sandbox": sandbox, "field": field})
}

// Sprintf formats a message, which has the advice of the arguments for %w but does not wrap them.
func Sprintf(format string, args ...any) Message {
	err := fmt.Errorf(format, args...)
	return Message{err.Error(), Of(err)}
}

// Of returns the advice of all the messages that err wraps.
func Of(err error) (all []Advice) {
	switch err := err.(type) { //nolint:errorlint // This walks the tree itself.
	case Message:
		return slices.Clip(err.Advice)
	case interface{ Unwrap() error }:
		return Of(err.Unwrap())
	case interface{ Unwrap() []error }:
		for _, wrapped := range err.Unwrap() {
			all = append(all, Of(wrapped)...)
		}
	}
	return all
}
