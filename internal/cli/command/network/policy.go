// Package network has the supctl commands for a running sandbox's network: its rules, held
// connections, counters and events, the secrets of its routes, and forwarding ports into
// it. It runs with the user's rights.
package network

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/project"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
	"github.com/cordon/cordon/internal/model/policy"
)

// AllowCommand returns `supctl allow`.
func AllowCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "allow ID [RULE...] [flags]",
		Short: "Let a running sandbox reach more hosts",
		Long:  "Allow adds rules to a running sandbox, all of them or none. The sandbox must\nhave been launched with a network.",
		Example: `  supctl allow dev index.example files.example
  supctl allow dev '*.github.com:443' --for 10m
  supctl allow dev docs.example --save
  supctl allow dev mirror.corp.example --private 10.20.0.0/16
  supctl allow dev --secret env=GH_TOKEN,host=api.github.com`,
		Args: cmdline.Operands("ID", "[RULE...]"),
	}
	change := &cordonv1.UpdatePolicyRequest{}
	var duration time.Duration
	cmd.Flags().Var(cmdline.SetDuration(&duration), "for", "revoke the rules after `DURATION`")
	cmd.Flags().Var(cmdline.AppendString(&change.AllowPrivate), "private", "let allowed names lead to the private addresses in `CIDR`, for the sandbox's life; repeatable")
	cmd.Flags().Var(cmdline.AppendString(&change.GitPush), "git-push", specflag.GitPushUsage)
	save := cmd.Flags().Bool("save", false, "also allow the rules in later runs of agents in the sandbox's project")
	var secrets []string
	cmd.Flags().Var(cmdline.AppendString(&secrets), "secret", specflag.SecretUsage)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		change.Allow = args[1:]
		for _, text := range secrets {
			if change.Secrets, err = specflag.AddSecret(change.Secrets, text); err != nil {
				return cmdline.Usagef("--secret: %w", err)
			}
		}
		if change.Secrets, err = client.ResolveHostSecrets(change.Secrets); err != nil {
			return err
		}
		switch {
		case len(change.Allow)+len(change.AllowPrivate)+len(secrets)+len(change.GitPush) == 0:
			return cmdline.Usagef("missing RULE")
		case *save && (duration > 0 || len(change.AllowPrivate)+len(secrets)+len(change.GitPush) > 0):
			return cmdline.Usagef("--save takes rules alone, with no other flag")
		case *save:
			return allowAndSave(cmd.Context(), sess, args[0], change)
		case duration > 0 && len(change.GitPush) > 0:
			return cmdline.Usagef("--for cannot limit --git-push, which lasts for the sandbox's life; grant them apart")
		case duration > 0 && len(change.AllowPrivate) > 0:
			return cmdline.Usagef("--for cannot limit --private, which lasts for the sandbox's life; grant them apart")
		case duration > 0:
			change.Duration = durationpb.New(duration)
		}
		return sess.UpdatePolicy(cmd.Context(), args[0], change)
	}
	return cmd
}

// allowAndSave applies a change unless the sandbox has ended, and then adds its rules to the settings of the sandbox's project.
func allowAndSave(ctx context.Context, sess *session.Session, id string, change *cordonv1.UpdatePolicyRequest) error {
	record, err := sess.Client.Sandbox(id).Get(ctx)
	if err != nil {
		return err
	}
	root := record.GetSpec().GetLabels()[project.Label]
	if root == "" || int(record.GetOwnerUid()) != os.Getuid() {
		return fmt.Errorf("--save: sandbox %s is not an agent of yours, so it has no project; leave --save out", id)
	}
	for _, rule := range change.GetAllow() {
		if _, _, err := policy.Parse(rule); err != nil {
			return err
		}
	}
	running := record.GetEndTime() == nil
	if running {
		if err := sess.UpdatePolicy(ctx, id, change); err != nil {
			return err
		}
	}
	for _, rule := range change.GetAllow() {
		if err := (project.Project{Root: root}).Allow(rule); err != nil {
			return fmt.Errorf("%s %swas not saved: %w", rule, output.Choose(running, "is allowed for this run, but ", ""), err)
		}
	}
	sess.Sayf("saved for agents in %s", root)
	return nil
}

// DenyCommand returns `supctl deny`.
func DenyCommand(sess *session.Session) *cobra.Command {
	return &cobra.Command{
		Use:     "deny ID RULE...",
		Short:   "Refuse hosts for the rest of a sandbox's life",
		Long:    "Deny adds rules that win over any allow rule, and cuts the connections that they\nforbid. They cannot be taken back.",
		Example: "  supctl deny dev gist.github.com",
		Args:    cmdline.Operands("ID", "RULE..."),
		RunE: func(cmd *cobra.Command, args []string) error {
			return sess.UpdatePolicy(cmd.Context(), args[0], &cordonv1.UpdatePolicyRequest{Deny: args[1:]})
		},
	}
}

// RevokeCommand returns `supctl revoke`.
func RevokeCommand(sess *session.Session) *cobra.Command {
	return &cobra.Command{
		Use:     "revoke ID RULE...",
		Short:   "Take allow rules away from a running sandbox",
		Long:    "Revoke removes allow rules. When it returns, their connections have been cut.",
		Example: "  supctl revoke dev index.example",
		Args:    cmdline.Operands("ID", "RULE..."),
		RunE: func(cmd *cobra.Command, args []string) error {
			return sess.UpdatePolicy(cmd.Context(), args[0], &cordonv1.UpdatePolicyRequest{Revoke: args[1:]})
		},
	}
}

// ApproveCommand returns `supctl approve`.
func ApproveCommand(sess *session.Session) *cobra.Command {
	return answerCommand(sess, true, &cobra.Command{
		Use:     "approve ID HOST[:PORT] [flags]",
		Short:   "Let through the connections that --ask holds",
		Long:    "Approve lets the held connections to a host through. `supctl inspect` lists them.",
		Example: "  supctl approve dev index.example\n  supctl approve dev index.example:443 --always",
	})
}

// RejectCommand returns `supctl reject`.
func RejectCommand(sess *session.Session) *cobra.Command {
	return answerCommand(sess, false, &cobra.Command{
		Use:     "reject ID HOST[:PORT] [flags]",
		Short:   "Refuse the connections that --ask holds",
		Long:    "Reject refuses the held connections to a host. `supctl inspect` lists them.",
		Example: "  supctl reject dev telemetry.example.com --always",
	})
}

func answerCommand(sess *session.Session, approve bool, cmd *cobra.Command) *cobra.Command {
	answer := &cordonv1.AnswerAskRequest{Approve: approve}
	cmd.Args = cmdline.Operands("ID", "HOST")
	cmd.Flags().BoolVar(&answer.Always, "always", false, "give the same answer for the rest of the sandbox's life")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		answer.Host = strings.Trim(args[1], "[]")
		if host, portText, err := net.SplitHostPort(args[1]); err == nil {
			port, err := cmdline.ParsePort(portText)
			if err != nil {
				return cmdline.Usagef("%w", err)
			}
			answer.Host, answer.Port = host, uint32(port)
		}
		return sess.Client.Sandbox(args[0]).AnswerAsk(cmd.Context(), answer)
	}
	return cmd
}

// SuggestCommand returns `supctl suggest`.
func SuggestCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "suggest ID [flags]",
		Short: "Print the smallest allowlist that covers what a sandbox tried to reach",
		Long: `Suggest prints a spec file that allows what a sandbox reached or was refused.
It works on an ended sandbox for as long as ` + "`supctl ls --all`" + ` lists it.
The workload chose these hosts: read the list before you use it.`,
		Example: `  supctl run --name trial --network public --workspace . -- npm ci
  supctl suggest trial >sandbox.yaml
  supctl run -f sandbox.yaml --workspace . -- npm ci`,
		Args: cmdline.Operands("ID"),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		resp, err := sess.Client.Sandbox(args[0]).SuggestPolicy(cmd.Context())
		if err != nil {
			return err
		}
		sess.SayAll(resp.GetNotices())
		if err := dropAgentsOwn(cmd.Context(), sess.Client.Sandbox(args[0]), resp.GetNetwork()); err != nil {
			return err
		}
		if *asJSON {
			return output.WriteJSON(sess.Stdout, &cordonv1.Spec{Network: resp.GetNetwork()})
		}
		_, err = io.WriteString(sess.Stdout, suggestedSpec(resp.GetNetwork()))
		return err
	}
	return cmd
}

// dropAgentsOwn removes from a suggestion the hosts that an agent's next run has anyway, and its telemetry.
// A profile may allow only some requests to a host, which a suggested rule would open whole.
func dropAgentsOwn(ctx context.Context, sandbox *client.Sandbox, suggested *cordonv1.Network) error {
	record, err := sandbox.Get(ctx)
	spec := record.GetSpec()
	if err != nil || suggested == nil || spec.GetLabels()[project.AgentLabel] == "" {
		return err
	}
	counters, err := sandbox.Counters(ctx)
	if err != nil {
		return err
	}
	own := slices.Concat(spec.GetNetwork().GetAllow(), spec.GetNetwork().GetQuiet())
	for _, secret := range spec.GetSecrets() {
		own = append(own, secret.GetHosts()...)
	}
	refused := explain.WithoutQuiet(counters.GetDenials(), spec)
	suggested.Allow = slices.DeleteFunc(suggested.Allow, func(text string) bool {
		rule, _, err := policy.Parse(text)
		wasRefused := slices.ContainsFunc(refused, func(d *cordonv1.Denial) bool { return d.GetHost() == rule.Host() && d.GetMethod() == "" })
		return err == nil && !wasRefused && slices.ContainsFunc(own, func(text string) bool {
			given, _, err := policy.Parse(text)
			return err == nil && (given.Covers(rule) || given.Host() == rule.Host())
		})
	})
	return nil
}

// suggestedSpec writes a network's rules as a spec file. Every rule is quoted, since YAML
// gives * and [ a meaning.
func suggestedSpec(network *cordonv1.Network) string {
	var b strings.Builder
	list := func(key string, items []string) {
		b.WriteString("  " + key + ":" + output.Choose(len(items) == 0, " []\n", "\n"))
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
