package yamlfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// normalize turns a file into UTF-8 that the YAML parser reads as its author
// meant it. Every line keeps its number.
func normalize(data []byte) ([]byte, error) {
	text, err := toUTF8(data)
	if err != nil {
		return nil, err
	}
	text = bytes.TrimLeft(text, "\ufeff")
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	line := 0
	for l := range bytes.Lines(text) {
		line++
		if !utf8.Valid(l) || bytes.IndexByte(l, 0) >= 0 {
			return nil, &Error{Line: line, Message: "this is not UTF-8 or UTF-16 text; save the file as UTF-8"}
		}
	}
	start := bytes.TrimSpace(text)
	if bytes.HasPrefix(start, []byte("{")) || bytes.HasPrefix(start, []byte("//")) || bytes.HasPrefix(start, []byte("/*")) {
		text = fromJSON(text)
	}
	return text, nil
}

// toUTF8 knows UTF-16 by its byte order mark, or else by the zero half of its
// first character, which in YAML and JSON is ASCII.
func toUTF8(data []byte) ([]byte, error) {
	var order binary.ByteOrder
	switch {
	case len(data) < 2:
		return data, nil
	case data[0] == 0xff && data[1] == 0xfe, data[0] != 0 && data[1] == 0:
		order = binary.LittleEndian
	case data[0] == 0xfe && data[1] == 0xff, data[0] == 0 && data[1] != 0:
		order = binary.BigEndian
	default:
		return data, nil
	}
	if len(data)%2 != 0 {
		return nil, errors.New("the file is UTF-16, but ends in the middle of a character")
	}
	units := make([]uint16, len(data)/2)
	for i := range units {
		units[i] = order.Uint16(data[2*i:])
	}
	return []byte(string(utf16.Decode(units))), nil
}

// fromJSON rewrites what JSON files hold and YAML forbids: the comments that
// editors allow, tabs between values, and escaped slashes and surrogate pairs.
func fromJSON(text []byte) []byte {
	out := make([]byte, 0, len(text))
	for i := 0; i < len(text); {
		rest := text[i:]
		// An unquoted YAML value may hold any of the marks below, as a URL does.
		boundary := i == 0 || strings.IndexByte(" \t\n,{}[]\"", text[i-1]) >= 0
		switch {
		case rest[0] == '"':
			var n int
			out, n = appendString(out, rest)
			i += n
		case boundary && rest[0] == '\'':
			n := through(rest, 1, "'")
			out = append(out, rest[:n]...)
			i += n
		case boundary && (rest[0] == '#' || bytes.HasPrefix(rest, []byte("//"))):
			out = append(out, '\n')
			i += through(rest, 1, "\n")
		case boundary && bytes.HasPrefix(rest, []byte("/*")):
			n := through(rest, 2, "*/")
			out = append(out, bytes.Repeat([]byte("\n"), bytes.Count(rest[:n], []byte("\n")))...)
			i += n
		case rest[0] == '\t':
			out = append(out, ' ')
			i++
		default:
			out = append(out, rest[0])
			i++
		}
	}
	return out
}

// through returns the length of text up to and including the first end at or
// after from.
func through(text []byte, from int, end string) int {
	if n := bytes.Index(text[from:], []byte(end)); n >= 0 {
		return from + n + len(end)
	}
	return len(text)
}

// appendString copies the quoted string that text starts with, and returns its length.
func appendString(out, text []byte) ([]byte, int) {
	out = append(out, '"')
	for i := 1; i < len(text); i++ {
		if r, ok := surrogatePair(text[i:]); ok {
			out = utf8.AppendRune(out, r)
			i += len(`\ud83d\ude00`) - 1
			continue
		}
		if bytes.HasPrefix(text[i:], []byte(`\/`)) {
			continue
		}
		out = append(out, text[i])
		if text[i] == '"' {
			return out, i + 1
		}
		if text[i] == '\\' && i+1 < len(text) {
			i++
			out = append(out, text[i])
		}
	}
	return out, len(text)
}

func surrogatePair(text []byte) (rune, bool) {
	if len(text) < 12 || string(text[:2]) != `\u` || string(text[6:8]) != `\u` {
		return 0, false
	}
	high, err1 := strconv.ParseUint(string(text[2:6]), 16, 16)
	low, err2 := strconv.ParseUint(string(text[8:12]), 16, 16)
	r := utf16.DecodeRune(rune(high), rune(low))
	return r, err1 == nil && err2 == nil && r != utf8.RuneError
}
