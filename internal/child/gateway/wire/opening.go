package wire

import (
	"bytes"
	"strings"
)

// maxLine bounds one line of an HTTP message. The number of lines is unlimited.
const maxLine = 64 << 10

// blanks are the bytes that some server or other takes for a space.
const blanks = " \t\v\f\r\n\x1c\x1d\x1e\x1f\x85\xa0"

func isBlank(c byte) bool { return strings.IndexByte(blanks, c) >= 0 }

// isSeparator is true of the blanks at which every server splits a request's first line.
func isSeparator(c rune) bool { return c == ' ' || c == '\t' }

func isToken(c byte) bool {
	return '!' <= c && c <= '~' && strings.IndexByte(`"(),/:;<=>?@[\]{}`, c) < 0
}

func allToken(s string) bool {
	for i := range len(s) {
		if !isToken(s[i]) {
			return false
		}
	}
	return s != ""
}

// words splits a line at blanks. It works on bytes, as servers do.
func words(line string) (out []string) {
	for start, i := 0, 0; i <= len(line); i++ {
		if i == len(line) || isBlank(line[i]) {
			if i > start {
				out = append(out, line[start:i])
			}
			start = i + 1
		}
	}
	return out
}

func hasPrefixFold(s, prefix string) bool {
	return len(s) >= len(prefix) && strings.EqualFold(s[:len(prefix)], prefix)
}

// A lineReader puts lines together across reads.
type lineReader struct{ partial []byte }

// next consumes p up to and including the first line feed. It returns the line, or "" if
// the line is incomplete.
func (r *lineReader) next(p []byte) (n int, line string, err error) {
	if n = bytes.IndexByte(p, '\n') + 1; n == 0 {
		n = len(p)
	}
	if len(r.partial)+n > maxLine {
		return 0, "", unreadable("a line of an HTTP request is over %d bytes", maxLine)
	}
	if p[n-1] != '\n' {
		r.partial = append(r.partial, p[:n]...)
		return n, "", nil
	}
	line, r.partial = string(r.partial)+string(p[:n]), nil
	return n, line, nil
}

// opening reads a first line that may or may not be an HTTP request's.
//
// A line that has the shape of one but no HTTP version could be HTTP/0.9, after
// which some servers read headers, or a command of another protocol, such as
// "GET /key". Later lines are then searched for a Host header or a real request.
type opening struct {
	line     []byte
	inMethod bool // the first word has begun
	past     bool // the first word has ended
	// overlong is set once part of the line has been dropped, and versioned if
	// that part had an HTTP version in it.
	overlong, versioned bool
	odd                 bool // the first word is not an HTTP token, which some servers accept
	suspect             bool // an earlier line had the shape of a request
}

const versionPrefix = "HTTP/"

func (o *opening) scan(w *Watcher, p []byte) (int, error) {
	if !o.past {
		switch c := p[0]; {
		case isBlank(c) && !o.inMethod:
			return 1, nil
		case isToken(c):
			o.inMethod = true
			n := 1
			for n < min(len(p), maxLine) && isToken(p[n]) {
				n++
			}
			o.keep(p[:n])
			return n, nil
		case !isBlank(c) && !o.suspect:
			if o.odd = true; (c < ' ' || c > '~') && !o.inMethod {
				w.ignore() // a binary protocol, such as WebSocket, which may well carry HTTP
				return 0, nil
			}
		}
		o.past = true
	}
	p = p[:min(len(p), maxLine)]
	end := bytes.IndexByte(p, '\n')
	if o.odd && len(o.line)+len(p) > maxLine && (end < 0 || len(o.line)+end >= maxLine) {
		w.ignore()
		return 0, nil
	}
	if end < 0 {
		o.keep(p)
		return len(p), nil
	}
	o.keep(p[:end+1])
	return end + 1, o.judge(w)
}

// keep appends p to the line. Past maxLine, it notes any HTTP version and drops all but the end.
func (o *opening) keep(p []byte) {
	if o.line = append(o.line, p...); len(o.line) <= maxLine {
		return
	}
	// Keep enough of the end for an incomplete "HTTP/" and the blank before it.
	o.overlong, o.versioned = true, o.versioned || hasVersion(words(string(o.line)))
	o.line = bytes.Clone(o.line[len(o.line)-len(versionPrefix):])
}

func hasVersion(words []string) bool {
	for _, word := range words[min(1, len(words)):] {
		if hasPrefixFold(word, versionPrefix) {
			return true
		}
	}
	return false
}

// judge classifies a complete line: it starts the HTTP/1 or HTTP/2 scanner, checks a host
// that the line names, stops watching, or waits for the next line.
func (o *opening) judge(w *Watcher) error {
	line, was := string(o.line), *o
	*o = opening{suspect: true}
	if was.overlong {
		if was.versioned || hasVersion(words("x"+line)) {
			return unreadable("the first line of an HTTP request is over %d bytes", maxLine)
		}
		return nil
	}
	parts := words(line)
	shaped := len(parts) > 1 && (parts[1][0] == '/' || parts[1] == "*" || strings.Contains(parts[1], "://"))
	name, value, isHeader := strings.Cut(line, ":")
	switch {
	case was.odd && (len(parts) != 3 || !shaped || len(parts[2]) != len("HTTP/1.1") || !hasVersion(parts)):
		w.ignore()
	case line == prefaceLine:
		startHTTP2(w)
	case hasVersion(parts) && (shaped || len(parts) <= 3 || len(strings.FieldsFunc(line, isSeparator)) == 3):
		return startHTTP(w).requestLine(w, line)
	case was.suspect && isHeader && strings.EqualFold(strings.Join(words(name), " "), "host"):
		return w.claimHeader(strings.Join(words(value), " "), 0)
	case shaped && len(parts) == 2 && strings.EqualFold(parts[0], "GET") && parts[1][0] != '/' && parts[1] != "*":
		_, err := w.claimURL(parts[1])
		return err
	case !shaped && !was.suspect:
		w.ignore()
	}
	return nil
}
