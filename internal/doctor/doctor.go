// Package doctor finds out whether this host can run sandboxes by launching
// some, as the caller and under the operator's policy. It runs in the supervisor.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/user"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/caller"
	"github.com/cordon/cordon/internal/errdefs"
	"github.com/cordon/cordon/internal/policy"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/spec"
)

// Check is one feature that was tried.
type Check struct {
	Name   string
	OK     bool
	Detail string
	Remedy string
}

// errNotTried leaves a check out of the report.
var errNotTried = errors.New("not tried")

// Run tries each feature in turn.
func Run(ctx context.Context, manager *sandbox.Manager, who caller.Identity) []Check {
	t := trial{ctx, manager, who}
	var checks []Check
	for _, c := range []struct {
		name   string
		try    func() (string, error)
		remedy string
	}{
		{"kernel", checkKernel, "use Linux 6.1 or newer"},
		{"reserved ids", checkReservedIDs, "give that account another id"},
		{"sandbox", t.plain, "the kernel needs namespaces, overlayfs and seccomp; in a container the supervisor needs CAP_SYS_ADMIN, " +
			"CAP_NET_ADMIN, CAP_SYS_PTRACE and the default capabilities, and no seccomp or AppArmor profile"},
		{"cpu limit", t.cpuLimit, "delegate the cpu controller to the supervisor's cgroup (systemd: Delegate=yes)"},
		{"network", t.network, "load the kernel modules veth, nf_tables, nft_tproxy, nft_reject_inet, nft_limit, nft_log and nfnetlink_log"},
		{"gateway", t.gateway, "`supctl events` and the supervisor's log say why the gateway does not start"},
	} {
		detail, err := c.try()
		switch {
		case errors.Is(err, errNotTried):
		case errdefs.ReasonOf(err) == errdefs.QuotaExceeded:
			checks = append(checks, Check{Name: c.name, Detail: err.Error(), Remedy: "tear a sandbox down and try again"})
		case err != nil:
			detail, _, _ = strings.Cut(err.Error(), "; `supctl doctor`")
			checks = append(checks, Check{Name: c.name, Detail: detail, Remedy: c.remedy})
		default:
			checks = append(checks, Check{Name: c.name, OK: true, Detail: detail})
		}
	}
	return checks
}

// Kernel returns the kernel's release.
func Kernel() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only on a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}

func checkKernel() (string, error) {
	var major, minor int
	if _, err := fmt.Sscanf(Kernel(), "%d.%d", &major, &minor); err != nil || major < 6 || major == 6 && minor < 1 {
		return "", fmt.Errorf("this is Linux %s", Kernel())
	}
	return "Linux " + Kernel(), nil
}

func checkReservedIDs() (string, error) {
	for _, id := range []int{sandbox.InitID, sandbox.WorkloadID} {
		if u, err := user.LookupId(fmt.Sprint(id)); err == nil {
			return "", fmt.Errorf("the account %q has uid %d, which sandboxes use", u.Username, id)
		}
	}
	return fmt.Sprintf("no account has uid %d or %d", sandbox.InitID, sandbox.WorkloadID), nil
}

type trial struct {
	ctx     context.Context
	manager *sandbox.Manager
	who     caller.Identity
}

// in launches sp, has the kernel confirm it, and passes it to try, if not nil.
func (t trial) in(sp spec.Spec, try func(*sandbox.Sandbox) error) (err error) {
	sp.Labels = map[string]string{"cordon/doctor": "true"}
	box, err := t.manager.Launch(t.ctx, t.who, sp, sandbox.LaunchOptions{})
	if errdefs.ReasonOf(err) == errdefs.PolicyConflict {
		return errNotTried
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.manager.Discard(t.ctx, box)) }()
	if report := box.Isolation(t.ctx); report.Reason != sandbox.Confined {
		return errors.New(report.Message)
	}
	if try == nil {
		return nil
	}
	return try(box)
}

// run returns errNotTried if the host has no such program, as a scratch image has none.
func (t trial) run(box *sandbox.Sandbox, argv ...[]byte) (sandbox.Result, error) {
	c, err := box.Exec(t.ctx, spec.Command{Argv: argv, Timeout: 10 * time.Second})
	if err != nil {
		return sandbox.Result{}, err
	}
	result := c.Collect(io.Discard, io.Discard)
	if result.Outcome == sandbox.StartFailed && result.ExitCode == 127 {
		return result, errNotTried
	}
	return result, nil
}

func (t trial) plain() (string, error) {
	detail := fmt.Sprintf("namespaces, root filesystem, seccomp, and memory and pid limits on %s cgroups", t.manager.CgroupLayout())
	err := t.in(spec.Spec{}, func(box *sandbox.Sandbox) error {
		result, err := t.run(box, []byte("true"))
		switch {
		case errors.Is(err, errNotTried):
			return nil
		case err == nil && result.ExitCode != 0:
			return fmt.Errorf("`true` ended with %d: %s", result.ExitCode, result.Message)
		}
		detail += "; a command ran"
		return err
	})
	return detail, err
}

func (t trial) cpuLimit() (string, error) {
	return "set and read back", t.in(spec.Spec{Limits: spec.Limits{CPUs: 0.1}}, nil)
}

func (t trial) network() (string, error) {
	return "veth pair and nftables rules loaded and read back", t.in(spec.Spec{Network: spec.Network{Mode: new(policy.Allowlist)}}, nil)
}

// gateway looks a name up in a sandbox with no network, so nothing is sent anywhere.
func (t trial) gateway() (string, error) {
	return "started, and refused an unlisted name", t.in(spec.Spec{}, func(box *sandbox.Sandbox) error {
		result, err := t.run(box, []byte("getent"), []byte("hosts"), []byte("doctor.invalid"))
		if err == nil && len(result.Denials) == 0 {
			return errors.New("a lookup in a sandbox did not reach the gateway")
		}
		return err
	})
}
