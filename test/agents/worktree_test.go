//go:build agents

package agents

import (
	"strings"
	"testing"

	"github.com/cordon/cordon/test/model"
)

func TestClaudesOwnWorktreeWorksOnTheHostAndInTheNextRun(t *testing.T) {
	t.Parallel()
	d := newDesk(t)
	d.model.Answer = func(body string) model.Reply {
		if strings.Contains(body, "commit -qam") {
			return model.Reply{Text: "Done."}
		}
		return model.Reply{Shell: "echo more >> result && git commit -qam fix"}
	}
	host := d.In(d.repository())
	for range 2 {
		host.Run("--profile", "claude-code", "--workspace", ".", "--", "claude", "--worktree", "fix", "-p", "fix the tests").
			WantCode(0).WantOutHas("Done.").WantErr("worktree-fix").WantNowhere("refs/cordon")
	}
	host.Script("cd .claude/worktrees/fix && git status --porcelain --branch && git log --format=%s").WantOut("## worktree-fix\nfix\nfix\nfirst\n")
}
