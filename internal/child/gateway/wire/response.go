package wire

import (
	"strconv"
	"strings"
)

// maxUnanswered bounds the requests whose responses are awaited.
const maxUnanswered = 1024

// An exchange is what the responses scanner needs to know about one request.
type exchange struct {
	method  string
	upgrade bool
	// answered is non-nil if the request may change protocol. settle closes it.
	answered          chan struct{}
	settled, switched bool
}

func (e *exchange) settle(switched bool) {
	if e.answered != nil {
		close(e.answered)
	}
	e.settled, e.switched = true, switched
}

// responses is the scanner that matches HTTP/1 responses to requests. Its only purpose is
// to tell a real 101 response from the same text inside a body.
type responses struct {
	lines   lineReader
	pending []*exchange

	stage   stage
	status  int
	framing framing
}

// expect queues a request whose response is still to come.
func (r *responses) expect(w *Watcher, e *exchange) {
	if w.server.scanner != r {
		return
	}
	// Give up on a method like "head": servers disagree on whether its response has a body.
	if len(r.pending) == maxUnanswered || e.method != "HEAD" && strings.EqualFold(e.method, "HEAD") {
		w.loseServer()
		return
	}
	if e.upgrade || e.method == "CONNECT" {
		e.answered = make(chan struct{})
	}
	if len(e.method) > len("CONNECT") {
		e.method = "" // only HEAD and CONNECT matter from here on
	}
	e.method = strings.Clone(e.method) // or it would pin its whole line
	r.pending = append(r.pending, e)
}

func (r *responses) abandon() {
	for _, e := range r.pending {
		e.settle(false)
	}
	r.pending = nil
}

func (r *responses) scan(w *Watcher, p []byte) (int, error) {
	n, line, err := r.lines.next(p)
	if line == "" {
		return n, err
	}
	content := strings.TrimRight(line, "\r\n")
	switch r.stage {
	case atStart:
		version, rest, _ := strings.Cut(content, " ")
		code, _, _ := strings.Cut(rest, " ")
		if r.status, err = strconv.Atoi(code); err != nil || !strings.HasPrefix(version, "HTTP/1.") || len(r.pending) == 0 {
			return n, unreadable("not a response")
		}
		r.stage, r.framing = inHead, framing{}
	case inHead:
		if content == "" {
			return n, r.endHead(w)
		}
		name, value, _ := strings.Cut(content, ":")
		err = r.framing.header(strings.ToLower(name), strings.Trim(value, " \t"))
	case atChunkSize:
		r.stage = atChunkEnd
		if w.server.skip, err = chunkSize(line); w.server.skip == 0 {
			r.stage = inTrailer
		}
	case atChunkEnd:
		if r.stage = atChunkSize; content != "" {
			err = unreadable("a chunk is longer than it says")
		}
	default:
		if content == "" {
			r.stage = atStart
		}
	}
	return n, err
}

func (r *responses) endHead(w *Watcher) error {
	e, f := r.pending[0], r.framing
	r.stage = atStart
	if r.status/100 == 1 && r.status != 101 {
		return nil
	}
	switched := r.status == 101 && e.upgrade || r.status/100 == 2 && e.method == "CONNECT"
	r.pending = r.pending[1:]
	e.settle(switched)
	switch {
	case switched:
		// The client's later bytes wait for e's response, so no other request is pending.
		w.server = side{scanner: silence{}}
	case r.status == 101:
		return unreadable("an upgrade that was not asked for")
	case e.method == "HEAD" || r.status == 204 || r.status == 304:
	case f.chunked:
		r.stage = atChunkSize
	case f.hasLength && !f.coded:
		w.server.skip = f.length
	default:
		return unreadable("the body lasts until the connection ends")
	}
	return nil
}
