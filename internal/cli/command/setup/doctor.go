// Package setup has the supctl commands that check and configure an installation: doctor,
// version, profile and trust. It runs with the user's rights.
package setup

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/reword"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/standalone"
	"github.com/cordon/cordon/internal/model/advice"
)

// packagedConfig is the file that the systemd unit gives the supervisor.
const packagedConfig = "/etc/cordon/config.yaml"

// infoTimeout bounds the wait for a supervisor that accepts and never answers.
const infoTimeout = 5 * time.Second

func getInfo(ctx context.Context, sess *session.Session) (*cordonv1.GetInfoResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, infoTimeout)
	defer cancel()
	info, err := sess.Client.Info(ctx)
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("no answer from %s in %v; see whether the supervisor is stopped, and read its log", sess.Client.Socket(), infoTimeout)
	}
	return info, err
}

// DoctorCommand returns `supctl doctor`.
func DoctorCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor [flags]",
		Short: "Check that sandboxes work here, and say what to do if not",
		Long: `Doctor checks the socket, then has the supervisor try each kernel feature and
launch real sandboxes. It gives a remedy for each failure, and then exits with 1.

If no supervisor answers, run it as root: it then tries the same with a private
one, which shows why the real one cannot start.`,
		Example: "  supctl doctor\n  sudo supctl doctor --standalone\n  supctl doctor -o json | jq '.checks[] | select(.ok | not)'",
		Args:    cmdline.Operands(),
	}
	asJSON := cmdline.OutputFlag(cmd)
	var private standalone.Flags
	cmd.Flags().BoolVar(&private.Wanted, "standalone", false, "as root, check only what run --standalone needs")
	cmd.Flags().Var(cmdline.SetString(&private.Config), "supervisor-config",
		"give a private supervisor the policy in `FILE` (default without --standalone: "+packagedConfig+", if it exists)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if private.Wanted {
			if err := private.Check(sess.Socket, nil); err != nil {
				return err
			}
		}
		info, checks := diagnose(cmd.Context(), sess, private)
		if *asJSON {
			list := make([]json.Marshaler, len(checks))
			for i, check := range checks {
				list[i] = output.Proto(check)
			}
			err = output.WriteJSON(sess.Stdout, struct {
				Supervisor json.Marshaler   `json:"supervisor"`
				Checks     []json.Marshaler `json:"checks"`
			}{output.Proto(info), list})
		} else {
			err = writeChecks(sess.Stdout, checks)
		}
		if err == nil && slices.ContainsFunc(checks, func(c *cordonv1.Check) bool { return !c.GetOk() }) {
			return cmdline.ExitStatus(cmdline.ExitCheckFailed)
		}
		return err
	}
	return cmd
}

func diagnose(ctx context.Context, sess *session.Session, private standalone.Flags) (*cordonv1.GetInfoResponse, []*cordonv1.Check) {
	if private.Wanted {
		return diagnosePrivately(ctx, sess, private.Config)
	}
	socket := checkSocket(sess.Client.Socket())
	info, checks := askSupervisor(ctx, sess, "supervisor")
	checks = append([]*cordonv1.Check{socket}, checks...)
	if info != nil {
		return info, checks
	}
	if os.Geteuid() != 0 {
		return nil, append(checks, &cordonv1.Check{
			Name: "features", Detail: "only root can try them without a supervisor",
			Remedy: "if the supervisor does not start, `sudo supctl doctor` says why",
		})
	}
	if _, err := os.Stat(packagedConfig); err == nil {
		private.Config = cmp.Or(private.Config, packagedConfig)
	}
	_, more := diagnosePrivately(ctx, sess, private.Config)
	return nil, append(checks, more...)
}

// askSupervisor has the supervisor describe itself and run its checks. The info is nil if
// it does not answer.
func askSupervisor(ctx context.Context, sess *session.Session, name string) (*cordonv1.GetInfoResponse, []*cordonv1.Check) {
	info, err := getInfo(ctx, sess)
	if err != nil {
		return nil, []*cordonv1.Check{failedCheck(name, err)}
	}
	checks := []*cordonv1.Check{{Name: name, Ok: true, Detail: fmt.Sprintf(
		"version %s, kernel %s, %s cgroups; you are uid %d%s", info.GetVersion(), info.GetKernel(),
		info.GetCgroupLayout(), info.GetCallerUid(), output.Choose(info.GetCallerIsAdmin(), ", an admin", ""))}}
	more, err := sess.Client.Diagnose(ctx)
	if err != nil {
		more = []*cordonv1.Check{failedCheck("features", err)}
	}
	return info, append(checks, more...)
}

func diagnosePrivately(ctx context.Context, sess *session.Session, config string) (*cordonv1.GetInfoResponse, []*cordonv1.Check) {
	const name = "private supervisor"
	stop, err := standalone.Start(ctx, sess, config)
	if err != nil {
		failure := failedCheck(name, err)
		failure.Remedy = cmp.Or(failure.GetRemedy(), "mend that, and any failure below")
		return nil, append([]*cordonv1.Check{failure}, probeHost(ctx)...)
	}
	info, checks := askSupervisor(ctx, sess, name)
	if err := stop(); err != nil {
		checks = append(checks, failedCheck("clean-up", err))
	}
	return info, checks
}

// probeHost tries the features that need no running supervisor.
func probeHost(ctx context.Context) (checks []*cordonv1.Check) {
	program, err := standalone.FindProgram()
	var results []byte
	if err == nil {
		results, err = exec.CommandContext(ctx, program, "standalone", "--probe").Output()
	}
	var probed []struct {
		Name, Detail, Remedy string
		OK                   bool
		Advice               []advice.Advice
	}
	if err == nil {
		err = json.Unmarshal(results, &probed)
	}
	if err != nil {
		return []*cordonv1.Check{failedCheck("features", err)}
	}
	for _, c := range probed {
		checks = append(checks, &cordonv1.Check{Name: c.Name, Ok: c.OK, Detail: reword.Text(c.Detail, c.Advice), Remedy: reword.Text(c.Remedy, c.Advice)})
	}
	return checks
}

// failedCheck turns an error into a failed check. The text after the first semicolon is
// the remedy.
func failedCheck(name string, err error) *cordonv1.Check {
	detail, remedy, _ := strings.Cut(err.Error(), "; ")
	return &cordonv1.Check{Name: name, Detail: detail, Remedy: remedy}
}

// checkSocket checks the socket's type and permissions, without connecting.
func checkSocket(path string) *cordonv1.Check {
	const writeOK = 2
	check := &cordonv1.Check{Name: "socket"}
	info, err := os.Stat(path)
	if err != nil {
		check.Detail, check.Remedy = err.Error(), "with the package, start the supervisor by `sudo systemctl start cordon`"
		return check
	}
	stat := info.Sys().(*syscall.Stat_t)
	check.Detail = fmt.Sprintf("%s has owner %d, group %d and mode %04o", path, stat.Uid, stat.Gid, info.Mode().Perm())
	switch {
	case info.Mode().Type() != fs.ModeSocket:
		check.Detail, check.Remedy = path+" is not a socket", "give --socket or CORDON_SOCKET the path that the supervisor listens on"
	case syscall.Access(path, writeOK) != nil:
		check.Remedy = fmt.Sprintf("uid %d may not write to it, and must be in group %d", os.Getuid(), stat.Gid)
	default:
		check.Ok = true
	}
	return check
}

func writeChecks(w io.Writer, checks []*cordonv1.Check) error {
	var t output.Table
	for _, check := range checks {
		t.Row(output.Choose(check.GetOk(), "ok", "FAIL"), check.GetName(), check.GetDetail())
		if check.GetRemedy() != "" {
			t.Row(" ", " ", check.GetRemedy())
		}
	}
	return t.Print(w)
}
