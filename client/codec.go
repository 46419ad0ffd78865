package client

import (
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// frame is the latest response of an Exec or Attach stream, which are the same
// on the wire. Its output is valid until the next one is received: decoded in
// the usual way, each piece would be allocated afresh, and collecting them
// would cost more than moving them.
type frame struct {
	cordonv1.ExecResponse
	buffer []byte
}

// The field numbers of ExecResponse.stdout, ExecResponse.stderr and Output.data.
const (
	stdoutField = 2
	stderrField = 3
	dataField   = 1
)

func (f *frame) unmarshal(wire []byte) error {
	stream, body, rest := cutBytesField(wire)
	first, data, others := cutBytesField(body)
	if stream != stdoutField && stream != stderrField || len(rest) > 0 || first != dataField {
		return proto.Unmarshal(wire, &f.ExecResponse)
	}
	output := &cordonv1.Output{Data: data}
	if stream == stdoutField {
		f.Response = &cordonv1.ExecResponse_Stdout{Stdout: output}
	} else {
		f.Response = &cordonv1.ExecResponse_Stderr{Stderr: output}
	}
	return proto.UnmarshalOptions{Merge: true}.Unmarshal(others, output)
}

// cutBytesField splits off a message's first field. The number is 0 unless that
// field is length-delimited and whole.
func cutBytesField(wire []byte) (number protowire.Number, value, rest []byte) {
	number, kind, n := protowire.ConsumeTag(wire)
	if n < 0 || kind != protowire.BytesType {
		return 0, nil, nil
	}
	value, m := protowire.ConsumeBytes(wire[n:])
	if m < 0 {
		return 0, nil, nil
	}
	return number, value, wire[n+m:]
}

// frameCodec is the proto codec for a stream that receives only into a frame.
type frameCodec struct{ encoding.CodecV2 }

func withFrames() grpc.CallOption {
	return grpc.ForceCodecV2(frameCodec{encoding.GetCodecV2(grpcproto.Name)})
}

func (frameCodec) Unmarshal(wire mem.BufferSlice, into any) error {
	f, size := into.(*frame), wire.Len()
	f.buffer = slices.Grow(f.buffer[:0], size)[:size]
	wire.CopyTo(f.buffer)
	return f.unmarshal(f.buffer)
}
