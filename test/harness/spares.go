package harness

import (
	"fmt"
	"os"
	"path"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/child/pid1"
	"github.com/cordon/cordon/internal/model/config"
)

// Spare is an init that waits for a sandbox, which will have its ID.
type Spare struct {
	ID  string
	PID int
}

// Spares waits until the supervisor has all that it is going to build.
func (s *Supervisor) Spares() []Spare {
	s.t.Helper()
	_, spares := s.settled()
	return spares
}

// settled returns the members at a moment when no spare is half built.
func (s *Supervisor) settled() (members []Member, spares []Spare) {
	s.t.Helper()
	// Only this key is read, since others name files that may have gone.
	cfg := struct{ Spares int }{config.DefaultSpares}
	Check(s.t, yaml.Unmarshal([]byte(s.config), &cfg))
	await(s.t, func() string { return fmt.Sprintf("%d spares of each kind among %v", cfg.Spares, members) }, func() bool {
		members, spares = s.members(), nil
		for _, m := range members {
			if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", m.PID)); string(name) == pid1.SpareName+"\n" {
				spares = append(spares, Spare{path.Base(path.Dir(m.Cgroup)), m.PID})
			}
		}
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", s.PID()))
		buildsNone := s.Ended() || strings.Contains(string(stat), ") T ") || strings.Contains(s.Log(), "launches will build their own parts")
		return buildsNone || len(spares) == 2*cfg.Spares
	})
	return members, spares
}
