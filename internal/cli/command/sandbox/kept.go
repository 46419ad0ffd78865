package sandbox

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// StopCommand returns `supctl stop`.
func StopCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "stop ID... [flags]",
		Short: "Stop kept sandboxes, and leave their files",
		Long: `Stop sends SIGTERM to the processes of a sandbox that was launched with --keep, and
kills those that are left after 10 s. Its files, name, rules and counters stay.
Under gVisor its processes are saved instead, and go on at the next start.`,
		Example: "  supctl stop dev",
	}
	filesOnly := cmd.Flags().Bool("files-only", false, "end the processes of a gVisor sandbox too")
	return sess.ForEach(cmd, func(sandbox *client.Sandbox, ctx context.Context) error {
		before, err := sandbox.Get(ctx)
		if err != nil {
			return err
		}
		stopped, err := sandbox.StopWith(ctx, &cordonv1.StopSandboxRequest{FilesOnly: *filesOnly})
		notices := stopped.GetSandbox().GetNotices()
		sess.SayAll(notices[min(len(notices), len(before.GetNotices())):])
		return err
	})
}

// StartCommand returns `supctl start`.
func StartCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "start ID... [flags]",
		Short: "Start stopped sandboxes again",
		Long: `Start brings a kept sandbox back with its files, and with the processes that gVisor has saved.
Its secrets are read again: from their files, or from the variables here that they first came from.`,
		Example: "  supctl start dev\n  GH_TOKEN=$(gh auth token) supctl start dev\n  supctl start dev --disk 40GiB",
	}
	variables, size := secretFlag(cmd), uint64(0)
	filesOnly := cmd.Flags().Bool("files-only", false, "discard the saved processes")
	cmd.Flags().Var(cmdline.Func(func(value string) (err error) {
		size, err = specfile.ParseSize(value)
		return err
	}), "disk", "enlarge the disk to `SIZE`")
	return sess.ForEach(cmd, func(sandbox *client.Sandbox, ctx context.Context) error {
		before, err := sandbox.Get(ctx)
		if err != nil {
			return err
		} else if before.GetEndTime() == nil && size != 0 {
			return errors.New("a disk grows only at a start; stop the sandbox first")
		} else if before.GetState() == cordonv1.SandboxState_SANDBOX_STATE_RUNNING {
			return nil
		}
		req := &cordonv1.StartSandboxRequest{DiskBytes: size, FilesOnly: *filesOnly}
		if req.Secrets, req.Remotes, err = sess.SecretsAgain(ctx, before, variables); err != nil {
			return err
		}
		started, err := sandbox.Start(ctx, req)
		sess.SayAll(started.GetNotices())
		return err
	})
}

// ForkCommand returns `supctl fork`.
func ForkCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "fork ID [flags]",
		Short: "Launch copies of a sandbox and print their ids",
		Long: `Each fork begins with the files and the rules that the sandbox has at one instant, and
under gVisor with its processes. It gets a host workspace copy-on-write. The sandbox needs --keep or --disk.`,
		Example: "  supctl fork dev\n  for id in $(supctl fork dev -n 10); do supctl exec $id -- ./try.sh; done",
		Args:    cmdline.Operands("ID"),
	}
	req, variables := &cordonv1.ForkRequest{}, secretFlag(cmd)
	cmd.Flags().BoolVar(&req.FilesOnly, "files-only", false, "leave out the processes of a gVisor sandbox")
	cmd.Flags().Uint32VarP(&req.Count, "count", "n", 1, "make `N` forks")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if req.GetCount() == 0 {
			return cmdline.Usagef("-n: give at least 1")
		}
		sandbox := sess.Client.Sandbox(args[0])
		parent, err := sandbox.Get(cmd.Context())
		if err == nil {
			req.Secrets, req.Remotes, err = sess.SecretsAgain(cmd.Context(), parent, variables)
		}
		if err != nil {
			return err
		}
		forks, err := sandbox.Fork(cmd.Context(), req)
		if err != nil {
			return err
		}
		if w := parent.GetSpec().GetWorkspace(); w.GetCopyOnWrite() {
			sess.Sayf("a fork sees %s as the host has it, without the changes that %s has yet to apply", w.GetSource(), args[0])
		}
		if places := session.OutsideDisk(parent.GetSpec()); places != "" {
			sess.Sayf("a fork shares these with %s, and has no copy: %s", args[0], places)
		}
		sess.SayAll(forks[len(forks)-1].GetNotices())
		for _, fork := range forks {
			if err := sess.Println(fork.GetId()); err != nil {
				return err
			}
		}
		return nil
	}
	return cmd
}

// secretFlag adds --secret, which fills the map with the variable for each secret that it names.
func secretFlag(cmd *cobra.Command) map[string]string {
	variables := map[string]string{}
	cmd.Flags().Var(cmdline.Func(func(value string) error {
		name, variable, _ := strings.Cut(value, "=")
		if variables[name] = variable; name == "" || variable == "" {
			return errors.New("want NAME=VARIABLE")
		}
		return nil
	}), "secret", "read a stopped sandbox's secret from a variable: `NAME=VARIABLE`; repeatable")
	return variables
}
