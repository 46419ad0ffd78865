package broker

import (
	"net/http"
	"sync"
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

// A bufferPool reuses the copy buffer, which is each request's largest allocation. The
// gateway's heap is so small that these would otherwise cause most of its collections.
type bufferPool struct{ pool sync.Pool }

type copyBuffer = [32 << 10]byte

func (p *bufferPool) Get() []byte {
	if buffer, ok := p.pool.Get().(*copyBuffer); ok {
		return buffer[:]
	}
	return new(copyBuffer)[:]
}

func (p *bufferPool) Put(buffer []byte) { p.pool.Put((*copyBuffer)(buffer)) }
