package initmsg

import (
	"bytes"
	"encoding/hex"
	"math"
	"reflect"
	"testing"
)

// Inits of this version will meet every later supervisor.
func TestMessagesOfVersionOneKeepTheirBytes(t *testing.T) {
	start := Request{Kind: RequestStart, ID: 300, Number: 9, IDs: []uint64{7}, Program: Program{
		Argv: [][]byte{[]byte("ls"), {}}, Env: []string{"A=b"}, Dir: "/", Terminal: true, Deadline: 5,
	}}
	packed := start.Pack(nil)
	var back Request
	if err := back.Unpack(packed); hex.EncodeToString(packed) != "01ac02090105010702026c73000103413d62012f" || err != nil || !reflect.DeepEqual(back, start) {
		t.Errorf("the request is %x, and reads as %+v: %v", packed, back, err)
	}
	var r Report
	if err := r.Unpack([]byte("\x02\xac\x02\x7f\x05\x02no")); err != nil || r != (Report{Kind: ReportFailed, ID: 300, Number: 127, At: 5, Text: "no"}) {
		t.Errorf("the report reads as %+v: %v", r, err)
	}
}

func FuzzARequestThatIsAcceptedSurvivesRepacking(f *testing.F) {
	for _, r := range []Request{
		{Kind: RequestStart, ID: 1, Program: Program{Argv: [][]byte{[]byte("true")}, Env: []string{"A=b"}, Dir: "/", User: "db", Deadline: math.MaxInt64}},
		{Kind: RequestRecall, ID: 99, IDs: []uint64{1, 1 << 40}},
	} {
		f.Add(r.Pack(nil))
	}
	f.Add([]byte("\x01\x01\x00\x00\x00\xff\xff\xff\xff\xff\xff\xff\xff\x7f"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var first, second Request
		if first.Unpack(data) != nil {
			return
		}
		if err := second.Unpack(first.Pack(nil)); err != nil || !bytes.Equal(first.Pack(nil), second.Pack(nil)) {
			t.Errorf("%+v became %+v: %v", first, second, err)
		}
	})
}
