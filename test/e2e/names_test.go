package e2e

import (
	"cmp"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/cli"
	"github.com/cordon/cordon/test/harness"
)

// commandsWithID returns those whose usage line begins with an ID, such as "git export".
func commandsWithID(cmd *cobra.Command) (paths []string) {
	if words := strings.Fields(cmd.Use); len(words) > 1 && strings.Trim(words[1], "[.]") == "ID" {
		paths = append(paths, strings.TrimPrefix(cmd.CommandPath(), "supctl "))
	}
	for _, sub := range cmd.Commands() {
		paths = append(paths, commandsWithID(sub)...)
	}
	return paths
}

// A command that is added without an entry here is tried with the ID alone.
func TestNamesAndPrefixesWorkWhereverAnIDDoes(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, "repo w")
	const ask = `supctl exec $FULL -d -- curl http://b.test/; until supctl events $FULL | grep asked; do :; done; `
	scripts := map[string]string{
		"exec":          "supctl exec $ID -- true",
		"attach":        "supctl attach $ID $(supctl exec $FULL -d -- true)",
		"wait":          "supctl wait $ID $(supctl exec $FULL -d -- true)",
		"kill":          "supctl kill $ID $(supctl exec $FULL -d -- sleep 600)",
		"top":           "supctl top $ID --interval 100ms",
		"allow":         "supctl allow $ID b.test",
		"deny":          "supctl deny $ID b.test",
		"revoke":        "supctl revoke $ID a.test",
		"approve":       ask + "supctl approve $ID b.test",
		"reject":        ask + "supctl reject $ID b.test",
		"rotate":        "supctl rotate $ID api --env KEY",
		"cp":            "supctl cp w/a $ID:copy",
		"snapshot save": "supctl snapshot save $ID s$FULL",
		"start":         "supctl stop $FULL; supctl start $ID",
		"discard":       "supctl exec $FULL -- touch x || true; supctl teardown $FULL; supctl discard $ID",
		// It never ends by itself, but prints its address once it has found the sandbox.
		"forward":     `coproc supctl forward $ID 0:80; read -r <&$COPROC; kill $COPROC_PID`,
		"git discard": "supctl teardown $FULL; supctl git discard $ID",
	}
	cow, git := []string{"--workspace", "w", "--cow"}, []string{"--workspace", "w", "--git", "private"}
	keep := []string{"--keep", "--disk", "8MiB"}
	specs := map[string][]string{
		"stop": keep, "start": keep, "fork": keep, "snapshot save": keep,
		"diff": cow, "apply": cow, "discard": cow, "git export": git, "git discard": git,
		"approve": {"--ask"}, "reject": {"--ask"}, "rotate": {"--route", "name=api,url=https://a.test,env=KEY"},
	}
	for _, command := range append(commandsWithID(cli.Commands()), "cp") {
		if command == "git ls" || command == "git prune" {
			continue // They read ids from a repository's refs, which outlast every record of a sandbox.
		}
		t.Run(command, func(t *testing.T) {
			name, script := strings.ReplaceAll(command, " ", "-"), cmp.Or(scripts[command], "supctl "+command+" $ID")
			user := g.T(t).Env("KEY=0123456789abcdef")
			for _, ref := range []string{name, "${FULL:0:8}"} {
				box := user.Launch(append([]string{"--name", name, "--allow", "a.test"}, specs[command]...)...)
				with := user.Env("FULL=" + box.ID)
				with.Script("ID=" + ref + "; " + script).OK()
				if ref != name {
					// The command does look the sandbox up.
					if r := with.Script("ID=nobody; " + script); r.Code == 0 || !strings.Contains(r.Stdout+r.Stderr, "nobody") {
						t.Errorf("with an unknown name: %s", r)
					}
				}
				box.Teardown()
			}
		})
	}
}

func TestShellsCompleteTheCallersOwnSandboxes(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--name", "dev")
	s.As(harness.Bob).Launch("--name", "bobs")
	s.Supctl("__complete", "git", "export", "").WantOutHas("dev\n", box.ID).WantNowhere("bobs")
	s.Env("CORDON_SOCKET=/none").Supctl("__complete", "--socket", s.Socket, "teardown", "dev", "").WantOutHas(box.ID).WantNowhere("dev\n")
	s.Supctl("__complete", "allow", "dev", "").WantNowhere(box.ID)
}

func TestNamesAndPrefixesFindWhatAKilledSupervisorKept(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, "repo w")
	var ids []string
	for _, name := range []string{"first", "second"} {
		box := g.launch("--name", name, "--git", "private", "--cow")
		box.Sh(gitCommit).OK()
		ids = append(ids, box.ID)
	}
	s.PowerOff()
	s.Restart()
	for _, ref := range []string{"first", ids[1][:8]} {
		g.Supctl("diff", ref).WantOutHas("new")
		g.export(ref).WantOutHas("refs/cordon/")
	}
}
