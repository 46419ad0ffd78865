package codec

import (
	"sync"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

// A message that carries a full chunk of output or of a file is between these sizes.
const (
	bulkFrom = 32 << 10
	bulkTo   = 257 << 10
)

// bulkCodec encodes such messages into buffers of its own. gRPC would clear a whole MiB
// for each, which costs more than the copy.
type bulkCodec struct {
	encoding.CodecV2
	buffers sync.Pool
}

func (c *bulkCodec) Marshal(v any) (mem.BufferSlice, error) {
	message, _ := v.(proto.Message)
	if size := proto.Size(message); size <= bulkFrom || size > bulkTo {
		return c.CodecV2.Marshal(v)
	}
	// Only what is appended is ever sent, so an earlier message cannot show.
	buffer := c.Get(0)
	var err error
	if *buffer, err = (proto.MarshalOptions{UseCachedSize: true}).MarshalAppend(*buffer, message); err != nil {
		return nil, err
	}
	return mem.BufferSlice{mem.NewBuffer(buffer, c)}, nil
}

// Get implements mem.BufferPool.
func (c *bulkCodec) Get(length int) *[]byte {
	buffer, ok := c.buffers.Get().(*[]byte)
	if !ok {
		return new(make([]byte, length, bulkTo))
	}
	*buffer = (*buffer)[:length]
	return buffer
}

// Put implements mem.BufferPool.
func (c *bulkCodec) Put(buffer *[]byte) { c.buffers.Put(buffer) }
