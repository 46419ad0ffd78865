package template

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/template/guest"
)

const (
	recordAnnotation = "cordon-api/template"
	recordVersion    = 1
	// idLabel holds a template's id, without a node's tag.
	idLabel = "cordon-api/template"
	// unfinishedLabel takes its place until the build is published.
	unfinishedLabel = "cordon-api/unfinished"
	snapshotPrefix  = "template-"
)

// SnapshotName returns the name of the supervisor's snapshot of a build.
func SnapshotName(buildID string) string { return snapshotPrefix + buildID }

// Record is what is stored with the supervisor's snapshot of one build. It is a stored format.
type Record struct {
	Version    int    `json:"version"`
	TemplateID string `json:"template"`
	BuildID    string `json:"build"`
	Name       string `json:"name,omitzero"`
	// Tags has the time at which each was assigned. If a crash leaves a tag on two builds, the later has it.
	Tags map[string]time.Time `json:"tags,omitzero"`
	// SandboxID is that of the sandbox that a client took it from. It is empty for a build from steps.
	SandboxID string    `json:"sandbox,omitzero"`
	Created   time.Time `json:"created"`
	// Startup has the sandboxes' user and directory, even if there is no start command.
	Startup guest.Startup `json:"startup"`
	// HostPrograms says that the files were made beneath the mounts of the template base, and need them.
	HostPrograms bool `json:"host_programs,omitzero"`
	// MemoryBytes and CPUs are zero where sandboxes get the most that their key allows.
	MemoryBytes uint64  `json:"memory_bytes,omitzero"`
	CPUs        float64 `json:"cpus,omitzero"`
}

func (r *Record) annotations() map[string]string {
	text, _ := json.Marshal(r) // It has only plain values.
	return map[string]string{recordAnnotation: string(text)}
}

// Build is one version of a template, or one snapshot.
type Build struct {
	Record
	snapshot *cordonv1.Snapshot
}

func decode(snapshot *cordonv1.Snapshot) (*Build, error) {
	b := &Build{snapshot: snapshot}
	if err := json.Unmarshal([]byte(snapshot.GetAnnotations()[recordAnnotation]), &b.Record); err != nil || b.Version != recordVersion {
		return nil, fmt.Errorf("this release cannot read the record of the snapshot %s, which has version %d", snapshot.GetName(), b.Version)
	}
	return b, nil
}

func (b *Build) tagNames() []string { return slices.Sorted(maps.Keys(b.Tags)) }

// holder returns the build that a tag or a build's id stands for, or nil.
func holder(builds []*Build, tag string) (found *Build) {
	for _, b := range builds {
		if b.BuildID == tag {
			return b
		}
		if at, ok := b.Tags[tag]; ok && (found == nil || at.After(found.Tags[tag])) {
			found = b
		}
	}
	return found
}
