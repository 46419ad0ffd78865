package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// inspection is what is known of a sandbox. Only isolation is never nil.
type inspection struct {
	record    *cordonv1.Sandbox
	usage     *cordonv1.Usage
	isolation *cordonv1.Isolation
}

func (a *app) inspectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inspect ID [flags]",
		Short: "Show a sandbox's record, resource use and isolation",
		Long: `Inspect shows the supervisor's record of a sandbox, its resource use, and its
isolation as read back from the kernel: sandboxed, or unknown with a reason.
The isolation is printed even if there is no such sandbox or no supervisor.`,
		Example: "  supctl inspect dev\n  supctl inspect dev -o json | jq -r .isolation.status",
		Args:    operands("ID"),
	}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		found, err := a.inspect(cmd.Context(), args[0])
		if !*asJSON {
			return errors.Join(err, found.table().writeTo(a.stdout))
		}
		return errors.Join(err, writeJSON(a.stdout, struct {
			Sandbox   protoJSON `json:"sandbox"`
			Usage     protoJSON `json:"usage"`
			Isolation protoJSON `json:"isolation"`
		}{protoJSON{found.record}, protoJSON{found.usage}, protoJSON{found.isolation}}))
	}
	return cmd
}

func (a *app) inspect(ctx context.Context, ref string) (found inspection, err error) {
	sandbox := a.client.Sandbox(ref)
	if found.record, err = sandbox.Get(ctx); err == nil {
		// A name could pass to another sandbox between the calls.
		sandbox = a.client.Sandbox(found.record.GetId())
		if found.usage, err = sandbox.Usage(ctx); errors.Is(err, client.ErrSandboxNotRunning) {
			err = nil
		}
	}
	var isolationErr error
	if found.isolation, isolationErr = sandbox.Isolation(ctx); err == nil {
		err = isolationErr
	}
	return found, err
}

func (i inspection) table() *table {
	t := &table{}
	if i.record != nil {
		describeRecord(t, i.record)
		describeNetwork(t, i.record)
	}
	if u := i.usage; u != nil {
		t.field("Usage", fmt.Sprintf("%v of CPU, %s of memory (peak %s), %s",
			(u.GetUserCpu().AsDuration()+u.GetSystemCpu().AsDuration()).Round(time.Millisecond),
			specfile.FormatSize(u.GetMemoryBytes()), specfile.FormatSize(u.GetPeakMemoryBytes()), plural(uint64(u.GetPids()), "pid")))
	}
	describeIsolation(t, i.isolation)
	return t
}

func describeRecord(t *table, s *cordonv1.Sandbox) {
	spec := s.GetSpec()
	t.field("ID", s.GetId())
	t.field("Name", s.GetName())
	t.field("State", enumName(s.GetState()), s.GetEndMessage())
	t.field("Owner", fmt.Sprint(s.GetOwnerUid()))
	t.field("Created", localTime(s.GetCreateTime()))
	t.field("Ended", localTime(s.GetEndTime()))
	t.field("Labels", labelList(s.GetLabels()))
	if w := spec.GetWorkspace(); w.GetSource() != "" {
		t.field("Workspace", fmt.Sprintf("%s at %s (%s, git %s)", w.GetSource(), w.GetTarget(), choose(w.GetReadOnly(), "ro", "rw"), enumName(w.GetGit())))
	}
	t.field("Mounts", each(spec.GetMounts(), func(m *cordonv1.Mount) string {
		return fmt.Sprintf("%s at %s (%s)", m.GetSource(), m.GetTarget(), choose(m.GetWritable(), "rw", "ro"))
	})...)
	t.field("Variables", strings.Join(slices.Sorted(maps.Keys(spec.GetEnv())), " "))
	t.field("Broker", spec.GetBroker().GetUpstream())
	t.field("Routes", describeRoutes(spec.GetRoutes())...)
	life := spec.GetLifetime()
	t.field("Ends", choose(life.GetEndsWithClient(), "with its client", ""),
		durationf("at the age of %v", life.GetMaxAge()), durationf("after %v idle", life.GetIdleTimeout()))
	t.field("Notices", s.GetNotices()...)
}

func describeNetwork(t *table, s *cordonv1.Sandbox) {
	network, policy := s.GetSpec().GetNetwork(), s.GetPolicy()
	t.field("Network", enumName(network.GetMode())+choose(network.GetAsk(), ", asks about other hosts", ""))
	t.field("Allow", each(policy.GetAllow(), describeRule)...)
	t.field("Deny", each(policy.GetDeny(), describeRule)...)
	t.field("Allow private", policy.GetAllowPrivate()...)
	t.field("May send", sizef("%s in all", network.GetMaxSendBytes()), sizef("%s to each host", network.GetMaxSendBytesPerHost()))
	t.field("Waiting", each(s.GetAsks(), func(ask *cordonv1.Ask) string {
		return destination(ask.GetHost(), ask.GetPort(), "") + " (until " + localTime(ask.GetExpireTime()) + ")"
	})...)
}

func describeRule(rule *cordonv1.Rule) string {
	switch {
	case rule.GetOperator():
		return rule.GetRule() + " (the operator's)"
	case rule.GetExpireTime() != nil:
		return rule.GetRule() + " (until " + localTime(rule.GetExpireTime()) + ")"
	default:
		return rule.GetRule()
	}
}

func describeIsolation(t *table, report *cordonv1.Isolation) {
	status := strings.ToUpper(enumName(report.GetStatus()))
	if report.GetReason() != cordonv1.IsolationReason_ISOLATION_REASON_UNSPECIFIED {
		status += " (" + enumName(report.GetReason()) + ")"
	}
	t.field("Isolation", status, report.GetMessage())
	t.field("  Waivers", each(report.GetWaivers(), func(w *cordonv1.Waiver) string { return w.GetField() + ": " + w.GetDescription() })...)
	m := report.GetMechanisms()
	if m == nil {
		return
	}
	t.field("  Namespaces", strings.Join(m.GetNamespaces(), " "))
	t.field("  User", fmt.Sprintf("uid %d, gid %d, groups %v", m.GetUid(), m.GetGid(), m.GetGroups()))
	t.field("  Capabilities", choose(m.GetCapabilities() == 0, "none", fmt.Sprintf("%#x", m.GetCapabilities())))
	t.field("  No new privs", choose(m.GetNoNewPrivs(), "yes", "no"))
	t.field("  Seccomp", choose(m.GetSeccomp(), "yes", "no"))
	limits := m.GetLimits()
	t.field("  Cgroups", fmt.Sprintf("%s: memory %s, pids %s, cpus %s", m.GetCgroupLayout(),
		choose(limits.GetMemoryBytes() == 0, "unlimited", specfile.FormatSize(limits.GetMemoryBytes())),
		choose(limits.GetPids() == 0, "unlimited", fmt.Sprint(limits.GetPids())),
		choose(limits.GetCpus() == 0, "unlimited", fmt.Sprint(limits.GetCpus()))))
	t.field("  Mounts", each(m.GetMounts(), func(mount *cordonv1.MountInfo) string {
		return fmt.Sprintf("%s (%s, %s)", mount.GetTarget(), mount.GetFilesystem(), choose(mount.GetWritable(), "rw", "ro"))
	})...)
	t.field("  Interfaces", strings.Join(m.GetInterfaces(), " "))
	t.field("  Firewall", m.GetFirewall().GetChains()...)
	t.field("  Open to", m.GetFirewall().GetAllowed()...)
}

func each[T any](items []T, describe func(T) string) []string {
	lines := make([]string, len(items))
	for i, item := range items {
		lines[i] = describe(item)
	}
	return lines
}

// durationf and sizef describe a limit, and return "" if it is not set.
func durationf(format string, d *durationpb.Duration) string {
	return choose(d.AsDuration() == 0, "", fmt.Sprintf(format, d.AsDuration()))
}

func sizef(format string, size uint64) string {
	return choose(size == 0, "", fmt.Sprintf(format, specfile.FormatSize(size)))
}
