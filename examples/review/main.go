// Review has several agents judge one workspace, each in a sandbox of its own,
// and approves only if every one of them does.
//
//	echo 'Is the last commit safe to merge?' | review -workspace .
//
// It exits with 0 to approve, 1 to reject, and 2 when a person must decide.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"
)

// agent is a profile, and a command that reads its prompt from stdin.
type agent struct{ profile, command string }

func defaultAgents() []agent {
	return []agent{{"claude-code", "claude -p"}, {"codex", "codex exec --skip-git-repo-check -"}, {"gemini", "gemini"}}
}

type options struct {
	workspace string
	timeout   time.Duration
	agents    []agent
}

func main() {
	decision, why := review(context.Background(), os.Args[1:], os.Stdin, os.Stderr)
	fmt.Printf("%s: %s\n", decision, why)
	os.Exit(decision.exitCode())
}

func review(ctx context.Context, args []string, stdin io.Reader, log io.Writer) (verdict, string) {
	o, err := parseOptions(args)
	if err != nil {
		return escalate, err.Error()
	}
	prompt, err := io.ReadAll(stdin)
	if err != nil || strings.TrimSpace(string(prompt)) == "" {
		return escalate, "no prompt could be read from stdin"
	}
	// Only now, or an interrupt could not end the wait for the prompt.
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	answers := make([]answer, len(o.agents))
	var running sync.WaitGroup
	for i, a := range o.agents {
		running.Go(func() { answers[i] = o.ask(ctx, a, string(prompt)+instructions) })
	}
	running.Wait()
	for _, a := range answers {
		_, _ = fmt.Fprintf(log, "--- %s\n%s\n", a.agent, printable(a.text))
		if a.err != nil {
			_, _ = fmt.Fprintln(log, printable(a.stderr))
		}
	}
	return decide(answers)
}

func parseOptions(args []string) (o options, err error) {
	flags := flag.NewFlagSet("review", flag.ContinueOnError)
	flags.StringVar(&o.workspace, "workspace", ".", "the `DIR` that the agents may read")
	flags.DurationVar(&o.timeout, "timeout", 10*time.Minute, "how long each agent has")
	flags.Func("agent", "`PROFILE=COMMAND`, a shell command that reads the prompt; repeatable (default: claude-code, codex and gemini)", func(value string) error {
		profile, command, _ := strings.Cut(value, "=")
		if profile == "" || command == "" {
			return errors.New("want PROFILE=COMMAND")
		}
		o.agents = append(o.agents, agent{profile, command})
		return nil
	})
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	if flags.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q; the prompt goes on stdin", flags.Arg(0))
	}
	if o.timeout <= 0 {
		return o, errors.New("-timeout must be above 0")
	}
	if o.agents == nil {
		o.agents = defaultAgents()
	}
	return o, nil
}

func (o options) ask(ctx context.Context, a agent, prompt string) answer {
	// The sandbox's timeout ends the agent. This one is for a launch that hangs.
	const grace, timedOut = time.Minute, 124
	ctx, cancel := context.WithTimeout(ctx, o.timeout+grace)
	defer cancel()
	// Killing supctl ends its sandbox.
	cmd := exec.CommandContext(ctx, "supctl", "run", "--profile", a.profile, "--workspace", o.workspace+":ro", "--git", "readonly",
		"--timeout", o.timeout.String(), "--", "sh", "-c", a.command)
	var stdout, stderr bounded
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(prompt), &stdout, &stderr
	err := cmd.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == timedOut {
		err = fmt.Errorf("no end after %v", o.timeout)
	}
	return answer{agent: a.profile, text: string(stdout), stderr: string(stderr), err: err}
}

// bounded is output that fails its command if there is too much of it.
type bounded []byte

func (b *bounded) Write(p []byte) (int, error) {
	const limit = 16 << 20
	if len(*b)+len(p) > limit {
		return 0, errors.New("too much output")
	}
	*b = append(*b, p...)
	return len(p), nil
}
