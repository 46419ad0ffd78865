package run

import (
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/cli/hotkey"
)

// addMenu puts the hot key's menu between the terminal and cmd. The caller closes the result.
func (j *job) addMenu(sandbox *client.Sandbox, cmd *client.Cmd) *hotkey.Filter {
	config := hotkey.Config{
		Session: j.Session, Console: j.console, Key: j.flags.hotKey, Sandbox: sandbox,
		Spec: j.plan.Spec, Remember: j.plan.Remember, Repaint: j.relay.repaintSoon,
	}
	if runner := j.flags.runner; runner != nil {
		config.Detach = runner.Detach
		config.Suspend = func() {
			j.relay.send(unix.SIGSTOP)
			runner.Suspend()
			j.relay.send(unix.SIGCONT)
		}
		// The command leads its session, so it cannot suspend itself: it would hand the terminal
		// back and wait for ever. A shell needs the key for its own jobs.
		config.TakesCtrlZ = !isShell(j.plan.Argv[0])
		j.Sayf("%s opens the menu, to allow a host or to detach", j.flags.hotKey)
		runner.Started(sandbox.ID(), j.relay.repaintSoon)
	}
	filter := hotkey.New(j.ctx, config)
	cmd.Stdin, cmd.Stdout = filter, outputWriter{filter}
	return filter
}

func isShell(program string) bool {
	return slices.Contains([]string{"sh", "ash", "bash", "dash", "ksh", "mksh", "zsh", "fish", "csh", "tcsh", "nu", "elvish", "xonsh"}, filepath.Base(program))
}
