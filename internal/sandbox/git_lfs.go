package sandbox

import (
	"path"
	"strings"
)

// lfsPlace is where the host keeps a repository's LFS objects. Its zero value is git-lfs's usual place.
type lfsPlace struct {
	// Above is the nearest directory that existed at the launch, or empty for the git directory.
	Above gitPlace `json:"above,omitzero"`
	// Objects is the path from there, in which a hand-back follows no link.
	Objects string `json:"objects,omitempty"`
}

// placeLFS ties a directory of LFS objects to one that exists, so that no workload can
// redirect it later. Where that cannot be done, the objects go to the usual place.
func (p *gitPlanner) placeLFS(objects string, common gitPlace) lfsPlace {
	if rest, ok := strings.CutPrefix(objects, common.Resolved+"/"); ok || objects == "" {
		return lfsPlace{Objects: rest}
	}
	for above, rest := objects, "."; above != "/"; above, rest = path.Dir(above), path.Join(path.Base(above), rest) {
		if dir, _, err := p.OpenDir(above); err == nil {
			_ = dir.Close()
			return lfsPlace{Above: p.opened[len(p.opened)-1].gitPlace, Objects: rest}
		}
	}
	return lfsPlace{}
}
