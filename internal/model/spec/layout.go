package spec

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// MaxSkills bounds Layout.Skills.
const MaxSkills = 64

// Layout holds the directories that have a fixed purpose and a default target. A nil one is absent.
type Layout struct {
	Outputs     *Place            `json:"Outputs"`
	Uploads     *Place            `json:"Uploads"`
	ToolResults *Place            `json:"ToolResults"`
	Transcripts *Place            `json:"Transcripts"`
	Scratch     *Place            `json:"Scratch"`
	Skills      map[string]*Place `json:"Skills"`
}

// Place is one directory of a Layout.
type Place struct {
	// Source is empty for a directory private to the sandbox.
	Source string `json:"Source"`
	Target string `json:"Target"`
}

// role is a directory of a Layout, with what its purpose implies.
type role struct {
	*Place
	field         string
	defaultTarget string
	writable      bool
}

// roles returns the roles that are present.
func (l *Layout) roles() []role {
	outputs := "/mnt/user-data/outputs"
	if l.Outputs != nil {
		outputs = path.Clean(cmp.Or(l.Outputs.Target, outputs))
	}
	roles := []role{
		{l.Outputs, "spec.layout.outputs", outputs, true},
		{l.Uploads, "spec.layout.uploads", "/mnt/user-data/uploads", false},
		{l.ToolResults, "spec.layout.tool_results", "/mnt/user-data/tool_results", false},
		{l.Transcripts, "spec.layout.transcripts", "/mnt/transcripts", false},
		{l.Scratch, "spec.layout.scratch", path.Join(path.Dir(outputs), "scratch"), true},
	}
	for _, id := range slices.Sorted(maps.Keys(l.Skills)) {
		roles = append(roles, role{l.Skills[id], fmt.Sprintf("spec.layout.skills[%.80q]", id), "/mnt/skills/" + id, false})
	}
	return slices.DeleteFunc(roles, func(r role) bool { return r.Place == nil })
}

func (l *Layout) normalize(problems *errdefs.Problems, claim func(field string, target *string)) {
	if len(l.Skills) > MaxSkills {
		problems.Addf("spec.layout.skills", "%d skills; at most %d", len(l.Skills), MaxSkills)
		return
	}
	for _, id := range slices.Sorted(maps.Keys(l.Skills)) {
		CheckName(problems, "spec.layout.skills", id)
	}
	for _, r := range l.roles() {
		if scheme, _, isURL := strings.Cut(r.Source, "://"); isURL {
			problems.Addf(r.field+".source", "%.20q sources are not supported: give a host directory, such as a mounted share, or none for a private one", path.Base(scheme))
		} else if r.Source != "" {
			cleanPath(problems, r.field+".source", &r.Source)
		}
		r.Target = cmp.Or(r.Target, r.defaultTarget)
		claim(r.field, &r.Target)
	}
	// Every file in outputs is taken for a result, so scratch files must be elsewhere.
	if out, scratch := l.Outputs, l.Scratch; out != nil && scratch != nil {
		if Within(out.Target, scratch.Target) {
			problems.Addf("spec.layout.scratch.target", "%s lies inside outputs; put it beside them", scratch.Target)
		}
		if out.Source != "" && Within(out.Source, scratch.Source) {
			problems.Addf("spec.layout.scratch.source", "%s lies inside outputs; put it beside them", scratch.Source)
		}
	}
}
