package main

import (
	"fmt"
	"os/exec"
	"testing"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

const (
	usualRules = 20
	// settle lets a supervisor, and the kernel, finish what the last run has left them.
	settle   = 60 * time.Millisecond
	noSpares = "spares: 0"
)

func usualAllowlist() []string {
	rules := []string{"a.test"}
	for i := range usualRules - 1 {
		rules = append(rules, fmt.Sprintf([]string{"n%d.filler.test", "*.w%d.filler.test", "p%d.filler.test:443"}[i%3], i))
	}
	return rules
}

func usualFlags() (flags []string) {
	for _, rule := range usualAllowlist() {
		flags = append(flags, "--allow", rule)
	}
	return flags
}

func usualSpec() *cordonv1.Spec {
	return &cordonv1.Spec{Network: &cordonv1.Network{Allow: usualAllowlist()}}
}

func startup(srtPrefix string) measurement {
	return measurement{
		name: "startup", about: "make a sandbox and run true in it, on a machine at rest", rounds: 200, rest: settle, charted: true,
		prepare: func(t testing.TB) []contender {
			s, cold := harness.Start(t), harness.Start(t, harness.Config(noSpares))
			p, supctl := peersOf(t, s), harness.Binary(t, "supctl")
			args := append(append([]string{"run"}, usualFlags()...), "--", "true")
			contenders := []contender{
				launchAndExec(t, "Cordon: Launch + Exec", s),
				launchAndExec(t, "Cordon: the same with no spares", cold),
				program("Cordon: supctl run, the whole process", func() *exec.Cmd { return s.Command(supctl, args...) }),
				p.bwrapTrue(), p.slirpedTrue(false), p.slirpedTrue(true), p.runcTrue(),
			}
			if srtPrefix != "" {
				contenders = append(contenders, p.srtTrue(srtPrefix))
			}
			return contenders
		},
	}
}

// lifeCycle has the steps of one sandbox after another. It calls as root, whose
// client alone has no relay in its way. The workload is still unprivileged.
type lifeCycle struct {
	t    testing.TB
	api  *client.Client
	spec *cordonv1.Spec
	box  *client.Sandbox
}

func lifeCycleOn(t testing.TB, s *harness.Supervisor) *lifeCycle {
	return &lifeCycle{t: t, api: s.As(harness.Root).Client(), spec: usualSpec()}
}

func (l *lifeCycle) launch() (err error) {
	l.box, err = l.api.Launch(l.t.Context(), l.spec)
	return err
}

func (l *lifeCycle) exec() error { return l.box.Command(l.t.Context(), "true").Run() }

func (l *lifeCycle) teardown() error {
	_, err := l.box.Teardown(l.t.Context())
	return err
}

// inTurn stops at the first step that fails.
func inTurn(steps ...func() error) func() error {
	return func() error {
		for _, step := range steps {
			if err := step(); err != nil {
				return err
			}
		}
		return nil
	}
}

func launchAndExec(t testing.TB, name string, s *harness.Supervisor) contender {
	l := lifeCycleOn(t, s)
	return contender{name: name, run: inTurn(l.launch, l.exec), after: l.teardown}
}
