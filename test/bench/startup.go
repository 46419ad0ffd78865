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

// launchAndExec calls as root, whose client alone has no relay in its way. The
// workload is still unprivileged.
func launchAndExec(t testing.TB, name string, s *harness.Supervisor) contender {
	api, spec := s.As(harness.Root).Client(), usualSpec()
	var box *client.Sandbox
	return contender{
		name: name,
		run: func() (err error) {
			if box, err = api.Launch(t.Context(), spec); err != nil {
				return err
			}
			return box.Command(t.Context(), "true").Run()
		},
		after: func() error {
			_, err := box.Teardown(t.Context())
			return err
		},
	}
}
