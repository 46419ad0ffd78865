package spec

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// TenantLabel names whom a caller has made a sandbox, a snapshot or a volume for. No tenant can take all of its caller's room.
const TenantLabel = "cordon/tenant"

// Bounds on labels and annotations.
const (
	MaxLabels          = 64
	MaxLabelBytes      = 256
	MaxAnnotationBytes = 256 << 10
)

// Metadata is what a client has attached to a sandbox or a snapshot. Its maps are never changed in place.
type Metadata struct {
	Labels map[string]string `json:"Labels"`
	// Annotations may hold the client's secrets, so no event, log or error quotes a value.
	Annotations map[string]string `json:"Annotations,omitempty"`
}

// MetadataChange sets some keys, and removes others.
type MetadataChange struct {
	Metadata
	RemoveLabels, RemoveAnnotations []string
}

// Apply returns m with the change made, or what is wrong with the result. prefix begins the fields of errors.
func (c MetadataChange) Apply(m Metadata, prefix string) (Metadata, error) {
	var problems errdefs.Problems
	edit := func(field string, old, set map[string]string, remove []string) map[string]string {
		edited := make(map[string]string, len(old))
		maps.Copy(edited, old)
		for _, key := range remove {
			if _, both := set[key]; both {
				problems.Addf(prefix+field, "key %.80q is both set and removed", key)
				return nil
			}
			delete(edited, key)
		}
		maps.Copy(edited, set)
		return edited
	}
	m = Metadata{edit("labels", m.Labels, c.Labels, c.RemoveLabels), edit("annotations", m.Annotations, c.Annotations, c.RemoveAnnotations)}
	m.Check(&problems, prefix)
	return m, problems.Err()
}

// Check adds a problem for each bound that m breaks. prefix begins their fields.
func (m Metadata) Check(problems *errdefs.Problems, prefix string) {
	CheckLabels(problems, prefix+"labels", m.Labels)
	total := 0
	for _, key := range checkKeys(problems, prefix+"annotations", "annotations", m.Annotations) {
		total += len(key) + len(m.Annotations[key])
	}
	if total > MaxAnnotationBytes {
		problems.Addf(prefix+"annotations", "%d bytes; at most %d in all", total, MaxAnnotationBytes)
	}
}

// CheckLabels adds a problem for each label that is out of bounds.
func CheckLabels(problems *errdefs.Problems, field string, labels map[string]string) {
	for _, key := range checkKeys(problems, field, "labels", labels) {
		if value := labels[key]; len(value) > MaxLabelBytes || strings.ContainsFunc(value, unicode.IsControl) {
			problems.Addf(fmt.Sprintf("%s[%q]", field, key), "use at most %d bytes and no control characters", MaxLabelBytes)
		}
	}
}

// checkKeys adds a problem for each key that is not valid, and returns the others in order.
func checkKeys(problems *errdefs.Problems, field, things string, values map[string]string) (valid []string) {
	if len(values) > MaxLabels {
		problems.Addf(field, "%d %s; at most %d", len(values), things, MaxLabels)
		return nil
	}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if len(key) > 128 || !labelPattern.MatchString(key) {
			problems.Addf(field, "key %.80q: use 1 to 128 letters, digits, '.', '_', '/' or '-'", key)
		} else {
			valid = append(valid, key)
		}
	}
	return valid
}

// HasLabels reports whether labels has all of wanted.
func HasLabels(labels, wanted map[string]string) bool {
	for key, want := range wanted {
		if value, ok := labels[key]; !ok || value != want {
			return false
		}
	}
	return true
}
