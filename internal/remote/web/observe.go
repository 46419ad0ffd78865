package web

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"time"
)

// Note is what handlers have to say of a request, for the audit log and the metrics.
// It must hold no token, no secret and nothing of a file's content.
type Note struct {
	// Key is the name of the API key that the request acts for.
	Key     string
	Sandbox string
	// Action, unless empty, stands for the request's path, which may be the workload's own.
	Action string
	// Route, unless empty, stands for the mux's pattern in the metrics. It is one of a few fixed words.
	Route string
	Error string
	// Quiet leaves a probe out of the audit log.
	Quiet bool
	// Status is set by Observe.
	Status int
}

type noteKey struct{}

// NoteOf returns a request's note, to be filled in before its handler returns.
func NoteOf(r *http.Request) *Note { return NoteIn(r.Context()) }

// NoteIn is NoteOf for a context that derives from the request's.
func NoteIn(ctx context.Context) *Note {
	if note, ok := ctx.Value(noteKey{}).(*Note); ok {
		return note
	}
	return &Note{}
}

// Observe cuts off a client that for patience sends none of its body, or takes none of its
// answer. It calls done after each request, even one whose handler panicked.
func Observe(next http.Handler, patience time.Duration, done func(*http.Request, *Note, time.Duration)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		began, note, control := time.Now(), &Note{}, http.NewResponseController(w)
		r = r.WithContext(context.WithValue(r.Context(), noteKey{}, note))
		writer := &timedWriter{ResponseWriter: w, control: control, patience: patience, note: note}
		body := &timedBody{ReadCloser: r.Body, control: control, patience: patience}
		if r.ContentLength != 0 {
			r.Body = body
			// The server itself reads what a handler leaves of a body.
			_ = control.SetReadDeadline(began.Add(patience))
		}
		defer func() { done(r, note, time.Since(began)) }()
		next.ServeHTTP(writer, r)
		if note.Status == 0 {
			note.Status = http.StatusOK
		}
		if note.Status != http.StatusSwitchingProtocols {
			// For what is still buffered, which the server sends after the rest of the body has come or timed out.
			_ = control.SetWriteDeadline(time.Now().Add(2 * patience))
		}
	})
}

// AllowIdleBody lets a client pause in its body for as long as it likes, as one that
// streams a terminal's input does. Call it once the request is authenticated, before reading.
func AllowIdleBody(r *http.Request) {
	if body, ok := r.Body.(*timedBody); ok {
		body.patience = 0
	}
}

type timedBody struct {
	io.ReadCloser
	control  *http.ResponseController
	patience time.Duration
	// deadline, unless zero, is for the whole body.
	deadline      time.Time
	ended, failed bool
}

func (b *timedBody) Read(p []byte) (int, error) {
	if b.ended {
		return 0, io.EOF
	}
	deadline := b.deadline
	if next := time.Now().Add(b.patience); b.patience > 0 && (deadline.IsZero() || next.Before(deadline)) {
		deadline = next
	}
	_ = b.control.SetReadDeadline(deadline)
	n, err := b.ReadCloser.Read(p)
	if b.ended, b.failed = err == io.EOF, err != nil && err != io.EOF; b.ended {
		// The server now reads to see the client leave, and would take a timeout for that.
		_ = b.control.SetReadDeadline(time.Time{})
	}
	return n, err
}

type timedWriter struct {
	http.ResponseWriter
	control  *http.ResponseController
	patience time.Duration
	note     *Note
}

func (w *timedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *timedWriter) WriteHeader(status int) {
	if w.note.Status == 0 && status >= http.StatusOK {
		w.note.Status = status
	}
	w.ResponseWriter.WriteHeader(status)
}

// timed bounds one write. The deadline must not stay, since under HTTP/2 it would end an idle stream.
func (w *timedWriter) timed() (end func()) {
	_ = w.control.SetWriteDeadline(time.Now().Add(w.patience))
	return func() { _ = w.control.SetWriteDeadline(time.Time{}) }
}

func (w *timedWriter) Write(p []byte) (int, error) {
	defer w.timed()()
	return w.ResponseWriter.Write(p)
}

func (w *timedWriter) FlushError() error {
	defer w.timed()()
	return w.control.Flush()
}

func (w *timedWriter) Flush() { _ = w.FlushError() } // The next write fails too.

func (w *timedWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.note.Status = http.StatusSwitchingProtocols
	return w.control.Hijack()
}
