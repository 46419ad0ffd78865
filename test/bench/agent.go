package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// promptText is what Claude Code shows beneath its prompt.
const promptText = "cycle)"

// instantAgent stands in for Claude Code. It shows its prompt at once, so all the time before that is Cordon's.
const instantAgent = "#!/bin/sh\necho '" + promptText + "'; read line\n"

// agentStart times an agent on a terminal until it shows its prompt. The real Claude Code is included
// if make test-agents has installed it.
func agentStart() measurement {
	return measurement{
		name: "agent-start", about: "from the command to an agent's first prompt, in a repository of 10,000 files that uses npm", rounds: 30,
		rest: 300 * time.Millisecond,
		prepare: func(t testing.TB) []contender {
			s := harness.Start(t, harness.Flags("--log-level", "debug"))
			t.Cleanup(func() { printSteps(s.Log()) })
			testenv.RequireTool(t, "npm")
			dir := s.TempDir(harness.File{Name: "web/package.json", Content: "{}"})
			for i := range 10_000 {
				harness.WriteFile(t, s.User, fmt.Sprintf("%s/src/package%03d/file%05d.js", dir, i/50, i), fmt.Sprintln(i))
			}
			s.In(dir).Script("git init -q && git add . && git -c user.name=A -c user.email=a@a.test commit -qm first").OK()

			home := agentHome(t, s, dir)
			harness.WriteFile(t, s.User, home+"/instant/claude", instantAgent)
			both := func(name, bin string) []contender {
				user := s.AtHome(home, bin).In(dir).Env("TERM=xterm-256color", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1")
				return []contender{
					untilPrompt(name+", bare", func() *exec.Cmd { return user.Command(home + "/" + bin + "/claude") }),
					untilPrompt(name+", supctl claude", func() *exec.Cmd { return user.Command(harness.Binary(t, "supctl"), "claude") }),
				}
			}
			contenders := both("a script", "instant")
			if claude := harness.Checkout(t, ".cache/agents/node_modules/@anthropic-ai/claude-code/bin/claude.exe"); harness.Exists(claude) {
				harness.Bind(t, s.User, claude, home+"/real/claude")
				contenders = append(contenders, both("Claude Code", "real")...)
			}
			unix.Sync()
			return contenders
		},
	}
}

// agentHome returns the home of a user who has logged in to Claude Code, has used it in dir, and has 20 skills.
func agentHome(t testing.TB, s *harness.Supervisor, dir string) string {
	home := s.TempDir(
		harness.File{Name: ".npmrc", Content: "registry=http://a.test/\n"},
		harness.File{Name: ".claude/settings.json", Content: `{"permissions": {"defaultMode": "acceptEdits"}}`},
		harness.File{Name: ".claude/.credentials.json", Content: `{"claudeAiOauth": {"accessToken": "made-up-access", "refreshToken": "made-up-refresh",
			"expiresAt": 4102444800000, "scopes": ["user:inference"], "subscriptionType": "max"}}`},
		harness.File{Name: ".claude.json", Content: fmt.Sprintf(
			`{"hasCompletedOnboarding": true, "hasSeenAutoDefaultNudge": true, "projects": {%q: {"hasTrustDialogAccepted": true}}}`, dir)},
	)
	for i := range 20 {
		harness.WriteFile(t, s.User, fmt.Sprintf("%s/.claude/skills/s%d/SKILL.md", home, i), fmt.Sprintf("---\nname: s%d\ndescription: A skill\n---\n", i))
	}
	return home
}

// untilPrompt is a contender that starts a command on a terminal, and waits for promptText. Ending it is not timed.
func untilPrompt(name string, command func() *exec.Cmd) contender {
	var cmd *exec.Cmd
	var terminal *os.File
	run := func() (err error) {
		cmd = command()
		cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr.Setctty = nil, nil, nil, true
		if terminal, err = pty.StartWithAttrs(cmd, &pty.Winsize{Cols: 120, Rows: 40}, cmd.SysProcAttr); err != nil {
			return err
		}
		stuck := time.AfterFunc(testenv.Patience, func() { _ = cmd.Process.Kill() })
		defer stuck.Stop()
		var screen []byte
		for buffer := make([]byte, 1<<16); !bytes.Contains(screen, []byte(promptText)); {
			n, err := terminal.Read(buffer)
			if screen = append(screen, buffer[:n]...); err != nil {
				return fmt.Errorf("no prompt: %w\n%q", err, screen)
			}
		}
		return nil
	}
	after := func() error {
		err := cmd.Process.Signal(syscall.SIGTERM)
		_, _ = io.Copy(io.Discard, terminal) // It ends with an error once the command has gone.
		_ = cmd.Wait()
		return errors.Join(err, terminal.Close())
	}
	return contender{name: name, run: run, after: after}
}
