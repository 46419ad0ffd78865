package server

import (
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// fill gives every field a value of its own. An enum gets its last value, and a oneof its last field.
func fill(m protoreflect.Message, serial *int32) {
	value := func(field protoreflect.FieldDescriptor, empty protoreflect.Value) protoreflect.Value {
		*serial++
		switch field.Kind() {
		case protoreflect.MessageKind:
			fill(empty.Message(), serial)
			return empty
		case protoreflect.EnumKind:
			values := field.Enum().Values()
			return protoreflect.ValueOfEnum(values.Get(values.Len() - 1).Number())
		default:
			return protoreflect.ValueOf(map[protoreflect.Kind]any{
				protoreflect.BoolKind: true, protoreflect.StringKind: string('a' + *serial), protoreflect.DoubleKind: float64(*serial),
				protoreflect.Int32Kind: *serial, protoreflect.Int64Kind: int64(*serial),
				protoreflect.Uint32Kind: uint32(*serial), protoreflect.Uint64Kind: uint64(*serial),
			}[field.Kind()])
		}
	}
	for i := range m.Descriptor().Fields().Len() {
		switch field := m.Descriptor().Fields().Get(i); {
		case field.IsMap():
			entries := m.Mutable(field).Map()
			entries.Set(protoreflect.ValueOfString("key").MapKey(), value(field.MapValue(), entries.NewValue()))
		case field.IsList():
			list := m.Mutable(field).List()
			list.Append(value(field, list.NewElement()))
		default:
			m.Set(field, value(field, m.NewField(field)))
		}
	}
}

func TestEveryFieldOfTheAPIsSpecReachesTheSpecAndComesBack(t *testing.T) {
	want := &cordonv1.Spec{}
	fill(want.ProtoReflect(), new(int32))
	s, err := specFromProto(proto.CloneOf(want))
	if err != nil || s.Env["key"] != want.GetEnv()["key"] {
		t.Fatalf("%+v: %v", s, err)
	}
	want.Env["key"], want.Secrets[0].Headers["key"] = "", ""
	if got := specToProto(s); !proto.Equal(got, want) {
		t.Errorf("a field has no partner with the same JSON name in package spec:\n got %v\nwant %v", got, want)
	}
}

func TestASecretsValueIsNotSentBack(t *testing.T) {
	s, err := specFromProto(&cordonv1.Spec{Routes: []*cordonv1.Route{{Secret: &cordonv1.Secret{Source: &cordonv1.Secret_Value{Value: "key"}}}}})
	if got := specToProto(s).GetRoutes()[0].GetSecret(); err != nil || s.Routes[0].Secret.Value != "key" || got.GetValue() != "" || got.GetSource() == nil {
		t.Errorf("got %v: %v", got, err)
	}
}

func TestAbsentPartsOfASpecStayAbsent(t *testing.T) {
	for _, p := range []*cordonv1.Spec{nil, {Network: &cordonv1.Network{}, Layout: &cordonv1.Layout{}}} {
		s, err := specFromProto(p)
		if err != nil || s.User != nil || s.Image != nil || s.Network.Mode != nil || s.Layout.Outputs != nil {
			t.Errorf("%+v: %v", s, err)
		}
		if got := specToProto(s); got.GetBroker() != nil || got.GetUser() != nil || got.GetLifetime().GetMaxAge() != nil {
			t.Errorf("got %v", got)
		}
	}
}

func BenchmarkSpecRoundTrip(b *testing.B) {
	p := &cordonv1.Spec{}
	fill(p.ProtoReflect(), new(int32))
	for b.Loop() {
		s, _ := specFromProto(p)
		specToProto(s)
	}
}
