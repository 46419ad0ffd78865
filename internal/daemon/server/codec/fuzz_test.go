package codec

import (
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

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
