package top

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/output"
)

// text lays a sample out in at most height lines, or in as many as it takes if that is 0.
func (s sample) text(height int) string {
	tables := slices.DeleteFunc([]*output.Table{s.sandboxTable(), s.hostTable(), s.refusalTable()}, func(t *output.Table) bool { return len(t.Rows) < 2 })
	var cpu float64
	var memory uint64
	for _, box := range s.Sandboxes {
		cpu, memory = cpu+box.CPUPercent, memory+box.usage.GetMemoryBytes()
	}
	var b strings.Builder
	fmt.Fprintf(&b, "%s  sandboxes: %d  cpu: %.0f%%  memory: %s\n", s.Time.Format(time.TimeOnly), len(s.Sandboxes), cpu, roughSize(memory))
	room := shareLines(tables, height-1-len(tables))
	for i, t := range tables {
		var more string
		if height > 0 && room[i] < len(t.Rows) {
			shown := max(room[i]-1, 1)
			t.Rows, more = t.Rows[:shown], fmt.Sprintf("and %d more\n", len(t.Rows)-shown)
		}
		b.WriteString("\n")
		_ = t.Print(&b) // A Builder does not fail.
		b.WriteString(more)
	}
	return b.String()
}

// shareLines deals lines out in turn, so that a long table does not push the others off the screen.
func shareLines(tables []*output.Table, lines int) []int {
	room := make([]int, len(tables))
	for dealt := true; dealt; {
		dealt = false
		for i, t := range tables {
			if lines > 0 && room[i] < len(t.Rows) {
				room[i], lines, dealt = room[i]+1, lines-1, true
			}
		}
	}
	return room
}

// roughSize formats a size in at most three digits and without a space, so that awk sees
// one column.
func roughSize[N uint64 | float64](bytes N) string {
	return strings.ReplaceAll(humanize.IBytes(uint64(bytes)), " ", "")
}

// title returns the sandbox's name or a prefix of its id. Other commands accept either as
// an ID.
func (s *reading) title() string {
	const digits = 8
	return cmp.Or(s.record.GetName(), fmt.Sprintf("%.*s", digits, s.record.GetId()))
}

func (s sample) sandboxTable() *output.Table {
	t := &output.Table{}
	t.Row("SANDBOX", "OWNER", "STATE", "CPU", "MEMORY", "PIDS", "TX/S", "RX/S", "REFUSED")
	for _, box := range s.Sandboxes {
		if box.counters == nil {
			t.Row(box.title(), box.record.GetOwnerUid(), output.EnumName(box.record.GetState()), "", "", "", "", "", "")
			continue
		}
		var tx, rx float64
		for _, rate := range box.Rates {
			tx, rx = tx+rate.Tx, rx+rate.Rx
		}
		var refused uint64
		for _, d := range box.counters.GetDenials() {
			refused += d.GetCount()
		}
		t.Row(box.title(), box.record.GetOwnerUid(), output.EnumName(box.record.GetState()), fmt.Sprintf("%.0f%%", box.CPUPercent),
			roughSize(box.usage.GetMemoryBytes())+"/"+roughSize(box.record.GetSpec().GetLimits().GetMemoryBytes()),
			box.usage.GetPids(), roughSize(tx), roughSize(rx), refused)
	}
	return t
}

func (s sample) hostTable() *output.Table {
	type entry struct {
		box   *reading
		rate  hostRate
		total *cordonv1.HostCounters
	}
	var entries []entry
	for _, box := range s.Sandboxes {
		for i, total := range box.counters.GetHosts() {
			entries = append(entries, entry{box, box.Rates[i], total})
		}
	}
	slices.SortStableFunc(entries, func(a, b entry) int {
		return cmp.Or(cmp.Compare(b.rate.Tx+b.rate.Rx, a.rate.Tx+a.rate.Rx),
			cmp.Compare(b.total.GetTxBytes()+b.total.GetRxBytes(), a.total.GetTxBytes()+a.total.GetRxBytes()))
	})
	t := &output.Table{}
	t.Row("SANDBOX", "TX/S", "RX/S", "TX", "RX", "HOST")
	for _, e := range entries {
		t.Row(e.box.title(), roughSize(e.rate.Tx), roughSize(e.rate.Rx), roughSize(e.total.GetTxBytes()), roughSize(e.total.GetRxBytes()), e.rate.Host)
	}
	return t
}

func (s sample) refusalTable() *output.Table {
	type entry struct {
		box *reading
		*cordonv1.Denial
	}
	var entries []entry
	for _, box := range s.Sandboxes {
		for _, d := range box.counters.GetDenials() {
			entries = append(entries, entry{box, d})
		}
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(b.GetCount(), a.GetCount()) })
	t := &output.Table{}
	t.Row("SANDBOX", "COUNT", "REASON", "REFUSED")
	for _, e := range entries {
		t.Row(e.box.title(), e.GetCount(), output.EnumName(e.GetReason()), output.Destination(e.GetHost(), e.GetPort(), e.GetProtocol()))
	}
	return t
}
