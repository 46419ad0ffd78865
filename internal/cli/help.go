package cli

import (
	"context"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
)

// Commands returns supctl's tree of commands, for documentation.
func Commands() *cobra.Command {
	return rootCommand(&session.Session{Stdout: io.Discard, Stderr: io.Discard})
}

// addHelp gives examples to the commands that cobra generates, and adds shell completion
// of sandbox ids to the others.
func addHelp(sess *session.Session, root *cobra.Command) {
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "help":
			cmd.Example = "  supctl help git export"
		case "completion":
			cmd.Example = "  source <(supctl completion bash)"
			for _, shell := range cmd.Commands() {
				shell.Example = "  supctl completion " + shell.Name() + " > supctl." + shell.Name()
			}
		default:
			completeSandboxes(sess, cmd)
		}
	}
}

// completeSandboxes adds completion of ids and names to each command whose usage line
// starts with ID.
func completeSandboxes(sess *session.Session, cmd *cobra.Command) {
	for _, sub := range cmd.Commands() {
		completeSandboxes(sess, sub)
	}
	_, operand, _ := strings.Cut(cmd.Use, " ")
	operand, _, _ = strings.Cut(operand, " ")
	if strings.Trim(operand, "[.]") != "ID" || cmd.ValidArgsFunction != nil {
		return
	}
	cmd.ValidArgsFunction = func(cmd *cobra.Command, given []string, _ string) ([]string, cobra.ShellCompDirective) {
		if len(given) > 0 && !strings.Contains(operand, "...") {
			return nil, cobra.ShellCompDirectiveDefault
		}
		refs := slices.DeleteFunc(liveSandboxes(cmd.Context(), sess), func(ref string) bool { return slices.Contains(given, ref) })
		return refs, cobra.ShellCompDirectiveNoFileComp
	}
}

// liveSandboxes returns the names and ids of the live sandboxes, or none if the supervisor
// does not answer.
func liveSandboxes(ctx context.Context, sess *session.Session) (refs []string) {
	sess.AskForCompletion(ctx, func(ctx context.Context, c *client.Client) {
		records, _ := c.List(ctx, nil)
		for _, record := range records {
			refs = output.AppendNew(refs, record.GetName(), record.GetId())
		}
	})
	return refs
}
