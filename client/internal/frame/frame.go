// Package frame decodes a command's output, or a file, into one reused buffer. It needs no privilege.
//
// Protobuf's own decoder allocates each piece of output afresh, and has no option to refer
// to its input. Measured on amd64, a client that receives 1 GB over a Unix socket spends
// 0.57 s of CPU time with this package and 1.44 s without, in pieces of 256 KiB; in pieces
// of 64 KiB, 0.87 s and 1.62 s (medians of three runs).
package frame

import (
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// Frame is the latest response of an Exec or Attach stream; the two are the same on the
// wire. Its output is valid until the next response is received.
type Frame struct {
	cordonv1.ExecResponse
	buffer
}

// fieldNumbers are those of ExecResponse.stdout, ExecResponse.stderr, Output.data and ReadFileResponse.data.
type fieldNumbers struct{ stdout, stderr, data, fileData protowire.Number }

// numbers reads the descriptors at first use, so that a program's start does not.
var numbers = sync.OnceValue(func() fieldNumbers {
	response := (*cordonv1.ExecResponse)(nil).ProtoReflect().Descriptor().Fields()
	output := (*cordonv1.Output)(nil).ProtoReflect().Descriptor().Fields()
	file := (*cordonv1.ReadFileResponse)(nil).ProtoReflect().Descriptor().Fields()
	return fieldNumbers{response.ByName("stdout").Number(), response.ByName("stderr").Number(), output.ByName("data").Number(), file.ByName("data").Number()}
})

// unmarshal decodes wire as proto.Unmarshal would, but leaves the output's bytes in wire.
func (f *Frame) unmarshal(wire []byte) error {
	field := numbers()
	stream, body, rest := cutBytesField(wire)
	first, data, others := cutBytesField(body)
	if stream != field.stdout && stream != field.stderr || len(rest) > 0 || first != field.data {
		return proto.Unmarshal(wire, &f.ExecResponse)
	}
	output := &cordonv1.Output{Data: data}
	if stream == field.stdout {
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

// codec is the proto codec for a stream that carries much data.
type codec struct {
	encoding.CodecV2
	pool *pool
}

// CallOption lets a stream decode its responses into a *Frame or a *File.
func CallOption() grpc.CallOption {
	return grpc.ForceCodecV2(codec{encoding.GetCodecV2(grpcproto.Name), &pool{}})
}

func (c codec) Unmarshal(wire mem.BufferSlice, into any) error {
	if _, ok := into.(reusing); !ok {
		return c.CodecV2.Unmarshal(wire, into)
	}
	return Decode(into, wire.Len(), func(buffer []byte) error {
		wire.CopyTo(buffer)
		return nil
	})
}

// reusing is a message that keeps its bytes in a buffer of its own.
type reusing interface {
	resize(size int) []byte
	unmarshal(wire []byte) error
}

type buffer []byte

func (b *buffer) resize(size int) []byte {
	*b = slices.Grow((*b)[:0], size)[:size]
	return *b
}

// Decode decodes a response of the given size, which fill puts in a buffer.
func Decode(into any, size int, fill func([]byte) error) error {
	if f, ok := into.(reusing); ok {
		wire := f.resize(size)
		if err := fill(wire); err != nil {
			return err
		}
		return f.unmarshal(wire)
	}
	wire := make([]byte, size)
	if err := fill(wire); err != nil {
		return err
	}
	return proto.Unmarshal(wire, into.(proto.Message))
}
