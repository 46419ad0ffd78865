package codec

import (
	"testing"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func FuzzRefillAgreesWithProtobuf(f *testing.F) {
	for _, seed := range []string{"\x12\x03new", "\x12\x03new\x1a\x00", "\x12\x09new", "\x0a\x03\x0a\x01s", "\x10\x03new", ""} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, wire []byte) {
		got := &cordonv1.WriteFileRequest{Request: &cordonv1.WriteFileRequest_Data{Data: []byte{1, 2, 3, 4}}}
		want := &cordonv1.WriteFileRequest{}
		if refill(got, wire) && (proto.Unmarshal(wire, want) != nil || !proto.Equal(got, want)) {
			t.Errorf("decoded %q as %v, want %v", wire, got, want)
		}
	})
}
