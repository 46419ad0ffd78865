// Package schedule is `supctl schedule`, which manages the jobs that the supervisor runs
// on a clock. It runs with the user's rights.
package schedule

import (
	"context"
	"errors"
	"os/user"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
)

// Command returns `supctl schedule`, with its subcommands.
func Command(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "schedule",
		Short: "Run commands in sandboxes on a clock",
		Long: `A schedule is a spec and a command that the supervisor runs as you, at the times
of a cron expression, each time in a new sandbox. Runs never overlap.`,
		Example: `  supctl schedule add nightly --cron '0 3 * * *' --tz Europe/Berlin --workspace . -- make report
  supctl schedule ls
  supctl schedule logs nightly`,
		SuggestFor: []string{"schedules", "cron"},
		RunE:       cmdline.HelpOrSuggest,

		SuggestionsMinimumDistance: 2,
	}
	cmd.AddCommand(addCommand(sess), lsCommand(sess), inspectCommand(sess), runCommand(sess),
		logsCommand(sess), rmCommand(sess),
		switchCommand(sess, "enable", "Let the clock start schedules again, from their next slot on", (*client.Schedule).Enable),
		switchCommand(sess, "disable", "Keep the clock from starting schedules", (*client.Schedule).Disable))
	for _, sub := range cmd.Commands() {
		sub.DisableFlagsInUseLine = true
	}
	return cmd
}

// ownerFlag is --owner, by which an admin reaches the schedules of others.
type ownerFlag struct {
	sess *session.Session
	uid  *uint32
}

// addOwnerFlag adds --owner to cmd, and shell completion of schedule names if cmd takes
// any.
func addOwnerFlag(sess *session.Session, cmd *cobra.Command) *ownerFlag {
	f := &ownerFlag{sess: sess}
	cmd.Flags().Var(cmdline.Func(func(value string) error {
		uid, err := strconv.ParseUint(value, 10, 32)
		if err != nil {
			account, lookupErr := user.Lookup(value)
			if lookupErr != nil {
				return errors.New("there is no such user in the local account files; give the uid")
			}
			uid, err = strconv.ParseUint(account.Uid, 10, 32)
		}
		f.uid = new(uint32(uid))
		return err
	}), "owner", "as an admin, act on the schedules of `USER`, a name or a uid")
	cmd.ValidArgsFunction = func(cmd *cobra.Command, given []string, _ string) (names []string, _ cobra.ShellCompDirective) {
		if cmd.Args(cmd, append(given, "another")) == nil {
			names = f.names(cmd.Context())
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
	return f
}

func (f *ownerFlag) names(ctx context.Context) (names []string) {
	f.sess.AskForCompletion(ctx, func(ctx context.Context, c *client.Client) {
		list, _ := c.Schedules(ctx, &cordonv1.ListSchedulesRequest{OwnerUid: f.uid})
		for _, s := range list.GetSchedules() {
			names = append(names, s.GetName())
		}
	})
	return names
}

func (f *ownerFlag) schedule(name string) *client.Schedule {
	s := f.sess.Client.Schedule(name)
	if f.uid != nil {
		return s.OwnedBy(*f.uid)
	}
	return s
}

// each calls act for each named schedule. It reports a failure and goes on, unless the
// supervisor is unreachable.
func (f *ownerFlag) each(ctx context.Context, names []string, act func(*client.Schedule, context.Context) error) (exit error) {
	for _, name := range names {
		if err := act(f.schedule(name), ctx); errors.Is(err, client.ErrUnreachable) {
			return err
		} else if err != nil {
			f.sess.Sayf("%v", err)
			exit = cmdline.ExitStatus(cmdline.ExitFailure)
		}
	}
	return exit
}

func switchCommand(sess *session.Session, verb, short string, act func(*client.Schedule, context.Context) error) *cobra.Command {
	cmd := &cobra.Command{Use: verb + " NAME... [flags]", Short: short, Example: "  supctl schedule " + verb + " nightly", Args: cmdline.Operands("NAME...")}
	owner := addOwnerFlag(sess, cmd)
	cmd.RunE = func(cmd *cobra.Command, names []string) error { return owner.each(cmd.Context(), names, act) }
	return cmd
}

func rmCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:        "rm NAME... | --all [flags]",
		Short:      "Remove schedules with their runs, and end those under way",
		Example:    "  supctl schedule rm nightly\n  sudo supctl schedule rm --all --owner alice",
		SuggestFor: []string{"remove", "delete"},
		Args:       cmdline.Operands("[NAME...]"),
	}
	owner := addOwnerFlag(sess, cmd)
	all := cmd.Flags().Bool("all", false, "remove all of yours, or of --owner, and print their names")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		if *all == (len(names) > 0) {
			return cmdline.Usagef("give either NAME or --all")
		}
		if !*all {
			return owner.each(cmd.Context(), names, (*client.Schedule).Remove)
		}
		names, err := sess.Client.PurgeSchedules(cmd.Context(), &cordonv1.PurgeSchedulesRequest{OwnerUid: owner.uid})
		for _, name := range names {
			err = errors.Join(err, sess.Println(name))
		}
		return err
	}
	return cmd
}

func lsCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:        "ls [flags]",
		Short:      "List schedules, with their next and last runs",
		Example:    "  supctl schedule ls\n  sudo supctl schedule ls --owner alice -o json",
		SuggestFor: []string{"list"},
		Args:       cmdline.Operands(),
	}
	owner, asJSON := addOwnerFlag(sess, cmd), cmdline.OutputFlag(cmd)
	quiet := cmd.Flags().BoolP("quiet", "q", false, "print only the names")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *quiet && *asJSON {
			return cmdline.Usagef("give only one of --quiet and -o json")
		}
		list, err := sess.Client.Schedules(cmd.Context(), &cordonv1.ListSchedulesRequest{OwnerUid: owner.uid})
		switch {
		case err != nil:
			return err
		case *asJSON:
			return output.WriteJSON(sess.Stdout, list)
		case list.GetSwitchedOff():
			sess.Sayf("the operator has switched schedules off, so none runs")
		}
		return scheduleTable(list.GetSchedules(), *quiet).Print(sess.Stdout)
	}
	return cmd
}

func inspectCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "inspect NAME [flags]",
		Short:   "Show a schedule, what it runs, and its latest runs",
		Example: "  supctl schedule inspect nightly\n  supctl schedule inspect nightly -o json | jq .job.spec",
		Args:    cmdline.Operands("NAME"),
	}
	owner, asJSON := addOwnerFlag(sess, cmd), cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		s, err := owner.schedule(args[0]).Get(cmd.Context())
		switch {
		case err != nil:
			return err
		case *asJSON:
			return output.WriteJSON(sess.Stdout, s)
		}
		return writeSchedule(sess.Stdout, s)
	}
	return cmd
}

func runCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run NAME [flags]",
		Short: "Run a schedule now, and wait for its end",
		Long: `Run starts a run that is recorded like any other, prints the end of its output when
it is over, and exits with its code. If supctl is interrupted, the run goes on.`,
		Example: "  supctl schedule run nightly\n  supctl schedule run nightly --no-wait",
		Args:    cmdline.Operands("NAME"),
	}
	owner, asJSON := addOwnerFlag(sess, cmd), cmdline.OutputFlag(cmd)
	noWait := cmd.Flags().Bool("no-wait", false, "print the run's number, and leave it running")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		s := owner.schedule(args[0])
		number, err := s.Start(cmd.Context())
		switch {
		case err != nil:
			return err
		case *noWait:
			return sess.Println(strconv.FormatUint(number, 10))
		}
		run, err := s.WaitRun(cmd.Context(), number)
		if err == nil {
			err = showRun(sess, run, *asJSON)
		}
		if err != nil {
			return err
		}
		return cmdline.ExitWith(int(run.GetExitCode()))
	}
	return cmd
}

func logsCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "logs NAME [flags]",
		Short: "Show the output and the outcome of a schedule's run",
		Long: `Logs prints the end of a run's stdout and stderr, and says how it ended. By default that
is the newest run that has ended. With -o json it has the counters and resource use too.`,
		Example: "  supctl schedule logs nightly\n  supctl schedule logs nightly --run 12 -o json | jq .report.counters",
		Args:    cmdline.Operands("NAME"),
	}
	owner, asJSON := addOwnerFlag(sess, cmd), cmdline.OutputFlag(cmd)
	number := cmd.Flags().Uint64("run", 0, "show run number `N`; supctl schedule inspect lists them")
	wait := cmd.Flags().Bool("wait", false, "if a run is under way, wait for it and show that")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		s := owner.schedule(args[0])
		get := s.GetRun
		if *wait {
			get = s.WaitRun
		}
		run, err := get(cmd.Context(), *number)
		if err == nil && *number == 0 && run.GetEndTime() == nil && run.GetNumber() > 1 {
			sess.Sayf("%s", runHeading(run))
			run, err = get(cmd.Context(), run.GetNumber()-1)
		}
		if err != nil {
			return err
		}
		if !*asJSON {
			sess.Sayf("%s", runHeading(run))
		}
		return showRun(sess, run, *asJSON)
	}
	return cmd
}

// inZone writes a time as the schedule's own clock shows it, if this host knows the zone.
func inZone(t time.Time, zoneName string) string {
	if zone, err := time.LoadLocation(zoneName); err == nil {
		t = t.In(zone)
	}
	return t.Format(time.RFC3339)
}
