package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// text lays a sample out in at most height lines, or in as many as it takes if that is 0.
func (s topSample) text(height int) string {
	tables := slices.DeleteFunc([]*table{s.sandboxTable(), s.hostTable(), s.refusalTable()}, func(t *table) bool { return len(t.rows) < 2 })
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
		if height > 0 && room[i] < len(t.rows) {
			shown := max(room[i]-1, 1)
			t.rows, more = t.rows[:shown], fmt.Sprintf("and %d more\n", len(t.rows)-shown)
		}
		b.WriteString("\n")
		_ = t.writeTo(&b) // A Builder does not fail.
		b.WriteString(more)
	}
	return b.String()
}

// shareLines deals lines out in turn, so that a long table does not push the others off the screen.
func shareLines(tables []*table, lines int) []int {
	room := make([]int, len(tables))
	for dealt := true; dealt; {
		dealt = false
		for i, t := range tables {
			if lines > 0 && room[i] < len(t.rows) {
				room[i], lines, dealt = room[i]+1, lines-1, true
			}
		}
	}
	return room
}

// roughSize has three digits at most, and no space, so that awk sees one column.
func roughSize[N uint64 | float64](bytes N) string {
	return strings.ReplaceAll(humanize.IBytes(uint64(bytes)), " ", "")
}

// title is also something that other commands take for an ID.
func (s *topSandbox) title() string {
	const digits = 8
	return cmp.Or(s.record.GetName(), fmt.Sprintf("%.*s", digits, s.record.GetId()))
}

func (s topSample) sandboxTable() *table {
	t := &table{}
	t.row("SANDBOX", "OWNER", "STATE", "CPU", "MEMORY", "PIDS", "TX/S", "RX/S", "REFUSED")
	for _, box := range s.Sandboxes {
		if box.counters == nil {
			t.row(box.title(), box.record.GetOwnerUid(), enumName(box.record.GetState()), "", "", "", "", "", "")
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
		t.row(box.title(), box.record.GetOwnerUid(), enumName(box.record.GetState()), fmt.Sprintf("%.0f%%", box.CPUPercent),
			roughSize(box.usage.GetMemoryBytes())+"/"+roughSize(box.record.GetSpec().GetLimits().GetMemoryBytes()),
			box.usage.GetPids(), roughSize(tx), roughSize(rx), refused)
	}
	return t
}

func (s topSample) hostTable() *table {
	type entry struct {
		box   *topSandbox
		rate  topRate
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
	t := &table{}
	t.row("SANDBOX", "TX/S", "RX/S", "TX", "RX", "HOST")
	for _, e := range entries {
		t.row(e.box.title(), roughSize(e.rate.Tx), roughSize(e.rate.Rx), roughSize(e.total.GetTxBytes()), roughSize(e.total.GetRxBytes()), e.rate.Host)
	}
	return t
}

func (s topSample) refusalTable() *table {
	type entry struct {
		box *topSandbox
		*cordonv1.Denial
	}
	var entries []entry
	for _, box := range s.Sandboxes {
		for _, d := range box.counters.GetDenials() {
			entries = append(entries, entry{box, d})
		}
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(b.GetCount(), a.GetCount()) })
	t := &table{}
	t.row("SANDBOX", "COUNT", "REASON", "REFUSED")
	for _, e := range entries {
		t.row(e.box.title(), e.GetCount(), enumName(e.GetReason()), destination(e.GetHost(), e.GetPort(), e.GetProtocol()))
	}
	return t
}
