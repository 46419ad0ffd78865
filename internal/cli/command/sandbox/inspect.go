package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// inspection is what inspect has read about a sandbox. record and usage may be nil.
type inspection struct {
	record    *cordonv1.Sandbox
	usage     *cordonv1.Usage
	isolation *cordonv1.Isolation
}

// InspectCommand returns `supctl inspect`.
func InspectCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inspect ID [flags]",
		Short: "Show a sandbox's record, resource use and isolation",
		Long: `Inspect shows the supervisor's record of a sandbox, its resource use, and its
isolation as read back from the kernel: sandboxed, or unknown with a reason.
The isolation is printed even if there is no such sandbox or no supervisor.`,
		Example: "  supctl inspect dev\n  supctl inspect dev -o json | jq -r .isolation.status",
		Args:    cmdline.Operands("ID"),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		found, err := inspect(cmd.Context(), sess, args[0])
		if !*asJSON {
			return errors.Join(err, found.table().Print(sess.Stdout))
		}
		return errors.Join(err, output.WriteJSON(sess.Stdout, struct {
			Sandbox   json.Marshaler `json:"sandbox"`
			Usage     json.Marshaler `json:"usage"`
			Isolation json.Marshaler `json:"isolation"`
		}{output.Proto(found.record), output.Proto(found.usage), output.Proto(found.isolation)}))
	}
	return cmd
}

func inspect(ctx context.Context, sess *session.Session, ref string) (found inspection, err error) {
	sandbox := sess.Client.Sandbox(ref)
	if found.record, err = sandbox.Get(ctx); err == nil {
		// A name could pass to another sandbox between the calls.
		sandbox = sess.Client.Sandbox(found.record.GetId())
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

func (i inspection) table() *output.Table {
	t := &output.Table{}
	if i.record != nil {
		describeRecord(t, i.record)
		describeNetwork(t, i.record)
	}
	if u := i.usage; u != nil {
		t.Field("Usage", fmt.Sprintf("%v of CPU, %s of memory (peak %s), %s",
			(u.GetUserCpu().AsDuration()+u.GetSystemCpu().AsDuration()).Round(time.Millisecond),
			specfile.FormatSize(u.GetMemoryBytes()), specfile.FormatSize(u.GetPeakMemoryBytes()), output.Plural(uint64(u.GetPids()), "pid")))
		if total := u.GetDiskTotalBytes(); total != 0 {
			t.Field("Disk usage", specfile.FormatSize(u.GetDiskUsedBytes())+" of "+specfile.FormatSize(total))
		}
	}
	describeIsolation(t, i.isolation)
	return t
}

func describeRecord(t *output.Table, s *cordonv1.Sandbox) {
	spec := s.GetSpec()
	t.Field("ID", s.GetId())
	t.Field("Name", s.GetName())
	t.Field("State", output.EnumName(s.GetState()), s.GetEndMessage())
	t.Field("Owner", fmt.Sprint(s.GetOwnerUid()))
	t.Field("Created", output.LocalTime(s.GetCreateTime()))
	t.Field(output.Choose(s.GetState() == cordonv1.SandboxState_SANDBOX_STATE_STOPPED, "Stopped", "Ended"), output.LocalTime(s.GetEndTime()))
	t.Field("Labels", output.LabelList(s.GetLabels()))
	t.Field("Annotations", strings.Join(slices.Sorted(maps.Keys(spec.GetAnnotations())), " "))
	if size := spec.GetDiskBytes(); size != 0 || spec.GetKeep() {
		t.Field("Disk", output.Choose(size != 0, specfile.FormatSize(size), cmp.Or(output.Sizef("shared, up to %s", spec.GetMaxDiskBytes()), "shared"))+output.Choose(spec.GetKeep(), ", kept", ""))
	}
	t.Field("Snapshot", spec.GetFromSnapshot())
	if w := spec.GetWorkspace(); w.GetSource() != "" {
		t.Field("Workspace", fmt.Sprintf("%s at %s (%s, git %s)", w.GetSource(), w.GetTarget(), output.Choose(w.GetReadOnly(), "ro", "rw"), output.EnumName(w.GetGit())))
	}
	t.Field("Volumes", output.Map(spec.GetVolumes(), func(v *cordonv1.VolumeMount) string {
		return fmt.Sprintf("%s at %s (%s%s)", v.GetName(), v.GetTarget(), output.Choose(v.GetReadOnly(), "ro", "rw"), output.Choose(v.GetNolock(), ", nolock", ""))
	})...)
	t.Field("Mounts", output.Map(spec.GetMounts(), func(m *cordonv1.Mount) string {
		return fmt.Sprintf("%s at %s (%s)", m.GetSource(), m.GetTarget(), output.Choose(m.GetWritable(), "rw", "ro"))
	})...)
	t.Field("Variables", strings.Join(slices.Sorted(maps.Keys(spec.GetEnv())), " "))
	t.Field("Broker", spec.GetBroker().GetUpstream())
	t.Field("Routes", output.Routes(spec.GetRoutes())...)
	t.Field("Secrets", output.Secrets(spec.GetSecrets(), s.GetPolicy().GetSecrets())...)
	life := spec.GetLifetime()
	t.Field("Ends", output.Choose(life.GetEndsWithClient(), "with its client", ""),
		output.Durationf("at the age of %v", life.GetMaxAge()), output.Durationf("after %v idle", life.GetIdleTimeout()))
	if action := life.GetEndAction(); life.GetEndTime() != nil {
		t.Field("End time", output.LocalTime(life.GetEndTime())+output.Choose(action == 0, "", " ("+output.EnumName(action)+")"))
	}
	t.Field("Notices", s.GetNotices()...)
}

func describeNetwork(t *output.Table, s *cordonv1.Sandbox) {
	network, policy := s.GetSpec().GetNetwork(), s.GetPolicy()
	t.Field("Network", output.EnumName(policy.GetMode())+output.Choose(network.GetAsk(), ", asks about other hosts", ""))
	t.Field("Allow", output.Map(policy.GetAllow(), describeRule)...)
	t.Field("Deny", output.Map(policy.GetDeny(), describeRule)...)
	t.Field("Allow private", policy.GetAllowPrivate()...)
	t.Field("May send", output.Sizef("%s in all", network.GetMaxSendBytes()), output.Sizef("%s to each host", network.GetMaxSendBytesPerHost()))
	t.Field("Waiting", output.Map(s.GetAsks(), func(ask *cordonv1.Ask) string {
		return output.Destination(ask.GetHost(), ask.GetPort(), "") + " (until " + output.LocalTime(ask.GetExpireTime()) + ")"
	})...)
}

func describeRule(rule *cordonv1.Rule) string {
	switch {
	case rule.GetOperator():
		return rule.GetRule() + " (the operator's)"
	case rule.GetExpireTime() != nil:
		return rule.GetRule() + " (until " + output.LocalTime(rule.GetExpireTime()) + ")"
	default:
		return rule.GetRule()
	}
}

func describeIsolation(t *output.Table, report *cordonv1.Isolation) {
	status := strings.ToUpper(output.EnumName(report.GetStatus()))
	if report.GetReason() != cordonv1.IsolationReason_ISOLATION_REASON_UNSPECIFIED {
		status += " (" + output.EnumName(report.GetReason()) + ")"
	}
	t.Field("Isolation", status, report.GetMessage())
	t.Field("  Waivers", output.Map(report.GetWaivers(), func(w *cordonv1.Waiver) string { return w.GetField() + ": " + w.GetDescription() })...)
	m := report.GetMechanisms()
	if m == nil {
		return
	}
	t.Field("  Kernel", output.Choose(m.GetKernel() == cordonv1.IsolationMode_ISOLATION_MODE_GVISOR, "gVisor, confined as follows", "the host's"))
	t.Field("  Namespaces", strings.Join(m.GetNamespaces(), " "))
	t.Field("  User", fmt.Sprintf("uid %d, gid %d, groups %v", m.GetUid(), m.GetGid(), m.GetGroups()))
	t.Field("  Capabilities", output.Choose(m.GetCapabilities() == 0, "none", fmt.Sprintf("%#x", m.GetCapabilities())))
	t.Field("  No new privs", output.Choose(m.GetNoNewPrivs(), "yes", "no"))
	t.Field("  Seccomp", output.Choose(m.GetSeccomp(), "yes", "no"))
	limits := m.GetLimits()
	t.Field("  Cgroups", fmt.Sprintf("%s: memory %s, pids %s, cpus %s", m.GetCgroupLayout(),
		output.Choose(limits.GetMemoryBytes() == 0, "unlimited", specfile.FormatSize(limits.GetMemoryBytes())),
		output.Choose(limits.GetPids() == 0, "unlimited", fmt.Sprint(limits.GetPids())),
		output.Choose(limits.GetCpus() == 0, "unlimited", fmt.Sprint(limits.GetCpus()))))
	t.Field("  Mounts", output.Map(m.GetMounts(), func(mount *cordonv1.MountInfo) string {
		return fmt.Sprintf("%s (%s, %s)", mount.GetTarget(), mount.GetFilesystem(), output.Choose(mount.GetWritable(), "rw", "ro"))
	})...)
	t.Field("  Interfaces", strings.Join(m.GetInterfaces(), " "))
	t.Field("  Firewall", m.GetFirewall().GetChains()...)
	t.Field("  Open to", m.GetFirewall().GetAllowed()...)
}
