package fleet

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"iter"
	"maps"
	"net/http"
	"sync"

	"github.com/cordon/cordon/internal/remote/web"
)

// maxReply is more than the largest page of a list.
const maxReply = 128 << 20

// reply is a node's whole answer to a control call. A node that could not be reached has a 503.
// It is an http.ResponseWriter, for this node's own.
type reply struct {
	from   *member
	status int
	header http.Header
	body   bytes.Buffer
}

func (a *reply) Header() http.Header         { return a.header }
func (a *reply) WriteHeader(status int)      { a.status = status }
func (a *reply) Write(p []byte) (int, error) { return a.body.Write(p) }

func (a *reply) ok() bool { return a.status/100 == 2 }

// refused reports whether the fault is the request's, or its key's.
func (a *reply) refused() bool { return a.status/100 == 4 }

// send gives the reply to the client.
func (a *reply) send(w http.ResponseWriter, r *http.Request) {
	note := web.NoteOf(r)
	if a.ok() {
		note.Error = "" // That of a node which was tried before.
	} else if failure := (web.Error{}); json.Unmarshal(a.body.Bytes(), &failure) == nil {
		note.Error = failure.Message
	}
	a.header.Del("Connection")
	maps.Copy(w.Header(), a.header)
	w.WriteHeader(a.status)
	_, _ = a.body.WriteTo(w) // The client has gone.
}

// call has the node serve r with the given body, or if question is not empty answer that about r.
func (m *member) call(r *http.Request, body []byte, question string) *reply {
	a := &reply{from: m, status: http.StatusOK, header: http.Header{}}
	out := r.Clone(r.Context())
	out.RequestURI, out.ContentLength, out.TransferEncoding, out.Close = "", int64(len(body)), nil, false
	out.GetBody = func() (io.ReadCloser, error) {
		if len(body) == 0 {
			return http.NoBody, nil
		}
		return io.NopCloser(bytes.NewReader(body)), nil
	}
	out.Body, _ = out.GetBody()
	if m == m.fleet.self {
		m.fleet.serveHere(a, out)
		r.Pattern = out.Pattern // For the metrics.
		return a
	}
	for _, name := range []string{"Connection", "Upgrade", "Expect"} {
		out.Header.Del(name)
	}
	if m.address(out, r); question != "" {
		out.Header.Set(askHeader, question)
	}
	if err := m.fetch(out, a); err != nil {
		failure := web.AsError(m.unreachable(err))
		a = &reply{from: m, header: http.Header{}}
		_ = web.Reply(a, failure.Status, failure) // An Error always encodes.
	}
	return a
}

func (m *member) fetch(out *http.Request, into *reply) error {
	transport, ctx, done, err := m.begin(out.Context())
	if err != nil {
		return err
	}
	defer done()
	response, err := transport.RoundTrip(out.WithContext(ctx))
	if err == nil {
		defer response.Body.Close()
		into.status, into.header = response.StatusCode, response.Header
		_, err = into.body.ReadFrom(http.MaxBytesReader(nil, response.Body, maxReply))
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

// callOthers calls every other node at once, and yields their replies as they come.
func (f *Fleet) callOthers(r *http.Request, body []byte, question string) iter.Seq[*reply] {
	return func(yield func(*reply) bool) {
		var calls sync.WaitGroup
		defer calls.Wait()
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		others := f.others()
		replies := make(chan *reply, len(others))
		for _, m := range others {
			calls.Go(func() { replies <- m.call(r.WithContext(ctx), body, question) })
		}
		for range others {
			if !yield(<-replies) {
				return
			}
		}
	}
}

// claimant returns the node that answers yes to a question about r, or else the names of those that gave no answer.
func (f *Fleet) claimant(r *http.Request, question string) (_ *member, missing []string) {
	if yes, err := f.answer(question, r); yes {
		return f.self, nil
	} else if err != nil {
		missing = append(missing, f.self.name)
	}
	for a := range f.callOthers(r, nil, question) {
		if !a.ok() {
			missing = append(missing, a.from.name)
		} else if a.body.String() == "true" {
			return a.from, nil
		}
	}
	return nil, missing
}
