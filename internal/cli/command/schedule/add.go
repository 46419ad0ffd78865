package schedule

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/specflag"
)

func addCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add NAME --cron EXPRESSION [flags] -- PROGRAM [ARG...]",
		Short: "Add a schedule",
		Long: `Add stores a spec and a command, with the flags of supctl run, and says when they first run.
Secrets are given as files, which are read at each run: file=FILE in --secret or --route, or --env-from-file.`,
		Example: `  supctl schedule add nightly --cron '0 3 * * *' --tz Europe/Berlin --workspace . -- make report
  supctl schedule add sync --cron '*/15 * * * *' --workspace . --env-from-file TOKEN=token.txt --timeout 10m -- ./sync.sh`,
	}
	job := &cordonv1.ScheduleJob{Command: &cordonv1.Command{}}
	req, flags := &cordonv1.AddScheduleRequest{Job: job}, cmd.Flags()
	flags.Var(cmdline.SetString(&req.Cron), "cron", "when to run: an `EXPRESSION` of minute, hour, day of the month, month and day of the week")
	flags.Var(cmdline.SetString(&req.TimeZone), "tz", "the time `ZONE` of --cron, such as Europe/Berlin (default: UTC)")
	flags.BoolVar(&req.Disabled, "disabled", false, "leave it to supctl schedule run until it is enabled")
	flags.Var(cmdline.Func(func(v string) error { return cmdline.SetProtoDuration(&job.Command.Timeout, v) }), "timeout", "kill the command and its descendants after `DURATION`")
	flags.Var(cmdline.SetString(&job.Command.Cwd), "cwd", "start in `DIR` (default: the workspace)")
	flags.Var(cmdline.Func(func(v string) error { return cmdline.AddEntry(&job.EnvFromFiles, parseEnvFile, v) }), "env-from-file",
		"set a variable to a file's content at each run: `K=FILE`; repeatable")
	specFlags := specflag.Add(sess, cmd)
	passedOn := watchPassedOn(cmd)

	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch dash := cmd.ArgsLenAtDash(); {
		case len(args) == 0 || dash == 0:
			return cmdline.Usagef("missing NAME")
		case req.GetCron() == "":
			return cmdline.Usagef("missing --cron, as in --cron '0 3 * * *'")
		case dash > 1:
			return cmdline.Usagef("unexpected argument %q; the expression of --cron goes in quotes", args[1])
		case dash < 0 || len(args) == 1:
			return cmdline.Usagef("missing the program to run, after --")
		case len(*passedOn) > 0:
			return cmdline.Usagef("--env %s would store a value from your environment; give a secret as --env-from-file %[1]s=FILE, or a setting as --env %[1]s=VALUE", output.ShellQuote((*passedOn)[0]))
		case !utf8.ValidString(args[0] + req.GetCron() + req.GetTimeZone() + job.GetCommand().GetCwd()):
			return cmdline.Usagef("NAME, --cron, --tz or --cwd is not UTF-8")
		}
		return nil
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		req.Name = args[0]
		for _, arg := range args[1:] {
			job.Command.Argv = append(job.Command.Argv, []byte(arg))
		}
		if job.Spec, err = specFlags.Spec(cmd.Context()); err != nil {
			return err
		}
		if err := refuseStoredSecrets(job.GetSpec()); err != nil {
			return err
		}
		resp, err := sess.Client.AddSchedule(cmd.Context(), req)
		if err != nil {
			return err
		}
		sess.SayAll(resp.GetNotices())
		if s := resp.GetSchedule(); s.GetNextTime() != nil {
			sess.Sayf("%s first runs at %s (%s)", s.GetName(), inZone(s.GetNextTime().AsTime(), s.GetTimeZone()), s.GetTimeZone())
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
	flag.Usage, flag.Value = "set a variable that is no secret, since it is stored: `K=V`; repeatable", cmdline.Func(func(value string) error {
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

// refuseStoredSecrets refuses a spec that would put a secret on disk, and names the flag
// to use. It judges variables by name only, which catches --env TOKEN=$TOKEN.
func refuseStoredSecrets(spec *cordonv1.Spec) error {
	for _, r := range spec.GetRoutes() {
		if r.GetSecret().GetValue() != "" || r.GetSecret().GetEnv() != "" {
			return cmdline.Usagef("a schedule stores no secret; put that of the route %s in a file, and give --route name=%[1]s,file=FILE", r.GetName())
		}
	}
	for _, s := range spec.GetSecrets() {
		if s.GetSecret().GetValue() != "" || s.GetSecret().GetEnv() != "" {
			return cmdline.Usagef("a schedule stores no secret; put that for %s in a file, and add file=FILE to its --secret", strings.Join(s.GetHosts(), ", "))
		}
	}
	secretWords := []string{"KEY", "APIKEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "PGPASSWORD"}
	for _, name := range slices.Sorted(maps.Keys(spec.GetEnv())) {
		lastWord := strings.ToUpper(name[strings.LastIndexByte(name, '_')+1:])
		if value := spec.GetEnv()[name]; value != "" && value != profile.Placeholder && slices.Contains(secretWords, lastWord) {
			return cmdline.Usagef("%s is named like a secret, and a schedule stores none; put it in a file, and give --env-from-file %[1]s=FILE", output.ShellQuote(name))
		}
	}
	return nil
}
