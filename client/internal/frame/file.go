package frame

import (
	"sync"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// File is the latest response of a ReadFile stream. Its data is valid until the next response is received.
type File struct {
	cordonv1.ReadFileResponse
	buffer
}

// unmarshal decodes wire as proto.Unmarshal would, but leaves the file's bytes in wire.
func (f *File) unmarshal(wire []byte) error {
	number, data, rest := cutBytesField(wire)
	if number != numbers().fileData || len(rest) > 0 {
		return proto.Unmarshal(wire, &f.ReadFileResponse)
	}
	f.Response = &cordonv1.ReadFileResponse_Data{Data: data}
	return nil
}

// pooledFrom is the size above which gRPC's own pool would clear a whole MiB for each message.
const pooledFrom = 32 << 10

// pool reuses the buffers of one stream's large requests. It never clears one.
type pool struct{ buffers sync.Pool }

func (p *pool) Get(length int) *[]byte {
	if buffer, ok := p.buffers.Get().(*[]byte); ok && cap(*buffer) >= length {
		*buffer = (*buffer)[:length]
		return buffer
	}
	return new(make([]byte, length))
}

func (p *pool) Put(buffer *[]byte) { p.buffers.Put(buffer) }

func (c codec) Marshal(v any) (_ mem.BufferSlice, err error) {
	message, _ := v.(proto.Message)
	size := proto.Size(message)
	if size <= pooledFrom {
		return c.CodecV2.Marshal(v)
	}
	buffer := c.pool.Get(size)
	if *buffer, err = (proto.MarshalOptions{UseCachedSize: true}).MarshalAppend((*buffer)[:0], message); err != nil {
		return nil, err
	}
	return mem.BufferSlice{mem.NewBuffer(buffer, c.pool)}, nil
}
