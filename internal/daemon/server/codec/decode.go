// Package codec decodes and encodes the API's messages. It refuses a request that is too costly or
// that it does not understand, and counts what each call holds. It runs as root, on untrusted bytes.
package codec

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/daemon/meter"
	"github.com/cordon/cordon/internal/model/errdefs"
)

// Two bytes on the wire can be a whole struct in memory, so the memory that a request
// will take, its cost, is estimated before it is decoded. The costs are what a value takes besides its bytes.
const (
	valueCost   = 16
	messageCost = 128
	maxCost     = 2 * MaxRequestBytes
	maxNesting  = 32
)

// MaxRequestBytes bounds a request on the wire.
const MaxRequestBytes = 4 << 20

// messagePrefix is the length of what gRPC puts before each message.
const messagePrefix = 5

// weighed is a request on its way through the codec.
type weighed struct {
	message proto.Message
	// size is its length on the wire, and cost what decoding adds to that.
	size, cost int
}

// weighingCodec is gRPC's protobuf codec, but leaves a costly request undecoded.
type weighingCodec struct{ *bulkCodec }

// New returns the codec that Receive needs.
func New() encoding.CodecV2 {
	return weighingCodec{&bulkCodec{CodecV2: encoding.GetCodecV2(grpcproto.Name)}}
}

func (c weighingCodec) Unmarshal(data mem.BufferSlice, into any) error {
	request, ok := into.(*weighed)
	if !ok {
		return c.CodecV2.Unmarshal(data, into)
	}
	pool := mem.DefaultBufferPool()
	if size := data.Len(); size > bulkFrom && size <= bulkTo {
		pool = c.bulkCodec
	}
	whole := data.MaterializeToBuffer(pool)
	defer whole.Free()
	return request.decode(whole.ReadOnlyData())
}

func (w *weighed) decode(wire []byte) error {
	w.size = len(wire)
	if w.cost = weigh(wire, w.message.ProtoReflect().Descriptor(), 0); w.cost > maxCost || refill(w.message, wire) {
		return nil
	}
	return proto.Unmarshal(wire, w.message)
}

// check refuses a request that was left undecoded, or that is not understood.
func (w *weighed) check() error {
	if w.cost > maxCost {
		return errdefs.New(errdefs.QuotaExceeded, "", "the request has too many entries: decoded, they would take more than %d MiB", maxCost>>20)
	}
	return refuseUnknown(w.message)
}

// Decode decodes and checks a request that did not come through gRPC.
func Decode(wire []byte, into proto.Message) error {
	request := weighed{message: into}
	if err := request.decode(wire); err != nil {
		return errdefs.New(errdefs.InvalidArgument, "", "the request cannot be decoded: %w", err)
	}
	return request.check()
}

// refill decodes the next data of a file into the buffer of the last, if into still has that and
// wire has nothing else. A new buffer for each would keep the garbage collector running.
func refill(into proto.Message, wire []byte) bool {
	req, _ := into.(*cordonv1.WriteFileRequest)
	last, ok := req.GetRequest().(*cordonv1.WriteFileRequest_Data)
	if !ok {
		return false
	}
	number, wireType, tagLen := protowire.ConsumeTag(wire)
	if tagLen < 0 || wireType != protowire.BytesType || number != req.ProtoReflect().Descriptor().Fields().ByName("data").Number() {
		return false
	}
	data, dataLen := protowire.ConsumeBytes(wire[tagLen:])
	// The call is charged for this message alone, so the buffer must not be far larger.
	if dataLen < 0 || tagLen+dataLen != len(wire) || cap(last.Data) > 2*len(data) {
		return false
	}
	last.Data = append(last.Data[:0], data...)
	return true
}

// weigh returns the cost of a message. It stops where decoding will fail.
func weigh(data []byte, kind protoreflect.MessageDescriptor, depth int) (cost int) {
	if depth > maxNesting {
		return maxCost + 1
	}
	for cost <= maxCost {
		number, wireType, tagLen := protowire.ConsumeTag(data)
		if tagLen < 0 {
			break
		}
		valueLen := protowire.ConsumeFieldValue(number, wireType, data[tagLen:])
		if valueLen < 0 {
			break
		}
		cost += valueCost
		if field := kind.Fields().ByNumber(number); field != nil && wireType == protowire.BytesType {
			value, _ := protowire.ConsumeBytes(data[tagLen:])
			switch {
			case field.Message() != nil:
				cost += messageCost + weigh(value, field.Message(), depth+1)
			case field.IsList() && field.Kind() != protoreflect.StringKind && field.Kind() != protoreflect.BytesKind:
				cost += valueCost * len(value) // packed numbers
			}
		}
		data = data[tagLen+valueLen:]
	}
	return cost
}

// Receive decodes and checks a request, and adds the cost of decoding to the call. It
// returns all that the call now holds for the request, its bytes on the wire included.
func Receive(call *meter.Call, recv func(any) error, into any) (held int, err error) {
	message, ok := into.(proto.Message)
	if !ok {
		return 0, recv(into)
	}
	request := weighed{message: message}
	if err := recv(&request); err != nil {
		return 0, err
	}
	if err := request.check(); err != nil {
		return 0, err
	}
	call.Add(request.cost)
	return messagePrefix + request.size + request.cost, nil
}

// CountResponse adds a response to the call, until the connection has written it.
func CountResponse(call *meter.Call, response any) {
	if message, ok := response.(proto.Message); ok {
		call.Add(messagePrefix + proto.Size(message))
	}
}

// Check returns a stream that checks each message, and adds it to the call.
func Check(stream grpc.ServerStream, call *meter.Call) grpc.ServerStream {
	return &checkedStream{ServerStream: stream, held: call}
}

type checkedStream struct {
	grpc.ServerStream
	held *meter.Call
	// A handler keeps its first message, and each later one until it asks for the next.
	started bool
	latest  int
}

func (c *checkedStream) RecvMsg(message any) error {
	c.held.Add(-c.latest)
	held, err := Receive(c.held, c.ServerStream.RecvMsg, message)
	if c.started {
		c.latest = held
	}
	c.started = true
	return err
}

func (c *checkedStream) SendMsg(message any) error {
	CountResponse(c.held, message)
	return c.ServerStream.SendMsg(message)
}
