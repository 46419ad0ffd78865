package cli

import (
	"io"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func (a *app) updatePolicy(cmd *cobra.Command, id string, change *cordonv1.UpdatePolicyRequest) error {
	resp, err := a.client.Sandbox(id).UpdatePolicy(cmd.Context(), change)
	a.sayAll(resp.GetNotices())
	return err
}

func (a *app) allowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "allow ID [RULE...] [flags]",
		Short: "Let a running sandbox reach more hosts",
		Long:  "Allow adds rules to a running sandbox, all of them or none. The sandbox must\nhave been launched with a network.",
		Example: `  supctl allow dev index.example files.example
  supctl allow dev '*.github.com:443' --for 10m
  supctl allow dev mirror.corp.example --private 10.20.0.0/16`,
		Args: operands("ID", "[RULE...]"),
	}
	change := &cordonv1.UpdatePolicyRequest{}
	var duration time.Duration
	cmd.Flags().Var(setDuration(&duration), "for", "revoke the rules after `DURATION`")
	cmd.Flags().Var(appendString(&change.AllowPrivate), "private", "let allowed names lead to the private addresses in `CIDR`, for the sandbox's life; repeatable")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		change.Allow = args[1:]
		switch {
		case len(change.Allow)+len(change.AllowPrivate) == 0:
			return usagef("missing RULE")
		case duration > 0 && len(change.AllowPrivate) > 0:
			return usagef("--for cannot limit --private, which lasts for the sandbox's life; grant them apart")
		case duration > 0:
			change.Duration = durationpb.New(duration)
		}
		return a.updatePolicy(cmd, args[0], change)
	}
	return cmd
}

func (a *app) denyCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "deny ID RULE...",
		Short:   "Refuse hosts for the rest of a sandbox's life",
		Long:    "Deny adds rules that win over any allow rule, and cuts the connections that they\nforbid. They cannot be taken back.",
		Example: "  supctl deny dev gist.github.com",
		Args:    operands("ID", "RULE..."),
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.updatePolicy(cmd, args[0], &cordonv1.UpdatePolicyRequest{Deny: args[1:]})
		},
	}
}

func (a *app) revokeCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "revoke ID RULE...",
		Short:   "Take allow rules away from a running sandbox",
		Long:    "Revoke removes allow rules. When it returns, their connections have been cut.",
		Example: "  supctl revoke dev index.example",
		Args:    operands("ID", "RULE..."),
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.updatePolicy(cmd, args[0], &cordonv1.UpdatePolicyRequest{Revoke: args[1:]})
		},
	}
}

func (a *app) approveCommand() *cobra.Command {
	return a.answerCommand(true, &cobra.Command{
		Use:     "approve ID HOST[:PORT] [flags]",
		Short:   "Let through the connections that --ask holds",
		Long:    "Approve lets the held connections to a host through. `supctl inspect` lists them.",
		Example: "  supctl approve dev index.example\n  supctl approve dev index.example:443 --always",
	})
}

func (a *app) rejectCommand() *cobra.Command {
	return a.answerCommand(false, &cobra.Command{
		Use:     "reject ID HOST[:PORT] [flags]",
		Short:   "Refuse the connections that --ask holds",
		Long:    "Reject refuses the held connections to a host. `supctl inspect` lists them.",
		Example: "  supctl reject dev telemetry.example.com --always",
	})
}

func (a *app) answerCommand(approve bool, cmd *cobra.Command) *cobra.Command {
	answer := &cordonv1.AnswerAskRequest{Approve: approve}
	cmd.Args = operands("ID", "HOST")
	cmd.Flags().BoolVar(&answer.Always, "always", false, "give the same answer for the rest of the sandbox's life")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		answer.Host = strings.Trim(args[1], "[]")
		if host, portText, err := net.SplitHostPort(args[1]); err == nil {
			port, err := parsePort(portText)
			if err != nil {
				return usageError{err}
			}
			answer.Host, answer.Port = host, uint32(port)
		}
		return a.client.Sandbox(args[0]).AnswerAsk(cmd.Context(), answer)
	}
	return cmd
}

func (a *app) suggestCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "suggest ID [flags]",
		Short: "Print the smallest allowlist that covers what a sandbox tried to reach",
		Long: `Suggest prints a spec file that allows what a sandbox reached or was refused.
It works on an ended sandbox for as long as ` + "`supctl ls --all`" + ` lists it.
The workload chose these hosts: read the list before you use it.`,
		Example: `  supctl run --name trial --network public --workspace . -- npm ci
  supctl suggest trial >sandbox.yaml
  supctl run -f sandbox.yaml --workspace . -- npm ci`,
		Args: operands("ID"),
	}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		resp, err := a.client.Sandbox(args[0]).SuggestPolicy(cmd.Context())
		if err != nil {
			return err
		}
		a.sayAll(resp.GetNotices())
		if *asJSON {
			return writeJSON(a.stdout, &cordonv1.Spec{Network: resp.GetNetwork()})
		}
		_, err = io.WriteString(a.stdout, suggestedSpec(resp.GetNetwork()))
		return err
	}
	return cmd
}

// suggestedSpec quotes every rule, since YAML gives * and [ a meaning.
func suggestedSpec(network *cordonv1.Network) string {
	var b strings.Builder
	list := func(key string, items []string) {
		b.WriteString("  " + key + ":" + choose(len(items) == 0, " []\n", "\n"))
		for _, item := range items {
			b.WriteString("    - " + strconv.QuoteToASCII(item) + "\n")
		}
	}
	b.WriteString("network:\n")
	list("allow", network.GetAllow())
	if private := network.GetAllowPrivate(); len(private) > 0 {
		list("allow_private", private)
	}
	return b.String()
}
