package cli

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/specfile"
)

func (a *app) scheduleAddCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add NAME --cron EXPRESSION [flags] -- PROGRAM [ARG...]",
		Short: "Add a schedule",
		Long: `Add stores a spec and a command, with the flags of supctl run, and says when they first run.
Secrets are given as files, which are read at each run: --route file=FILE, or --env-from-file.`,
		Example: `  supctl schedule add nightly --cron '0 3 * * *' --tz Europe/Berlin --workspace . -- make report
  supctl schedule add sync --cron '*/15 * * * *' --workspace . --env-from-file TOKEN=token.txt --timeout 10m -- ./sync.sh`,
	}
	job := &cordonv1.ScheduleJob{Command: &cordonv1.Command{}}
	req, flags := &cordonv1.AddScheduleRequest{Job: job}, cmd.Flags()
	flags.Var(setString(&req.Cron), "cron", "when to run: an `EXPRESSION` of minute, hour, day of the month, month and day of the week")
	flags.Var(setString(&req.TimeZone), "tz", "the time `ZONE` of --cron, such as Europe/Berlin (default: UTC)")
	flags.BoolVar(&req.Disabled, "disabled", false, "leave it to supctl schedule run until it is enabled")
	flags.Var(flagFunc(func(v string) error { return applyDuration(&job.Command.Timeout, v) }), "timeout", "kill the command and its descendants after `DURATION`")
	flags.Var(setString(&job.Command.Cwd), "cwd", "start in `DIR` (default: the workspace)")
	flags.Var(flagFunc(func(v string) error { return applyEntry(&job.EnvFromFiles, parseEnvFile, v) }), "env-from-file",
		"set a variable to a file's content at each run: `K=FILE`; repeatable")
	specFlags := addSpecFlags(cmd)
	passedOn := watchPassedOn(cmd)

	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch dash := cmd.ArgsLenAtDash(); {
		case len(args) == 0 || dash == 0:
			return usagef("missing NAME")
		case req.GetCron() == "":
			return usagef("missing --cron, as in --cron '0 3 * * *'")
		case dash > 1:
			return usagef("unexpected argument %q; the expression of --cron goes in quotes", args[1])
		case dash < 0 || len(args) == 1:
			return usagef("missing the program to run, after --")
		case len(*passedOn) > 0:
			return usagef("--env %s would store a value from your environment; give a secret as --env-from-file %[1]s=FILE, or a setting as --env %[1]s=VALUE", shellQuote((*passedOn)[0]))
		case !utf8.ValidString(args[0] + req.GetCron() + req.GetTimeZone() + job.GetCommand().GetCwd()):
			return usagef("NAME, --cron, --tz or --cwd is not UTF-8")
		}
		return nil
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		req.Name = args[0]
		for _, arg := range args[1:] {
			job.Command.Argv = append(job.Command.Argv, []byte(arg))
		}
		if job.Spec, err = specFlags.spec(); err != nil {
			return err
		}
		if err := refuseStoredSecrets(job.GetSpec()); err != nil {
			return err
		}
		resp, err := a.client.AddSchedule(cmd.Context(), req)
		if err != nil {
			return err
		}
		a.sayAll(resp.GetNotices())
		if s := resp.GetSchedule(); s.GetNextTime() != nil {
			a.sayf("%s first runs at %s (%s)", s.GetName(), inZone(s.GetNextTime().AsTime(), s.GetTimeZone()), s.GetTimeZone())
		}
		return nil
	}
	return cmd
}

// watchPassedOn collects the names that --env is given without a value.
func watchPassedOn(cmd *cobra.Command) *[]string {
	var names []string
	flag := cmd.Flags().Lookup("env")
	set := flag.Value.Set
	flag.Usage, flag.Value = "set a variable that is no secret, since it is stored: `K=V`; repeatable", flagFunc(func(value string) error {
		if !strings.Contains(value, "=") {
			names = append(names, value)
		}
		return set(value)
	})
	return &names
}

func parseEnvFile(text string) (key, file string, err error) {
	key, file, _ = strings.Cut(text, "=")
	if key == "" || file == "" || !utf8.ValidString(text) {
		return "", "", errors.New("want K=FILE")
	}
	file, err = specfile.HostPath(file, ".")
	return key, file, err
}

// refuseStoredSecrets says what to do in terms of flags. Of variables it can go
// only by the name, which catches the habit of --env TOKEN=$TOKEN.
func refuseStoredSecrets(spec *cordonv1.Spec) error {
	for _, r := range spec.GetRoutes() {
		if r.GetSecret().GetValue() != "" || r.GetSecret().GetEnv() != "" {
			return usagef("a schedule stores no secret; put that of the route %s in a file, and give --route name=%[1]s,file=FILE", r.GetName())
		}
	}
	secretWords := []string{"KEY", "APIKEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "PGPASSWORD"}
	for _, name := range slices.Sorted(maps.Keys(spec.GetEnv())) {
		lastWord := strings.ToUpper(name[strings.LastIndexByte(name, '_')+1:])
		if value := spec.GetEnv()[name]; value != "" && value != profile.Placeholder && slices.Contains(secretWords, lastWord) {
			return usagef("%s is named like a secret, and a schedule stores none; put it in a file, and give --env-from-file %[1]s=FILE", shellQuote(name))
		}
	}
	return nil
}
