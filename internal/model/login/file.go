package login

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"
)

const (
	// MaxFileBytes bounds a login's file, and the requests and replies of its token endpoint.
	MaxFileBytes = 64 << 10
	// MaxTokenBytes bounds one token.
	MaxTokenBytes = 16 << 10
	// leastMilliseconds tells the two units of time apart: as seconds, it is in the year 5138.
	leastMilliseconds = 1e11
)

// Tokens are a login's secrets. They do not print.
type Tokens struct {
	Access  string `json:"access,omitempty"`
	Refresh string `json:"refresh,omitempty"`
	ID      string `json:"id,omitempty"`
	// Expires is when Access does, in seconds since 1970, or 0 if that is not known.
	Expires int64 `json:"expires,omitempty"`
}

func (Tokens) String() string { return "[tokens]" }

// GoString implements fmt.GoStringer.
func (t Tokens) GoString() string { return t.String() }

// Check returns an error unless each token could be sent in a header.
func (t Tokens) Check() error {
	for _, token := range []string{t.Access, t.Refresh, t.ID} {
		if len(token) > MaxTokenBytes || strings.ContainsFunc(token, func(r rune) bool { return r < ' ' || r > '~' }) {
			return fmt.Errorf("a token is not printable ASCII of at most %d bytes", MaxTokenBytes)
		}
	}
	return nil
}

// Unsigned returns an OpenID token whose claims can be read, and that proves nothing.
func Unsigned(id string) string {
	if parts := strings.Split(id, "."); len(parts) == 3 {
		return parts[0] + "." + parts[1] + ".Y29yZG9u"
	}
	return "cordon-placeholder"
}

// An object is a JSON object, with its numbers kept as they were written.
type object = map[string]any

// ParseObject reads a JSON object. Its errors quote nothing.
func ParseObject(text []byte) (o map[string]any, err error) {
	decoder := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(text, []byte("\ufeff"))))
	decoder.UseNumber()
	if decoder.Decode(&o) != nil || o == nil || decoder.More() {
		return nil, errors.New("it is not one JSON object in UTF-8")
	}
	return o, nil
}

// find returns the object that holds a field, and the keys that lead to it. A key may itself
// have dots, as a host's name does. The object is nil if there is no such field.
func find(o object, field string) (holder object, keys []string) {
	if _, ok := o[field]; ok && field != "" {
		return o, []string{field}
	}
	for i, c := range field {
		if inner, ok := o[field[:i]].(object); ok && c == '.' {
			if holder, keys = find(inner, field[i+1:]); holder != nil {
				return holder, append([]string{field[:i]}, keys...)
			}
		}
	}
	return nil, nil
}

func get(o object, field string) any {
	if holder, keys := find(o, field); holder != nil {
		return holder[keys[len(keys)-1]]
	}
	return nil
}

// replace sets a field, if o has it.
func replace(o object, field string, value any) {
	if holder, keys := find(o, field); holder != nil {
		holder[keys[len(keys)-1]] = value
	}
}

// Read returns the tokens in a login's file.
func (l *Login) Read(file []byte) (t Tokens, err error) {
	o, err := ParseObject(file)
	if err != nil {
		return t, err
	}
	for _, field := range append([]string{l.AccessField, l.RefreshField, l.ExpiryField, l.IDField}, l.CopyFields...) {
		if holder, _ := find(o, field); holder == nil && field != "" {
			return t, fmt.Errorf("it has no field %q; log in on the host, or name the right field", field)
		}
	}
	t.Access, _ = get(o, l.AccessField).(string)
	t.Refresh, _ = get(o, l.RefreshField).(string)
	t.ID, _ = get(o, l.IDField).(string)
	if t.Refresh == "" {
		return t, fmt.Errorf("its field %q holds no token; log in on the host", l.RefreshField)
	}
	return t, t.Check()
}

// Write returns a login's file with new tokens in it. The expiry keeps the form that it has.
func (l *Login) Write(file []byte, t Tokens) ([]byte, error) {
	o, err := ParseObject(file)
	if err != nil {
		return nil, err
	}
	replace(o, l.AccessField, t.Access)
	replace(o, l.RefreshField, t.Refresh)
	if t.ID != "" {
		replace(o, l.IDField, t.ID)
	}
	if t.Expires != 0 {
		replace(o, l.ExpiryField, timeLike(get(o, l.ExpiryField), time.Unix(t.Expires, 0)))
	}
	return marshal(o)
}

// timeLike returns a time in the form of old.
func timeLike(old any, t time.Time) any {
	switch old := old.(type) {
	case string:
		return t.UTC().Format(time.RFC3339)
	case json.Number:
		if n, _ := old.Float64(); n >= leastMilliseconds {
			return t.UnixMilli()
		}
	}
	return t.Unix()
}

// CopyOf returns what the workload gets of a login's file: only the fields that l names, with
// placeholders for the tokens.
func (l *Login) CopyOf(file []byte, accessPlaceholder string) ([]byte, error) {
	o, err := ParseObject(file)
	if err != nil {
		return nil, err
	}
	if id, ok := get(o, l.IDField).(string); ok {
		replace(o, l.IDField, Unsigned(id))
	}
	replace(o, l.AccessField, accessPlaceholder)
	replace(o, l.RefreshField, l.RefreshPlaceholder)
	copied := object{}
	for _, field := range append([]string{l.AccessField, l.RefreshField, l.ExpiryField, l.IDField}, l.CopyFields...) {
		holder, keys := find(o, field)
		if holder == nil {
			continue
		}
		into, last := copied, keys[len(keys)-1]
		for _, key := range keys[:len(keys)-1] {
			if into[key] == nil {
				into[key] = object{}
			}
			into = into[key].(object) // it is this function's, or the object that find went through
		}
		into[last] = holder[last]
	}
	return marshal(copied)
}

func marshal(o object) ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(o)
	return text.Bytes(), err
}
