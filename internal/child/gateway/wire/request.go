package wire

import (
	"strconv"
	"strings"
)

// A stage is where in a message an HTTP/1 stream is.
type stage uint8

const (
	atStart stage = iota
	inHead
	atChunkSize
	atChunkEnd
	inTrailer
	atEnd
)

// framing is what the head of a message says of its body.
type framing struct {
	length    int64
	hasLength bool
	coded     bool // there is a Transfer-Encoding
	chunked   bool
}

// header takes note of one header, whose name is in lower case.
func (f *framing) header(name, value string) error {
	switch name {
	case "content-length":
		length, err := strconv.ParseUint(value, 10, 62)
		if err != nil || f.hasLength && f.length != int64(length) {
			return unreadable("an HTTP request has a bad or repeated Content-Length")
		}
		f.length, f.hasLength = int64(length), true
	case "transfer-encoding":
		if f.coded {
			return unreadable("an HTTP request has a repeated Transfer-Encoding")
		}
		f.coded, f.chunked = true, len(value) == len("chunked") && hasPrefixFold(value, "chunked")
	}
	return nil
}

// chunkSize reads a chunk's first line, line ending included.
func chunkSize(line string) (int64, error) {
	line, crlf := strings.CutSuffix(line, "\r\n")
	digits, _, _ := strings.Cut(line, ";")
	size, err := strconv.ParseUint(strings.TrimRight(digits, " \t"), 16, 62)
	if err != nil || !crlf || strings.ContainsAny(line, "\r\x00") {
		return 0, unreadable("a chunk of an HTTP request has a bad size line")
	}
	return int64(size), nil
}

// requests reads one HTTP/1 request after another.
type requests struct {
	lines   lineReader
	answers *responses
	request
}

// request is the state of the request being read.
type request struct {
	stage    stage
	ending   string // the first line's ending, which the other lines must share
	old      bool   // HTTP/1.0
	port     uint16 // the port in the request target, if the target has a host
	framing  framing
	exchange *exchange
}

func startHTTP(w *Watcher) *requests {
	r := &requests{answers: &responses{}}
	w.client.scanner = r
	w.follow(r.answers)
	return r
}

func (r *requests) scan(w *Watcher, p []byte) (int, error) {
	if r.stage == atEnd {
		r.finish(w)
		return 0, nil
	}
	n, line, err := r.lines.next(p)
	if line == "" {
		return n, err
	}
	switch r.stage {
	case atStart:
		if line != "\r\n" && line != "\n" {
			err = r.requestLine(w, line)
		}
	case atChunkSize:
		r.stage = atChunkEnd
		if w.client.skip, err = chunkSize(line); w.client.skip == 0 {
			r.stage, r.ending = inTrailer, "\r\n"
		}
	case atChunkEnd:
		if r.stage = atChunkSize; line != "\r\n" {
			err = unreadable("a chunk of an HTTP request is longer than it says")
		}
	default:
		err = r.headerLine(w, line)
	}
	return n, err
}

// endLine checks an unterminated last line as if it were complete.
func (r *requests) endLine(w *Watcher) error {
	line := strings.TrimSuffix(string(r.lines.partial), "\r")
	switch {
	case line == "":
	case r.stage == atStart:
		return r.requestLine(w, line+"\n")
	case r.stage == inHead || r.stage == inTrailer:
		return r.headerLine(w, line+r.ending)
	}
	return nil
}

// finish moves on from a request once the client sends more. If the request asked to
// change protocol, the server's answer decides how to read what follows.
func (r *requests) finish(w *Watcher) {
	w.boundary = true
	switch e := r.exchange; {
	case e.switched:
		w.client = side{scanner: greeting{}} // a tunnel is watched like a new connection
	case e.answered != nil && !e.settled:
		w.waiting = e.answered
	default:
		r.request = request{}
	}
}

// content returns a line without its ending. It rejects a NUL, a bare CR or mixed line
// endings, because servers disagree on where such headers end.
func (r *requests) content(line string) (string, error) {
	content, ok := strings.CutSuffix(line, r.ending)
	if !ok || strings.ContainsAny(content, "\r\x00") {
		return "", unreadable("an HTTP request has a NUL, or mixes line endings")
	}
	return content, nil
}

func (r *requests) requestLine(w *Watcher, line string) (err error) {
	if r.stage, r.ending = inHead, "\n"; strings.HasSuffix(line, "\r\n") {
		r.ending = "\r\n"
	}
	if line, err = r.content(line); err != nil {
		return err
	}
	// Split only at spaces and tabs. Some servers also split at bytes above ASCII, but those
	// are common in raw paths.
	parts := strings.FieldsFunc(line, isSeparator)
	if len(parts) != 3 || !allToken(parts[0]) || len(parts[2]) != len("HTTP/1.1") || !hasPrefixFold(parts[2], "HTTP/1.") {
		return unreadable("the first line of an HTTP request is malformed")
	}
	method, target := parts[0], parts[1]
	r.old, r.exchange = strings.HasSuffix(parts[2], "0"), &exchange{method: method}
	switch {
	case target[0] == '/' || target == "*":
		return nil
	case strings.EqualFold(method, "CONNECT"):
		var host string
		if host, r.port, err = splitAuthority(target); err != nil {
			return err
		}
		return w.check(Claim{Host: host, Port: r.port, Place: "CONNECT target"})
	default:
		r.port, err = w.claimURL(target)
		return err
	}
}

// claimURL checks the host of an absolute URL, and returns its port if it has
// one or its scheme implies one.
func (w *Watcher) claimURL(url string) (uint16, error) {
	scheme, rest, ok := strings.Cut(url, "://")
	if !ok || !allToken(scheme) {
		return 0, unreadable("the target of an HTTP request is neither a path nor a URL")
	}
	authority, _, _ := strings.Cut(rest, "/")
	if !strings.Contains(authority, "@") {
		authority, _, _ = strings.Cut(authority, "?")
	}
	host, port, err := splitAuthority(authority)
	if err != nil {
		return 0, err
	}
	switch scheme = strings.ToLower(scheme); {
	case port == 0 && scheme == "http":
		port = 80
	case port == 0 && scheme == "https":
		port = 443
	}
	return port, w.check(Claim{Host: host, Port: port, Place: "HTTP URL"})
}

func (r *requests) headerLine(w *Watcher, line string) error {
	line, err := r.content(line)
	switch {
	case err != nil:
		return err
	case line == "" && r.stage == inHead:
		return r.endHead(w)
	case line == "":
		r.stage = atEnd
		return nil
	}
	name, value, ok := strings.Cut(line, ":")
	if !ok || !allToken(name) {
		return unreadable("an HTTP request has a malformed or folded header")
	}
	name, value = strings.ToLower(name), strings.Trim(value, " \t")
	switch {
	case name == "host":
		return w.claimHeader(value, r.port)
	case r.stage == inTrailer:
		return nil
	case name == "upgrade":
		r.exchange.upgrade = true
	case name == "content_length", name == "transfer_encoding":
		return unreadable("an HTTP request has a header %s, which some servers read as its length", name)
	}
	return r.framing.header(name, value)
}

func (r *requests) endHead(w *Watcher) error {
	f := r.framing
	switch {
	case f.coded && (!f.chunked || f.hasLength || r.old):
		return unreadable("the length of an HTTP request is ambiguous")
	case strings.EqualFold(r.exchange.method, "CONNECT") && (f.coded || f.length > 0):
		return unreadable("a CONNECT request has a body")
	case f.chunked:
		r.stage = atChunkSize
	default:
		r.stage, w.client.skip = atEnd, f.length
	}
	r.answers.expect(w, r.exchange)
	return nil
}
