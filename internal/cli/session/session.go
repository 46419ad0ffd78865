// Package session holds what all of supctl's commands share: the streams, the connection
// to the supervisor, and launching with progress shown. It runs with the user's rights.
//
// Stdout carries only what a command was asked to produce. Supctl's own messages go to
// stderr, and are escaped, since some of their text comes from workloads.
package session

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/terminal"
)

// Session is the state of one invocation of supctl.
type Session struct {
	Stdin          *os.File
	Stdout, Stderr io.Writer
	// Socket is the value of --socket, or "".
	Socket string
	// Client is nil until the command line has been parsed.
	Client *client.Client
	// Said, unless nil, gets a copy of each message.
	Said func(line string)
}

// Sayf writes one escaped message to stderr. A failure is ignored, since there is nowhere
// to report it.
func (s *Session) Sayf(format string, args ...any) {
	line := output.Escape(fmt.Sprintf(format, args...))
	if s.Said != nil {
		s.Said(line)
	}
	_, _ = io.WriteString(s.Stderr, "supctl: "+line+"\n")
}

// SayAll writes each line as Sayf does.
func (s *Session) SayAll(lines []string) {
	for _, line := range lines {
		s.Sayf("%s", line)
	}
}

// Supctl returns the start of a command line that reaches the same supervisor, for use in
// advice.
func (s *Session) Supctl() string {
	if s.Socket == "" {
		return "supctl"
	}
	return "supctl --socket " + output.ShellQuote(s.Socket)
}

// TerminalSize returns the size of the user's terminal, or zero if there is none.
func (s *Session) TerminalSize() *cordonv1.TerminalSize {
	return terminal.Size(s.Stdout, s.Stdin, s.Stderr)
}

// completionTimeout keeps a supervisor that does not answer from hanging a shell.
const completionTimeout = time.Second

// AskForCompletion calls ask with a client of its own and a short timeout, for shell
// completion.
func (s *Session) AskForCompletion(ctx context.Context, ask func(context.Context, *client.Client)) {
	// s.Client was made before the --socket on the line being completed was read.
	c, err := client.New(s.Socket)
	if err != nil {
		return
	}
	defer c.Close()
	ctx, cancel := context.WithTimeout(ctx, completionTimeout)
	defer cancel()
	ask(ctx, c)
}

// Println writes one escaped line to stdout.
func (s *Session) Println(text string) error {
	_, err := io.WriteString(s.Stdout, output.Escape(text)+"\n")
	return err
}

// ForEach makes cmd call do for each sandbox that its arguments name. It reports a failure
// and goes on to the next.
func (s *Session) ForEach(cmd *cobra.Command, do func(*client.Sandbox, context.Context) error) *cobra.Command {
	cmd.Args = cmdline.Operands("ID...")
	cmd.RunE = func(cmd *cobra.Command, ids []string) (exit error) {
		for _, id := range ids {
			if err := do(s.Client.Sandbox(id), cmd.Context()); err != nil {
				s.Sayf("%v", err)
				exit = cmdline.ExitStatus(cmdline.ExitFailure)
			}
		}
		return exit
	}
	return cmd
}
