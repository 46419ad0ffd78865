package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// table is text in aligned columns. Every cell is escaped.
type table struct {
	rows [][]string
}

// row adds a row. An empty cell is shown as "-", so that awk counts it.
func (t *table) row(cells ...any) {
	row := make([]string, len(cells))
	for i, cell := range cells {
		row[i] = cmp.Or(escape(fmt.Sprint(cell)), "-")
	}
	t.rows = append(t.rows, row)
}

// field adds a name and its values, one to a row. Empty values are left out.
func (t *table) field(name string, values ...string) {
	for _, value := range values {
		if value != "" {
			t.rows = append(t.rows, []string{name, escape(value)})
			name = ""
		}
	}
}

func (t *table) writeTo(w io.Writer) error {
	widths := map[int]int{}
	for _, row := range t.rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	var b strings.Builder
	for _, row := range t.rows {
		last := len(row) - 1
		for i, cell := range row[:last] {
			fmt.Fprintf(&b, "%-*s  ", widths[i], cell)
		}
		b.WriteString(row[last] + "\n")
	}
	_, err := io.WriteString(w, b.String())
	return err
}

// protoJSON is a message in the proto's JSON mapping, zero values included, as
// a member of an ordinary struct. A nil message is null.
type protoJSON struct{ proto.Message }

func (p protoJSON) MarshalJSON() ([]byte, error) {
	if p.Message == nil || !p.ProtoReflect().IsValid() {
		return []byte("null"), nil
	}
	return protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(p.Message)
}

// writeJSON writes a proto message, or a struct of them, indented.
func writeJSON(w io.Writer, value any) error { return encodeJSON(w, value, "  ") }

// writeJSONLine is writeJSON on one line.
func writeJSONLine(w io.Writer, value any) error { return encodeJSON(w, value, "") }

// encodeJSON goes through encoding/json because protojson varies its spacing on purpose.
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

// println writes one escaped line of a command's product to stdout.
func (a *app) println(text string) error {
	_, err := io.WriteString(a.stdout, escape(text)+"\n")
	return err
}
