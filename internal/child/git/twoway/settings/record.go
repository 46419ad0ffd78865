package settings

import (
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/twoway/record"
)

const (
	// anonymousKind has one item while the user has given git no name and no address, in any config.
	anonymousKind record.Kind = "anonymous"
	// carriedKind names the settings that the sandbox has changed on the host, other than upstreams.
	carriedKind record.Kind = "carried"
)

const maxRecorded = 1024

// RecordNoIdentity records that the user had no name and no address at the launch.
func RecordNoIdentity(state *record.Record) { state.Set(anonymousKind, "", "") }

// NoteIdentity undoes RecordNoIdentity if a name or an address is among the keys that the user has set since.
func NoteIdentity(state *record.Record, keys iter.Seq[string]) {
	if slices.ContainsFunc(slices.Collect(keys), carried.IsIdentity) {
		state.Drop(anonymousKind, "")
	}
}

// LacksIdentity reports whether the user has no name and no address of their own.
func LacksIdentity(state *record.Record) bool { return state.Has(anonymousKind, "") }

// RecordCarried records keys that have been changed on the host.
func RecordCarried(state *record.Record, keys iter.Seq[string]) {
	for key := range keys {
		isUpstream := strings.HasPrefix(key, "branch.") && (strings.HasSuffix(key, ".remote") || strings.HasSuffix(key, ".merge"))
		if !isUpstream && len(state.Of(carriedKind)) < maxRecorded {
			state.Set(carriedKind, key, "")
		}
	}
}

// Carried returns what RecordCarried has recorded. The keys of branches and of advice come last, since there may be any number of them.
func Carried(state *record.Record) []string {
	var few, many []string
	for _, key := range slices.Sorted(maps.Keys(state.Of(carriedKind))) {
		if strings.HasPrefix(key, "branch.") || strings.HasPrefix(key, "advice.") {
			many = append(many, key)
		} else {
			few = append(few, key)
		}
	}
	return append(few, many...)
}
