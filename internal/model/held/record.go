package held

import (
	"cmp"
	"strings"
)

// Record is what a set stores beside a held file, as the text of a link beneath Origins.
type Record struct {
	Origin Origin
	// HasSecrets says that the workload saw the host's file with placeholders.
	HasSecrets bool
	Tracking   Tracking
}

// Tracking relates a held file to the index of its git worktree.
type Tracking struct {
	// CheckedOut says that git wrote the file, and nothing has edited it since.
	CheckedOut bool
	// Entry is the index's entry that has the file's content, or NoEntry for a deletion that
	// the index has too. It is empty if the file differs from the index.
	Entry string
	// Host is the host's file at the time when Entry was set.
	Host Origin
}

// NoEntry is the entry of a path that the index lacks.
const NoEntry = "none"

const (
	secretsPrefix = "secrets "
	checkedOut    = "checked-out"
)

// String returns the record as it is stored.
func (r Record) String() string {
	fields := []string{string(r.Origin), "edited", r.Tracking.Entry, string(r.Tracking.Host)}
	if r.HasSecrets {
		fields[0] = secretsPrefix + fields[0]
	}
	if r.Tracking.CheckedOut {
		fields[1] = checkedOut
	}
	return strings.Join(fields, ",")
}

// ParseRecord undoes String. An empty text is the record of a new file.
func ParseRecord(text string) Record {
	var fields [4]string
	copy(fields[:], strings.Split(text, ","))
	origin, hasSecrets := strings.CutPrefix(fields[0], secretsPrefix)
	return Record{
		Origin: cmp.Or(Origin(origin), Nothing), HasSecrets: hasSecrets,
		Tracking: Tracking{CheckedOut: fields[1] == checkedOut, Entry: fields[2], Host: Origin(fields[3])},
	}
}
