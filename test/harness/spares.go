package harness

import (
	"fmt"
	"os"
	"path"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/initmsg"
)

// Spare is an init process that the supervisor starts ahead of a launch. The sandbox
// that uses the spare takes its ID.
type Spare struct {
	ID  string
	PID int
}

// Spares waits until the supervisor has finished building its spares, and returns
// them.
func (s *Supervisor) Spares() []Spare {
	s.t.Helper()
	_, spares := s.awaitSpares()
	return spares
}

// awaitSpares waits until no spare is half built, and returns the supervisor's
// processes and spares at that moment.
func (s *Supervisor) awaitSpares() (members []Member, spares []Spare) {
	s.t.Helper()
	// Only this key is parsed, because other keys name files that the test may have
	// removed.
	cfg := struct{ Spares int }{config.DefaultSpares}
	Check(s.t, yaml.Unmarshal([]byte(s.config), &cfg))
	await(s.t, func() string { return fmt.Sprintf("%d spares of each kind among %v", cfg.Spares, members) }, func() bool {
		members = s.members()
		spares = named(members, initmsg.SpareName)
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", s.PID()))
		buildsNone := s.Ended() || strings.Contains(string(stat), ") T ") || strings.Contains(s.Log(), "launches will build their own parts")
		return buildsNone || len(spares) == 2*cfg.Spares
	})
	return members, spares
}

// BootedSpares waits until the supervisor has n spares under gVisor, and returns them.
func (s *Supervisor) BootedSpares(n int) (spares []Spare) {
	s.t.Helper()
	await(s.t, func() string { return fmt.Sprintf("%d spares under gVisor, and not %v", n, spares) }, func() bool {
		spares = named(s.members(), initmsg.GVisorSpareName)
		return len(spares) == n
	})
	return spares
}

// named returns the inits that ps shows under a name.
func named(members []Member, name string) (spares []Spare) {
	for _, m := range members {
		if comm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", m.PID)); string(comm) == name+"\n" {
			spares = append(spares, Spare{path.Base(path.Dir(m.Cgroup)), m.PID})
		}
	}
	return spares
}

// DropBootedSpares has the supervisor remove its spares under gVisor, as a reload does.
func (s *Supervisor) DropBootedSpares() {
	s.t.Helper()
	s.Reload(s.config)
}
