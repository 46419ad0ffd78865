package output

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"
)

// Table is text in aligned columns. Every cell is escaped.
type Table struct {
	Rows [][]string
}

// Row adds a row. An empty cell is shown as "-", so that awk counts it.
func (t *Table) Row(cells ...any) {
	row := make([]string, len(cells))
	for i, cell := range cells {
		row[i] = cmp.Or(Escape(fmt.Sprint(cell)), "-")
	}
	t.Rows = append(t.Rows, row)
}

// Field adds a name and its values, one to a row. Empty values are left out.
func (t *Table) Field(name string, values ...string) {
	for _, value := range values {
		if value != "" {
			t.Rows = append(t.Rows, []string{name, Escape(value)})
			name = ""
		}
	}
}

// Print writes the table to w.
func (t *Table) Print(w io.Writer) error {
	widths := map[int]int{}
	for _, row := range t.Rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	var b strings.Builder
	for _, row := range t.Rows {
		last := len(row) - 1
		for i, cell := range row[:last] {
			fmt.Fprintf(&b, "%-*s  ", widths[i], cell)
		}
		b.WriteString(row[last] + "\n")
	}
	_, err := io.WriteString(w, b.String())
	return err
}
