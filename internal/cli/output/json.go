package output

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// protoJSON adapts a protobuf message to encoding/json.
type protoJSON struct{ proto.Message }

// Proto returns a message as a member of an ordinary struct, for WriteJSON. It is written
// in protobuf's JSON mapping, zero values included. A nil message is null.
func Proto(message proto.Message) json.Marshaler { return protoJSON{message} }

func (p protoJSON) MarshalJSON() ([]byte, error) {
	if p.Message == nil || !p.ProtoReflect().IsValid() {
		return []byte("null"), nil
	}
	return protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(p.Message)
}

// WriteJSON writes a proto message, or a struct of them, indented.
func WriteJSON(w io.Writer, value any) error { return encodeJSON(w, value, "  ") }

// WriteJSONLine is writeJSON on one line.
func WriteJSONLine(w io.Writer, value any) error { return encodeJSON(w, value, "") }

// encodeJSON writes value with unprintable characters escaped. It reformats through
// encoding/json, because protojson varies its spacing on purpose.
func encodeJSON(w io.Writer, value any, indent string) error {
	if message, ok := value.(proto.Message); ok {
		value = protoJSON{message}
	}
	var raw bytes.Buffer
	encoder := json.NewEncoder(&raw)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	// JSON lets through control characters above ASCII, which terminals obey.
	safe := make([]byte, 0, raw.Len())
	for _, r := range raw.String() {
		if r == '\n' || strconv.IsPrint(r) {
			safe = utf8.AppendRune(safe, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			safe = fmt.Appendf(safe, `\u%04x`, unit)
		}
	}
	_, err := w.Write(safe)
	return err
}
