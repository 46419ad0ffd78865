package e2e

import (
	"slices"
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
		"exec":    "supctl exec $ID -- true",
		"attach":  "supctl attach $ID $(supctl exec $FULL -d -- true)",
		"wait":    "supctl wait $ID $(supctl exec $FULL -d -- true)",
		"kill":    "supctl kill $ID $(supctl exec $FULL -d -- sleep 600)",
		"top":     "supctl top $ID --interval 100ms",
		"allow":   "supctl allow $ID b.test",
		"deny":    "supctl deny $ID b.test",
		"revoke":  "supctl revoke $ID a.test",
		"approve": ask + "supctl approve $ID b.test",
		"reject":  ask + "supctl reject $ID b.test",
		"cp":      "supctl cp w/a $ID:copy",
		"discard": "supctl exec $FULL -- touch x; supctl teardown $FULL; supctl discard $ID",
		// It never ends by itself, but prints its address once it has found the sandbox.
		"forward":     `coproc supctl forward $ID 0:80; read -r <&$COPROC; kill $COPROC_PID`,
		"git discard": "supctl teardown $FULL; supctl git discard $ID",
	}
	for _, command := range append(commandsWithID(cli.Commands()), "cp") {
		t.Run(command, func(t *testing.T) {
			script, special := scripts[command]
			if !special {
				script = "supctl " + command + " $ID"
			}
			name := strings.ReplaceAll(command, " ", "-")
			flags := []string{"--name", name, "--workspace", "w", "--allow", "a.test", "--ask"}
			if slices.Contains([]string{"diff", "apply", "discard"}, command) {
				flags = append(flags, "--cow")
			} else if strings.HasPrefix(command, "git ") {
				flags = append(flags, "--git", "private")
			}
			user := g.T(t)
			for ref, works := range map[string]bool{name: true, "${FULL:0:8}": true, "nobody": false} {
				box := user.Launch(flags...)
				if r := user.Env("FULL=" + box.ID).Script("ID=" + ref + "; " + script); (r.Code == 0) != works {
					t.Errorf("with %s: %s", ref, r)
				}
				box.Teardown()
				if slices.Contains(flags, "--cow") {
					// Or the name would come to mean two change sets.
					user.Supctl("discard", box.ID).OK()
				}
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
