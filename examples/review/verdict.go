package main

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"
)

// instructions follow the prompt. Their last line is no verdict, so an agent that
// only repeats its input approves nothing.
const instructions = `

Give your reasons, then end with one line: "VERDICT: " and either APPROVE or REJECT.
`

type verdict string

const (
	approve  verdict = "approve"
	reject   verdict = "reject"
	escalate verdict = "escalate"
)

func (v verdict) exitCode() int {
	switch v {
	case approve:
		return 0
	case reject:
		return 1
	}
	return 2
}

type answer struct {
	agent, text, stderr string
	err                 error
}

// verdict takes the last line, unless anything earlier says otherwise.
func (a answer) verdict() (verdict, error) {
	text := strings.TrimSpace(a.text)
	switch {
	case a.err != nil:
		return escalate, fmt.Errorf("failed (%w)", a.err)
	case text == "":
		return escalate, errors.New("gave an empty answer")
	}
	text = strings.ToLower(text)
	last := regexp.MustCompile("(?:^|\n)[*`# \t]*verdict[* ]*:[*` ]*(approve|reject)[*`. ]*$").FindStringSubmatch(text)
	if last == nil {
		return escalate, errors.New("did not end with a verdict")
	}
	// Here the looser the match, the safer.
	for _, said := range regexp.MustCompile(`verdict(?:[\W_]*:[^\w\n]*(\w+)|(?: is)?\W*(approve|reject))`).FindAllStringSubmatch(text, -1) {
		if said[1]+said[2] != last[1] {
			return escalate, errors.New("gave conflicting verdicts")
		}
	}
	return verdict(last[1]), nil
}

// decide returns the verdict that all the answers share, or else escalates.
func decide(answers []answer) (verdict, string) {
	decision, reasons := escalate, make([]string, len(answers))
	for i, a := range answers {
		v, err := a.verdict()
		if reasons[i] = fmt.Sprintf("%s says %s", a.agent, v); err != nil {
			reasons[i] = fmt.Sprintf("%s %v", a.agent, err)
		}
		if i > 0 && v != decision {
			v = escalate
		}
		decision = v
	}
	return decision, strings.Join(reasons, "; ")
}

// printable keeps an agent from driving the reader's terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r == '\n' || r == '\t' || unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, strings.TrimSpace(text))
}
