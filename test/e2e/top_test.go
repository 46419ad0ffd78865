package e2e

import (
	"encoding/json"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestTopShowsUseTrafficAndRefusalsOfTheCallersOwnSandboxes(t *testing.T) {
	harness.NativeOnly(t, harness.OwnUse)
	s := harness.Start(t)
	idle := s.Launch("--label", "kind=idle")
	busy := s.Launch("--name", "busy", "--allow", "a.test", "--memory", "256MiB")
	s.As(harness.Bob).Launch("--name", "bobs")
	busy.Sh("curl -sSo /dev/null http://a.test/mb/3; curl -s http://192.0.2.11:81/; true").OK()
	busy.Sh("while :; do :; done", "--detach").OK()

	text := s.Supctl("top", "--interval", "300ms").WantNowhere("bobs").WantNowhere("\x1b").OK()
	for _, pattern := range []string{
		`sandboxes: 2 `,
		`REFUSED\nbusy +41001 +running +[1-9]\d*% +[\d.]+[KM]iB/256MiB +1 +0B +0B +1\n` + idle.ID[:8] + ` +41001 +running +0% `,
		`\nbusy +0B +0B +[\d.]+K?i?B +3\.\dMiB +a\.test\n`,
		`\nbusy +1 +not.allowed +192\.0\.2\.11:81$`,
	} {
		if !regexp.MustCompile(pattern).MatchString(text) {
			t.Errorf("no %s in:\n%s", pattern, text)
		}
	}
	s.As(harness.Root).Supctl("top", "--interval", "100ms").WantOutHas("busy", "bobs")
	s.Supctl("top", "--interval", "100ms", "--label", "kind=idle").WantOutHas(idle.ID[:8]).WantNowhere("busy")
	s.Supctl("top", "bobs").WantCode(125).WantErr("no sandbox")
	s.Supctl("top", "--interval", "1ms").WantCode(125).WantErr("at least")

	lines := strings.Split(s.Supctl("top", "busy", "--interval", "300ms", "-n", "2", "-o", "json").OK(), "\n")
	var sample struct {
		Sandboxes []struct {
			Sandbox    struct{ ID string }
			CPUPercent float64
			Rates      []struct{ Host string }
		}
	}
	harness.Check(t, json.Unmarshal([]byte(lines[0]), &sample))
	if got := sample.Sandboxes; len(lines) != 2 || len(got) != 1 || got[0].Sandbox.ID != busy.ID || got[0].CPUPercent <= 0 || got[0].Rates[0].Host != "a.test" {
		t.Errorf("the samples are %q", lines)
	}
}

func TestTopOnATerminalFollowsChangesAndPutsTheTerminalBack(t *testing.T) {
	s := harness.Start(t)
	for name, leave := range map[string]func(*userTerminal){
		"key":    func(u *userTerminal) { _, _ = u.master.WriteString("q") },
		"signal": func(u *userTerminal) { u.Signal(syscall.SIGTERM) },
	} {
		u := supctlOnTerminal(t, s.Caller, "top", "--interval", "100ms")
		u.expect("sandboxes: 0")
		box := s.Launch("--name", name)
		u.expect(name)
		box.Teardown()
		u.expect("sandboxes: 0")
		s.Stop()
		u.expect("cannot reach")
		s.Restart()
		u.expect("sandboxes: 0")
		leave(u)
		u.Wait().WantCode(0)
		u.expect("\x1b[?1049l")
		if u.modes() != u.original {
			t.Errorf("%s: the terminal's modes were not restored", name)
		}
	}
}
