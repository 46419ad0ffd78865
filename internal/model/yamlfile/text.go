package yamlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"regexp"
	"strconv"
	"unicode/utf8"

	"github.com/tidwall/jsonc"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// doubleQuoted is the pattern of a string in double quotes.
const doubleQuoted = `"(?:[^"\\]|\\.)*"`

// normalize converts a file to UTF-8 that the YAML parser accepts. Every line
// keeps its number.
func normalize(data []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(encodingWithoutBOM(data).NewDecoder()), data)
	if err != nil {
		return nil, err
	}
	if replacement := []byte("\ufffd"); bytes.HasSuffix(text, replacement) && !bytes.HasSuffix(data, replacement) {
		return nil, errors.New("the file is UTF-16, but ends in the middle of a character")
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
		return fromJSON(text)
	}
	return text, nil
}

// encodingWithoutBOM returns the encoding that YAML prescribes for a file with no
// byte order mark: UTF-16 if either of the first two bytes is zero, else UTF-8.
func encodingWithoutBOM(data []byte) encoding.Encoding {
	if zero := bytes.IndexByte(data, 0); zero == 0 || zero == 1 {
		return unicode.UTF16(unicode.Endianness(zero == 1), unicode.IgnoreBOM)
	}
	return encoding.Nop
}

// fromJSON rewrites what a JSON file may hold and the YAML parser refuses: comments,
// tabs, escaped slashes and surrogate pairs. It leaves YAML in flow style unchanged.
func fromJSON(text []byte) ([]byte, error) {
	plain := jsonc.ToJSON(text)
	if len(bytes.TrimSpace(plain)) == 0 {
		return nil, nil
	}
	if err, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(plain, new(json.RawMessage))); ok {
		if !hasSlashComment(text) {
			return text, nil
		}
		// YAML would read the comment as part of a key or a value.
		line := 1 + bytes.Count(plain[:max(err.Offset-1, 0)], []byte("\n"))
		return nil, &Error{Line: line, Message: err.Error() + "; a file with // or /* comments must be JSON, and YAML's comments start with #"}
	}
	plain = regexp.MustCompile(doubleQuoted).ReplaceAllFunc(plain, func(quoted []byte) []byte {
		var s string
		_ = json.Unmarshal(quoted, &s) // The whole file is valid JSON.
		return strconv.AppendQuote(nil, s)
	})
	return bytes.ReplaceAll(plain, []byte("\t"), []byte(" ")), nil
}

// hasSlashComment reports whether a word starts with // or /*, outside quotes and # comments.
func hasSlashComment(text []byte) bool {
	bare := regexp.MustCompile(doubleQuoted+`|'[^']*'|#.*`).ReplaceAll(text, []byte(" "))
	return regexp.MustCompile(`(^|[\s,{}\[\]])/[/*]`).Match(bare)
}
