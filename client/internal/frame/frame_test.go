package frame

import (
	"testing"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func TestExecAndAttachResponsesAreTheSameOnTheWire(t *testing.T) {
	exec := (&cordonv1.ExecResponse{}).ProtoReflect().Descriptor().Fields()
	attach := (&cordonv1.AttachResponse{}).ProtoReflect().Descriptor().Fields()
	for i := range attach.Len() {
		a := attach.Get(i)
		if e := exec.ByNumber(a.Number()); e == nil || e.Name() != a.Name() || e.Message() != a.Message() {
			t.Errorf("%s has no twin in ExecResponse", a.FullName())
		}
	}
}

func FuzzAFrameDecodesAsProtobufDoes(f *testing.F) {
	var all []byte
	for _, resp := range []*cordonv1.ExecResponse{
		{Response: &cordonv1.ExecResponse_Started{Started: &cordonv1.CommandInfo{Id: "1"}}},
		{Response: &cordonv1.ExecResponse_Stdout{Stdout: &cordonv1.Output{Data: []byte("out"), Offset: 7, Dropped: 2}}},
		{Response: &cordonv1.ExecResponse_Stderr{Stderr: &cordonv1.Output{Data: []byte("err")}}},
		{Response: &cordonv1.ExecResponse_Stderr{Stderr: &cordonv1.Output{Dropped: 2}}},
		{Response: &cordonv1.ExecResponse_Result{Result: &cordonv1.Result{ExitCode: 1}}},
	} {
		wire, err := proto.Marshal(resp)
		if err != nil {
			f.Fatal(err)
		}
		all = append(all, wire...)
		f.Add(wire)
		f.Add(wire[:len(wire)-1])
		f.Add(all)
	}
	f.Fuzz(func(t *testing.T, wire []byte) {
		var got Frame
		var want cordonv1.ExecResponse
		gotErr, wantErr := got.unmarshal(wire), proto.Unmarshal(wire, &want)
		if (gotErr == nil) != (wantErr == nil) || gotErr == nil && !proto.Equal(&got.ExecResponse, &want) {
			t.Errorf("got %v, %v; want %v, %v", &got.ExecResponse, gotErr, &want, wantErr)
		}
	})
}
