package cli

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
	"github.com/cordon/cordon/internal/model/version"
)

// packagedConfig is the file that the systemd unit gives the supervisor.
const packagedConfig = "/etc/cordon/config.yaml"

// infoPatience bounds the wait for a supervisor that accepts and never answers.
const infoPatience = 5 * time.Second

func (a *app) info(ctx context.Context) (*cordonv1.GetInfoResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, infoPatience)
	defer cancel()
	info, err := a.client.Info(ctx)
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("no answer from %s in %v; see whether the supervisor is stopped, and read its log", a.client.Socket(), infoPatience)
	}
	return info, err
}

func (a *app) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor [flags]",
		Short: "Check that sandboxes work here, and say what to do if not",
		Long: `Doctor checks the socket, then has the supervisor try each kernel feature and
launch real sandboxes. It gives a remedy for each failure, and then exits with 1.

If no supervisor answers, run it as root: it then tries the same with a private
one, which shows why the real one cannot start.`,
		Example: "  supctl doctor\n  sudo supctl doctor --standalone\n  supctl doctor -o json | jq '.checks[] | select(.ok | not)'",
		Args:    operands(),
	}
	asJSON := outputFlag(cmd)
	var standalone standaloneFlags
	cmd.Flags().BoolVar(&standalone.wanted, "standalone", false, "as root, check only what run --standalone needs")
	cmd.Flags().Var(setString(&standalone.config), "supervisor-config",
		"give a private supervisor the policy in `FILE` (default without --standalone: "+packagedConfig+", if it exists)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if standalone.wanted {
			if err := standalone.check(a.socket, nil); err != nil {
				return err
			}
		}
		info, checks := a.diagnose(cmd.Context(), standalone)
		if *asJSON {
			list := make([]protoJSON, len(checks))
			for i, check := range checks {
				list[i] = protoJSON{check}
			}
			err = writeJSON(a.stdout, struct {
				Supervisor protoJSON   `json:"supervisor"`
				Checks     []protoJSON `json:"checks"`
			}{protoJSON{info}, list})
		} else {
			err = writeChecks(a.stdout, checks)
		}
		if err == nil && slices.ContainsFunc(checks, func(c *cordonv1.Check) bool { return !c.GetOk() }) {
			return exitStatus(exitCheckFailed)
		}
		return err
	}
	return cmd
}

func (a *app) diagnose(ctx context.Context, standalone standaloneFlags) (*cordonv1.GetInfoResponse, []*cordonv1.Check) {
	if standalone.wanted {
		return a.diagnosePrivately(ctx, standalone.config)
	}
	socket := checkSocket(a.client.Socket())
	info, checks := a.askSupervisor(ctx, "supervisor")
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
		standalone.config = cmp.Or(standalone.config, packagedConfig)
	}
	_, more := a.diagnosePrivately(ctx, standalone.config)
	return nil, append(checks, more...)
}

// askSupervisor returns no info if there is no answer.
func (a *app) askSupervisor(ctx context.Context, name string) (*cordonv1.GetInfoResponse, []*cordonv1.Check) {
	info, err := a.info(ctx)
	if err != nil {
		return nil, []*cordonv1.Check{failedCheck(name, err)}
	}
	checks := []*cordonv1.Check{{Name: name, Ok: true, Detail: fmt.Sprintf(
		"version %s, kernel %s, %s cgroups; you are uid %d%s", info.GetVersion(), info.GetKernel(),
		info.GetCgroupLayout(), info.GetCallerUid(), choose(info.GetCallerIsAdmin(), ", an admin", ""))}}
	more, err := a.client.Diagnose(ctx)
	if err != nil {
		more = []*cordonv1.Check{failedCheck("features", err)}
	}
	return info, append(checks, more...)
}

func (a *app) diagnosePrivately(ctx context.Context, config string) (*cordonv1.GetInfoResponse, []*cordonv1.Check) {
	const name = "private supervisor"
	stop, err := a.startSupervisor(ctx, config)
	if err != nil {
		failure := failedCheck(name, err)
		failure.Remedy = cmp.Or(failure.GetRemedy(), "mend that, and any failure below")
		return nil, append([]*cordonv1.Check{failure}, probeHost(ctx)...)
	}
	info, checks := a.askSupervisor(ctx, name)
	if err := stop(); err != nil {
		checks = append(checks, failedCheck("clean-up", err))
	}
	return info, checks
}

// probeHost tries the features that need no running supervisor.
func probeHost(ctx context.Context) (checks []*cordonv1.Check) {
	program, err := findSupervisor()
	var results []byte
	if err == nil {
		results, err = exec.CommandContext(ctx, program, "standalone", "--probe").Output()
	}
	if err == nil {
		err = json.Unmarshal(results, &checks)
	}
	if err != nil {
		return []*cordonv1.Check{failedCheck("features", err)}
	}
	return checks
}

// failedCheck splits an error at the semicolon that its remedy follows.
func failedCheck(name string, err error) *cordonv1.Check {
	detail, remedy, _ := strings.Cut(err.Error(), "; ")
	return &cordonv1.Check{Name: name, Detail: detail, Remedy: remedy}
}

// checkSocket looks at the socket as a file. Whether it answers is the next check.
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
	var t table
	for _, check := range checks {
		t.row(choose(check.GetOk(), "ok", "FAIL"), check.GetName(), check.GetDetail())
		if check.GetRemedy() != "" {
			t.row(" ", " ", check.GetRemedy())
		}
	}
	return t.writeTo(w)
}

func (a *app) versionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version [flags]",
		Short:   "Print the versions of supctl and, if it answers, the supervisor",
		Example: "  supctl version\n  supctl version -o json",
		Args:    operands(),
	}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// Saying why there is no answer is doctor's job.
		info, _ := a.info(cmd.Context())
		if *asJSON {
			return writeJSON(a.stdout, struct {
				Supctl     string `json:"supctl"`
				Supervisor string `json:"supervisor"`
			}{version.String(), info.GetVersion()})
		}
		var t table
		t.field("supctl", version.String())
		t.field("supervisor", cmp.Or(info.GetVersion(), "unreachable (see `supctl doctor`)"))
		return t.writeTo(a.stdout)
	}
	return cmd
}
