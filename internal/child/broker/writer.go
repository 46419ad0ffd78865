package broker

import (
	"net/http"
	"strings"
	"sync"

	"github.com/cordon/cordon/internal/child/broker/coding"
)

// A replyWriter cleans the headers of every response to the workload, including 1xx responses.
type replyWriter struct {
	http.ResponseWriter
	x *exchange
	// wrote is set once any of the body has been written.
	wrote bool
}

func (w *replyWriter) WriteHeader(status int) {
	h, r := w.Header(), w.x.request
	w.x.cleanHeader(h)
	if status >= http.StatusOK {
		if r.ProtoMajor == 1 && r.ContentLength != 0 && !w.x.body.ended.Load() {
			// Close the connection: the unread rest of the body would be taken for the next request.
			h.Set("Connection", "close")
		}
		if h["Content-Type"] == nil {
			h["Content-Type"] = nil // or net/http would guess one
		}
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *replyWriter) Write(p []byte) (int, error) {
	w.wrote = true
	return w.ResponseWriter.Write(p)
}

// FlushError sends what has been written. The header of a reply of known length waits for the
// body: that saves a packet, and gRPC takes only a lone header that ends its stream for an error.
func (w *replyWriter) FlushError() error {
	if res := w.x.response; !w.wrote && res != nil && res.ContentLength >= 0 && len(res.Trailer) == 0 {
		return nil
	}
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *replyWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// bufferPools reuse the copy buffer, which is each request's largest allocation. The
// gateway's heap is so small that these would otherwise cause most of its collections.
type bufferPools struct{ small, bulk sync.Pool }

// A replyBuffer gives an exchange a copy buffer that suits its reply.
type replyBuffer struct{ x *exchange }

func (b replyBuffer) pool() (_ *sync.Pool, size int) {
	res := b.x.response
	kind := res.Header.Get("Content-Type")
	// Many streams can be open at once, and each has little to say.
	if res.ContentLength > 8*coding.BulkSize || res.ContentLength < 0 && !strings.Contains(kind, "json") && !strings.Contains(kind, "event-stream") && !strings.Contains(kind, "grpc") {
		return &b.x.buffers.bulk, coding.BulkSize
	}
	return &b.x.buffers.small, 32 << 10
}

func (b replyBuffer) Get() []byte {
	pool, size := b.pool()
	if buffer, ok := pool.Get().(*[]byte); ok {
		return *buffer
	}
	return make([]byte, size)
}

func (b replyBuffer) Put(buffer []byte) {
	pool, _ := b.pool()
	pool.Put(&buffer)
}
