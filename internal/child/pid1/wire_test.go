package pid1

import (
	"bytes"
	"encoding/hex"
	"math"
	"reflect"
	"strings"
	"testing"
)

// Inits of this version will meet every later supervisor.
func TestMessagesOfVersionOneKeepTheirBytes(t *testing.T) {
	start := request{Kind: askStart, ID: 300, Number: 9, IDs: []uint64{7}, Program: Program{
		Argv: [][]byte{[]byte("ls"), {}}, Env: []string{"A=b"}, Dir: "/", Terminal: true, Deadline: 5,
	}}
	packed := start.Pack(nil)
	var back request
	if err := back.Unpack(packed); hex.EncodeToString(packed) != "01ac02090105010702026c73000103413d62012f" || err != nil || !reflect.DeepEqual(back, start) {
		t.Errorf("the request is %x, and reads as %+v: %v", packed, back, err)
	}
	var r report
	if err := r.Unpack([]byte("\x02\xac\x02\x7f\x05\x02no")); err != nil || r != (report{Kind: saidFailed, ID: 300, Number: 127, At: 5, Text: "no"}) {
		t.Errorf("the report reads as %+v: %v", r, err)
	}
}

// conversation packs reports as the fuzzer's input: each after a byte with its length.
func conversation(reports ...report) (data []byte) {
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
	commands = []*Command{i.ledger.expect(i, 1), i.ledger.expect(i, 2)}
	if recalling {
		i.ledger.recalled, i.ledger.nonce, i.ledger.stale = make(chan struct{}), 99, true
	}
	for len(data) > 0 {
		size := min(int(data[0]), len(data)-1)
		var r report
		if r.Unpack(data[1:1+size]) != nil || !i.ledger.admit(r) {
			return commands, false
		}
		data = data[1+size:]
	}
	return commands, true
}

type exchange struct {
	reports             []report
	recalling, accepted bool
}

func exchanges() map[string]exchange {
	started, exited := report{Kind: saidStarted, ID: 1, Number: 2}, report{Kind: saidExited, ID: 1, Number: 3 << 8}
	recalling, recalled := report{Kind: saidRecalling, ID: 99}, report{Kind: saidRecalled, ID: 99}
	unknown := report{Kind: saidUnknown, ID: 2}
	return map[string]exchange{
		"a run and a failure":       {[]report{started, {Kind: saidFailed, ID: 2, Number: 127, Text: "no"}, exited}, false, true},
		"a recall after old news":   {[]report{exited, {Kind: saidRecalling, ID: 98}, recalling, started, exited, unknown, recalled}, true, true},
		"an end with no start":      {[]report{exited}, false, false},
		"two starts":                {[]report{started, started}, false, false},
		"two ends":                  {[]report{started, exited, exited}, false, false},
		"another command":           {[]report{{Kind: saidStarted, ID: 3, Number: 2}}, false, false},
		"init's own pid":            {[]report{{Kind: saidStarted, ID: 1, Number: 1}}, false, false},
		"a failure with code 0":     {[]report{{Kind: saidFailed, ID: 1}}, false, false},
		"a status that is none":     {[]report{started, {Kind: saidExited, ID: 1, Number: 1 << 32}}, false, false},
		"a denial outside a recall": {[]report{recalling, recalled, unknown}, true, false},
		"a recall nobody asked for": {[]report{{Kind: saidRecalled}}, false, false},
		"an unknown kind":           {[]report{{Kind: 77, ID: 1}}, false, false},
	}
}

func TestInitIsBelievedOnlyWhereItAnswersARequest(t *testing.T) {
	for name, e := range exchanges() {
		if _, accepted := hear(conversation(e.reports...), e.recalling); accepted != e.accepted {
			t.Errorf("%s: accepted is %v", name, accepted)
		}
	}
	long := report{Kind: saidFailed, ID: 1, Number: 127, Text: strings.Repeat("x", maxText+1)}
	if new(report).Unpack(long.Pack(nil)) == nil {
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
			if e := start.Err; e != nil && (e.Code < CodeFailed || e.Code > CodeNotFound || len(e.Message) > maxText) {
				t.Errorf("command %d failed with %+v", c.id, e)
			}
		}
	})
}

func FuzzARequestThatIsAcceptedSurvivesRepacking(f *testing.F) {
	for _, r := range []request{
		{Kind: askStart, ID: 1, Program: Program{Argv: [][]byte{[]byte("true")}, Env: []string{"A=b"}, Dir: "/", Deadline: math.MaxInt64}},
		{Kind: askRecall, ID: 99, IDs: []uint64{1, 1 << 40}},
	} {
		f.Add(r.Pack(nil))
	}
	f.Add([]byte("\x01\x01\x00\x00\x00\xff\xff\xff\xff\xff\xff\xff\xff\x7f"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var first, second request
		if first.Unpack(data) != nil {
			return
		}
		if err := second.Unpack(first.Pack(nil)); err != nil || !bytes.Equal(first.Pack(nil), second.Pack(nil)) {
			t.Errorf("%+v became %+v: %v", first, second, err)
		}
	})
}
