// Package doctor finds out whether this host can run sandboxes by trying each
// kernel feature, and by launching some as the caller and under the operator's
// policy. It runs in the supervisor, as root.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/backend/gvisor"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/isolation"
	"github.com/cordon/cordon/internal/sandbox/work"
)

// Check is one feature that was tried.
type Check struct {
	Name   string
	OK     bool
	Detail string
	Remedy string
	Advice []advice.Advice
}

var watchEvents, image, rootUser = advice.Call("WatchEvents", ""), advice.Field("image", ""), advice.Field("image.root", "")

// errNotTried leaves a check out of the report.
var errNotTried = errors.New("not tried")

// Doctor runs the checks. The zero value is ready.
type Doctor struct {
	// probing makes callers take turns, since no quota counts Host's namespaces.
	probing sync.Mutex
}

// Run tries the kernel's features, and then launches sandboxes.
func (d *Doctor) Run(ctx context.Context, manager *sandbox.Manager, who caller.Identity) []Check {
	t := trial{ctx, manager, who}
	return append(d.host(ctx), try([]feature{
		{"sandbox", t.plain, "mend the failures above first; " + unconfined + ", and start the supervisor with --container"},
		{"cpu limit", t.cpuLimit, "delegate the cpu controller to the supervisor's cgroup (systemd: Delegate=yes)"},
		{"disks", func() (string, error) { return work.Describe(manager.Config().Disks) }, "run `modprobe -a loop ext4` on the host, and give a container the loop devices; or take the sizes out of the config's disks"},
		{"network", t.network, "mend the failures above first; the supervisor's log has the step that failed"},
		{"gateway", t.gateway, watchEvents.Text + " and the supervisor's log say why the gateway does not start"},
		{"certificates", t.certificates, certificatesRemedy},
		{"gvisor", t.gVisor, "install the tested runsc, and let the supervisor make user namespaces and use ptrace; see docs/gvisor.md"},
	})...)
}

func (d *Doctor) host(ctx context.Context) []Check {
	d.probing.Lock()
	defer d.probing.Unlock()
	if ctx.Err() != nil {
		return nil
	}
	return Host()
}

// feature is something to try. try says what it found.
type feature struct {
	name   string
	try    func() (string, error)
	remedy string
}

func try(features []feature) (checks []Check) {
	for _, f := range features {
		detail, err := f.try()
		c := Check{Name: f.name, OK: err == nil, Detail: detail, Advice: advice.Of(err)}
		switch {
		case errors.Is(err, errNotTried):
			continue
		case errdefs.ReasonOf(err) == errdefs.QuotaExceeded:
			c.Detail, c.Remedy = err.Error(), "tear a sandbox down and try again"
		case err != nil:
			c.Detail, _, _ = strings.Cut(err.Error(), "; "+advice.Call("Diagnose", "").Text)
			c.Remedy = f.remedy
		}
		// Details and remedies are plain strings, which may quote these.
		for _, m := range []advice.Message{watchEvents, image, rootUser, work.CopyOnWrite, work.PrivateGit} {
			if strings.Contains(c.Detail+c.Remedy, m.Text) {
				c.Advice = append(c.Advice, m.Advice...)
			}
		}
		checks = append(checks, c)
	}
	return checks
}

// trial launches test sandboxes as one caller.
type trial struct {
	ctx     context.Context
	manager *sandbox.Manager
	who     caller.Identity
}

// inSandbox launches sp, checks the sandbox's isolation, calls try unless that is nil, and discards the sandbox.
func (t trial) inSandbox(sp spec.Spec, try func(*sandbox.Sandbox) error) (err error) {
	sp.Labels = map[string]string{"cordon/doctor": "true"}
	box, err := t.manager.Launch(t.ctx, t.who, sp, sandbox.LaunchOptions{})
	if errdefs.ReasonOf(err) == errdefs.PolicyConflict {
		return errNotTried
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.manager.Discard(t.ctx, box)) }()
	if report := box.Isolation(t.ctx); report.Reason != isolation.Confined {
		return errors.New(report.Message)
	}
	if try == nil {
		return nil
	}
	return try(box)
}

// run runs a program in the sandbox. It returns errNotTried if
// the host has no such program, as a scratch image has none.
func (t trial) run(box *sandbox.Sandbox, argv ...[]byte) (command.Result, error) {
	c, err := box.Exec(t.ctx, spec.Command{Argv: argv, Timeout: 10 * time.Second})
	if err != nil {
		return command.Result{}, err
	}
	result := c.Collect(io.Discard, io.Discard)
	if result.Outcome == command.StartFailed && result.ExitCode == 127 {
		return result, errNotTried
	}
	return result, nil
}

func (t trial) plain() (string, error) {
	detail := fmt.Sprintf("namespaces, root filesystem, seccomp, and memory and pid limits on %s cgroups", t.manager.CgroupLayout())
	err := t.inSandbox(spec.Spec{}, func(box *sandbox.Sandbox) error {
		ran := "; a command ran"
		result, err := t.run(box, []byte("true"))
		if errors.Is(err, errNotTried) {
			ran += ", but the supervisor's root has no tools, so give sandboxes an " + image.Text
			result, err = t.run(box, []byte("supctl"), []byte("--version"))
		}
		switch {
		case errors.Is(err, errNotTried):
			return nil
		case err == nil && result.ExitCode != 0:
			return fmt.Errorf("a trial command ended with %d: %s", result.ExitCode, result.Message)
		}
		detail += ran
		return err
	})
	return detail, err
}

func (t trial) cpuLimit() (string, error) {
	return "set and read back", t.inSandbox(spec.Spec{Limits: spec.Limits{CPUs: 0.1}}, nil)
}

func (t trial) network() (string, error) {
	return "veth pair and nftables rules loaded and read back", t.inSandbox(spec.Spec{Network: spec.Network{Mode: new(policy.Allowlist)}}, nil)
}

// gateway looks a name up in a sandbox with no network, so nothing is sent anywhere.
func (t trial) gateway() (string, error) {
	return "started, and refused an unlisted name", t.inSandbox(spec.Spec{}, func(box *sandbox.Sandbox) error {
		result, err := t.run(box, []byte("getent"), []byte("hosts"), []byte("doctor.invalid"))
		if err == nil && len(result.Denials) == 0 {
			return errors.New("a lookup in a sandbox did not reach the gateway")
		}
		return err
	})
}

// gVisor is left out where the operator has neither installed runsc nor asked for it.
func (t trial) gVisor() (string, error) {
	err := t.inSandbox(spec.Spec{Isolation: spec.GVisor}, func(box *sandbox.Sandbox) error {
		result, err := t.run(box, []byte("true"))
		if errors.Is(err, errNotTried) {
			return nil // The guest has answered, which shows that programs run.
		} else if err == nil && result.ExitCode != 0 {
			return fmt.Errorf("a trial command ended with %d: %s", result.ExitCode, result.Message)
		}
		return err
	})
	if cfg := t.manager.Config().GVisor; errors.Is(err, gvisor.ErrNoRunsc) && cfg.Runsc == "" && !cfg.IsRequiredOf(t.who.UID, t.who.GIDs()) {
		err = errNotTried
	}
	return "runsc started a kernel, with the caller's ids and under a seccomp filter", err
}
