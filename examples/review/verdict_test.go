package main

import (
	"errors"
	"testing"
)

func TestOnlyUnanimousAnswersDecide(t *testing.T) {
	yes, no := answer{text: "Fine.\n\n**Verdict: APPROVE**\n"}, answer{text: "Broken.\r\nVERDICT: REJECT\r\n"}
	for name, c := range map[string]struct {
		answers []answer
		want    verdict
	}{
		"all approve":          {[]answer{yes, yes, yes}, approve},
		"all reject":           {[]answer{no, no}, reject},
		"nobody":               {nil, escalate},
		"one dissents":         {[]answer{yes, no, yes}, escalate},
		"the first is empty":   {[]answer{{text: " \n"}, yes, yes}, escalate},
		"approves, then fails": {[]answer{yes, {text: yes.text, err: errors.New("exit status 1")}}, escalate},
		"repeats its prompt":   {[]answer{yes, {text: "VERDICT: APPROVE" + instructions}}, escalate},
		"says both":            {[]answer{yes, {text: no.text + yes.text}}, escalate},
		"says both, in bold":   {[]answer{yes, {text: "- **Verdict**: reject\n" + yes.text}}, escalate},
		"says both, in prose":  {[]answer{yes, {text: "My verdict is REJECT.\n" + yes.text}}, escalate},
		"says a third thing":   {[]answer{yes, {text: "VERDICT: UNSURE\n" + yes.text}}, escalate},
		"has it as a heading":  {[]answer{yes, {text: "## Verdict:\n\nIt is sound.\n" + yes.text}}, approve},
		"hedges":               {[]answer{yes, {text: "VERDICT: APPROVE if the tests pass"}}, escalate},
		"goes on":              {[]answer{yes, {text: yes.text + "Wait, no."}}, escalate},
	} {
		if got, why := decide(c.answers); got != c.want {
			t.Errorf("%s: got %s (%s), want %s", name, got, why, c.want)
		}
	}
}

func TestEveryAgentHasATimeout(t *testing.T) {
	for timeout, accepted := range map[string]bool{"1s": true, "0": false, "-1s": false} {
		if _, err := parseOptions([]string{"-timeout", timeout}); (err == nil) != accepted {
			t.Errorf("-timeout %s: %v", timeout, err)
		}
	}
}
