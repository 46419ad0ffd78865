package gitdir

import (
	"fmt"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	// Cordon is the author of the reflog entries that Cordon makes up.
	Cordon     = "Cordon <cordon@cordon.invalid>"
	maxLogText = 1024
)

// LogEntry is an entry of a reflog. Its fields are well formed, whoever wrote it.
type LogEntry struct {
	// ID is the ref's new value, Who a name with an address, and When a time with a zone.
	ID, Who, When, Message string
	// Before is the old value of an entry that has been read, if it had one.
	Before string
}

// NewLogEntry returns an entry that Cordon makes now.
func NewLogEntry(id, message string) LogEntry {
	return LogEntry{id, Cordon, fmt.Sprint(time.Now().Unix(), " +0000"), message, ""}
}

// ParseLog reads the lines of a reflog, and passes over those that are malformed.
func ParseLog(text string) (entries []LogEntry) {
	clean := func(text string) string {
		return strings.Map(func(r rune) rune {
			if r < ' ' || r == 0x7f {
				return -1
			}
			return r
		}, text[:min(len(text), maxLogText)])
	}
	for line := range strings.Lines(text) {
		head, message, _ := strings.Cut(line, "\t")
		before, head, _ := strings.Cut(head, " ")
		id, head, _ := strings.Cut(head, " ")
		if !gitmsg.IsID(id) || strings.Trim(id, "0") == "" || !strings.HasSuffix(line, "\n") {
			continue
		}
		entry := NewLogEntry(id, clean(message))
		if gitmsg.IsID(before) && strings.Trim(before, "0") != "" {
			entry.Before = before
		}
		who, when, _ := strings.Cut(clean(head), "> ")
		if strings.Count(who, "<") == 1 && !strings.Contains(who, ">") && who[0] != '<' {
			entry.Who = who + ">"
		}
		var seconds uint32
		var zone int
		if _, err := fmt.Sscanf(when, "%d %d", &seconds, &zone); err == nil && seconds > 0 && max(zone, -zone) <= 1400 {
			entry.When = fmt.Sprintf("%d %+05d", seconds, zone)
		}
		entries = append(entries, entry)
	}
	return entries
}

// FormatLog returns the lines for entries that follow the value before, which may be none.
func FormatLog(before string, entries []LogEntry) string {
	var text strings.Builder
	for _, e := range entries {
		if !gitmsg.IsID(before) {
			before = strings.Repeat("0", len(e.ID))
		}
		fmt.Fprintf(&text, "%s %s %s %s\t%s\n", before, e.ID, e.Who, e.When, e.Message)
		before = e.ID
	}
	return text.String()
}
