package initproc

import (
	"math"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/initmsg"
)

// conversation packs reports as the fuzzer's input: each after a byte with its length.
func conversation(reports ...initmsg.Report) (data []byte) {
	for _, r := range reports {
		packed := r.Pack(nil)
		data = append(append(data, byte(len(packed))), packed...)
	}
	return data
}

// hear plays a conversation to a supervisor that awaits commands 1 and 2, and
// reports whether it accepted all of it.
func hear(data []byte, recalling bool) (commands []*Command, accepted bool) {
	i := &Init{}
	commands = []*Command{i.tracker.expect(i, 1), i.tracker.expect(i, 2)}
	if recalling {
		i.tracker.recalled, i.tracker.nonce, i.tracker.stale = make(chan struct{}), 99, true
	}
	for len(data) > 0 {
		size := min(int(data[0]), len(data)-1)
		var r initmsg.Report
		if r.Unpack(data[1:1+size]) != nil || !i.tracker.admit(r) {
			return commands, false
		}
		data = data[1+size:]
	}
	return commands, true
}

type exchange struct {
	reports             []initmsg.Report
	recalling, accepted bool
}

func exchanges() map[string]exchange {
	started, exited := initmsg.Report{Kind: initmsg.ReportStarted, ID: 1, Number: 2}, initmsg.Report{Kind: initmsg.ReportExited, ID: 1, Number: 3 << 8}
	recalling, recalled := initmsg.Report{Kind: initmsg.ReportRecalling, ID: 99}, initmsg.Report{Kind: initmsg.ReportRecalled, ID: 99}
	unknown := initmsg.Report{Kind: initmsg.ReportUnknown, ID: 2}
	return map[string]exchange{
		"a run and a failure":       {[]initmsg.Report{started, {Kind: initmsg.ReportFailed, ID: 2, Number: 127, Text: "no"}, exited}, false, true},
		"a recall after old news":   {[]initmsg.Report{exited, {Kind: initmsg.ReportRecalling, ID: 98}, recalling, started, exited, unknown, recalled}, true, true},
		"an end with no start":      {[]initmsg.Report{exited}, false, false},
		"two starts":                {[]initmsg.Report{started, started}, false, false},
		"two ends":                  {[]initmsg.Report{started, exited, exited}, false, false},
		"another command":           {[]initmsg.Report{{Kind: initmsg.ReportStarted, ID: 3, Number: 2}}, false, false},
		"init's own pid":            {[]initmsg.Report{{Kind: initmsg.ReportStarted, ID: 1, Number: 1}}, false, false},
		"a failure with code 0":     {[]initmsg.Report{{Kind: initmsg.ReportFailed, ID: 1}}, false, false},
		"a status that is none":     {[]initmsg.Report{started, {Kind: initmsg.ReportExited, ID: 1, Number: 1 << 32}}, false, false},
		"a denial outside a recall": {[]initmsg.Report{recalling, recalled, unknown}, true, false},
		"a recall nobody asked for": {[]initmsg.Report{{Kind: initmsg.ReportRecalled}}, false, false},
		"an unknown kind":           {[]initmsg.Report{{Kind: 77, ID: 1}}, false, false},
	}
}

func TestInitIsBelievedOnlyWhereItAnswersARequest(t *testing.T) {
	for name, e := range exchanges() {
		if _, accepted := hear(conversation(e.reports...), e.recalling); accepted != e.accepted {
			t.Errorf("%s: accepted is %v", name, accepted)
		}
	}
	long := initmsg.Report{Kind: initmsg.ReportFailed, ID: 1, Number: 127, Text: strings.Repeat("x", initmsg.MaxText+1)}
	if new(initmsg.Report).Unpack(long.Pack(nil)) == nil {
		t.Error("a text over the limit was accepted")
	}
}

// A second answer would block on its channel, and so show as a hang.
func FuzzReportsGiveEachCommandOneSoundStartAndEnd(f *testing.F) {
	for _, e := range exchanges() {
		f.Add(conversation(e.reports...), e.recalling)
	}
	f.Fuzz(func(t *testing.T, data []byte, recalling bool) {
		commands, _ := hear(data, recalling)
		for _, c := range commands {
			var start Started
			if len(c.Started) > 0 {
				start = <-c.Started
			}
			if start.PID < 0 || start.PID == 1 || start.PID > math.MaxInt32 || len(c.Exited) > 0 && start.PID == 0 {
				t.Errorf("command %d started as %+v and has %d ends", c.id, start, len(c.Exited))
			}
			if e := start.Err; e != nil && (e.Code < initmsg.CodeFailed || e.Code > initmsg.CodeNotFound || len(e.Message) > initmsg.MaxText) {
				t.Errorf("command %d failed with %+v", c.id, e)
			}
		}
	})
}
