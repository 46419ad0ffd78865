package cli

import (
	"context"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
)

// completionPatience keeps a supervisor that does not answer from hanging a shell.
const completionPatience = time.Second

// Commands returns supctl's tree of commands, for documentation.
func Commands() *cobra.Command {
	return (&app{stdout: io.Discard, stderr: io.Discard}).rootCommand()
}

// addHelp gives examples to the commands that cobra makes, and completes sandboxes.
func (a *app) addHelp(root *cobra.Command) {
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
			a.completeSandboxes(cmd)
		}
	}
}

// completeSandboxes goes by the usage line, so that no command can be forgotten.
func (a *app) completeSandboxes(cmd *cobra.Command) {
	for _, sub := range cmd.Commands() {
		a.completeSandboxes(sub)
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
		refs := slices.DeleteFunc(a.liveSandboxes(cmd.Context()), func(ref string) bool { return slices.Contains(given, ref) })
		return refs, cobra.ShellCompDirectiveNoFileComp
	}
}

// liveSandboxes returns their names and ids, or none if there is no answer.
func (a *app) liveSandboxes(ctx context.Context) (refs []string) {
	a.askForCompletion(ctx, func(ctx context.Context, c *client.Client) {
		records, _ := c.List(ctx, nil)
		for _, record := range records {
			refs = appendNew(refs, record.GetName(), record.GetId())
		}
	})
	return refs
}

func (a *app) askForCompletion(ctx context.Context, ask func(context.Context, *client.Client)) {
	// a.client was made before the --socket on the line being completed was read.
	c, err := client.New(a.socket)
	if err != nil {
		return
	}
	defer c.Close()
	ctx, cancel := context.WithTimeout(ctx, completionPatience)
	defer cancel()
	ask(ctx, c)
}
