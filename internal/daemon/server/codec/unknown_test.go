package codec

import (
	"errors"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/errdefs"
)

func TestAnUnknownFieldIsFoundAtAnyDepth(t *testing.T) {
	mark := func(m proto.Message) {
		m.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	}
	for field, spoil := range map[string]func(*cordonv1.LaunchRequest){
		"none":               func(*cordonv1.LaunchRequest) {},
		"":                   func(r *cordonv1.LaunchRequest) { mark(r) },
		"spec.network":       func(r *cordonv1.LaunchRequest) { mark(r.Spec.Network) },
		"spec.mounts[1]":     func(r *cordonv1.LaunchRequest) { mark(r.Spec.Mounts[1]) },
		"spec.layout.skills": func(r *cordonv1.LaunchRequest) { mark(r.Spec.Layout.Skills["pdf"]) },
		"spec.network.mode":  func(r *cordonv1.LaunchRequest) { r.Spec.Network.Mode = 99 },
	} {
		req := &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{
			Network: &cordonv1.Network{Allow: []string{"a.test"}}, Mounts: []*cordonv1.Mount{{}, {}, {}},
			Layout: &cordonv1.Layout{Skills: map[string]*cordonv1.Place{"pdf": {}, "other": {}}}, Labels: map[string]string{"a": "b"},
		}}
		spoil(req)
		refusal, refused := errors.AsType[*errdefs.Error](refuseUnknown(req))
		if refused == (field == "none") || refused && (refusal.Field != field || refusal.Reason != errdefs.UnknownField) {
			t.Errorf("%q: got %v", field, refusal)
		}
	}
}
