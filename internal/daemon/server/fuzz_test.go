package server

import (
	"bytes"
	"io"
	"slices"
	"testing"

	"golang.org/x/net/http2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func FuzzFramesAreFoundWhereHTTP2FindsThem(f *testing.F) {
	var seed bytes.Buffer
	framer := http2.NewFramer(&seed, nil)
	_, _, _ = framer.WriteSettings(), framer.WriteDataPadded(1, true, []byte("data"), []byte{0, 0}), framer.WriteRSTStream(1<<31-1, 8)
	for _, chunk := range []uint8{0, 8, 9, 200} {
		f.Add(seed.Bytes(), chunk)
	}
	f.Fuzz(func(t *testing.T, data []byte, chunk uint8) {
		var got, want [][4]uint32
		fields := func(h http2.FrameHeader) [4]uint32 {
			return [4]uint32{h.Length, uint32(h.Type), uint32(h.Flags), h.StreamID}
		}
		var scanner frameScanner
		for part := range slices.Chunk(data, 1+int(chunk)) {
			scanner.scan(part, func(h http2.FrameHeader) { got = append(got, fields(h)) })
		}
		for r := bytes.NewReader(data); ; {
			h, err := http2.ReadFrameHeader(r)
			if err != nil {
				break
			}
			want = append(want, fields(h))
			_, _ = r.Seek(int64(h.Length), io.SeekCurrent)
		}
		if !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func FuzzNoRequestDecodesToMoreThanItWeighs(f *testing.F) {
	seed, err := proto.Marshal(&cordonv1.LaunchRequest{Spec: &cordonv1.Spec{
		Mounts: []*cordonv1.Mount{{}, {Source: "/a"}}, Labels: map[string]string{"a": ""}, Network: &cordonv1.Network{Allow: []string{"", "a.test"}},
	}})
	if err != nil {
		f.Fatal(err)
	}
	f.Add(seed)
	f.Add(slices.Concat(seed, seed, []byte{0xff}))
	f.Fuzz(func(t *testing.T, data []byte) {
		request := new(cordonv1.LaunchRequest).ProtoReflect()
		weight := weigh(data, request.Descriptor(), 0)
		if weight > maxCost {
			return
		}
		// What was decoded before an error has been allocated too.
		_ = proto.Unmarshal(data, request.Interface())
		cost := 0
		_ = protorange.Range(request, func(at protopath.Values) error {
			switch last := at.Index(-1); last.Step.Kind() {
			case protopath.ListIndexStep, protopath.MapIndexStep:
				cost += valueCost
				if field := at.Index(-2).Step.FieldDescriptor(); field.Message() != nil {
					cost += messageCost
				}
			default:
			}
			return nil
		})
		if cost > weight {
			t.Errorf("weighed at %d, and its entries cost %d", weight, cost)
		}
	})
}
