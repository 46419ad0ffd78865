package server

import (
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/isolation"
	"github.com/cordon/cordon/internal/sandbox/watch"
)

func each[From, To any](values []From, convert func(From) To) []To {
	converted := make([]To, len(values))
	for i, v := range values {
		converted[i] = convert(v)
	}
	return converted
}

func timeToProto(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return timestamppb.New(t)
}

func optionalDuration(d time.Duration) *durationpb.Duration {
	if d == 0 {
		return nil
	}
	return durationpb.New(d)
}

// sandboxToProto leaves out the lists of rules unless withRules is set.
func sandboxToProto(s *sandbox.Sandbox, withRules bool) *cordonv1.Sandbox {
	info := s.Info()
	p := &cordonv1.Sandbox{
		Id: info.ID, Name: info.Spec.Name, Labels: info.Spec.Labels, State: cordonv1.SandboxState(info.State),
		OwnerUid: info.OwnerUID, CreateTime: timeToProto(info.Created), EndTime: timeToProto(info.Ended),
		Spec: specToProto(info.Spec), Policy: &cordonv1.Policy{Mode: modeToProto(*info.Spec.Network.Mode)},
		Notices: info.Notices, Waivers: waiversToProto(info.Spec), EndMessage: events.Escape(info.EndMessage), Advice: each(info.Advice, adviceToProto),
	}
	if disk := s.Disk(); disk != nil && info.State == sandbox.Stopped {
		p.HasMemory = disk.HasMemory()
	}
	if !withRules {
		p.Spec.Network.Allow, p.Spec.Network.Deny = nil, nil
	}
	if n := info.Spec.Network; withRules && info.State == sandbox.Stopped {
		asRule := func(rule string) egress.RuleInForce { return egress.RuleInForce{Rule: rule} }
		p.Policy = policyToProto(egress.Rules{Mode: *n.Mode, Allow: each(n.Allow, asRule), Deny: each(n.Deny, asRule), AllowPrivate: n.AllowPrivate})
	} else if network := s.Network(); network != nil {
		if p.Policy.Mode = modeToProto(network.Mode()); withRules {
			p.Policy = policyToProto(network.Rules())
			p.Policy.Secrets = secretHostsToProto(s)
		}
		p.Asks = each(network.Asks(), func(a egress.Ask) *cordonv1.Ask {
			return &cordonv1.Ask{Host: a.Host, Port: uint32(a.Port), ExpireTime: timeToProto(a.Expires)}
		})
	}
	return p
}

func secretHostsToProto(s *sandbox.Sandbox) map[string]*cordonv1.SecretHosts {
	hosts := map[string]*cordonv1.SecretHosts{}
	routes, _ := s.Routes() // a sandbox that has ended has none
	for _, r := range routes {
		if r.AtRealAddress() && !r.IsVacant() {
			hosts[r.Name] = &cordonv1.SecretHosts{Rules: each(r.Rules, policy.Rule.String)}
		}
	}
	return hosts
}

func adviceToProto(a advice.Advice) *cordonv1.Advice {
	p := &cordonv1.Advice{Kind: cordonv1.AdviceKind(cordonv1.AdviceKind_value["ADVICE_KIND_"+string(a.Kind)]), Text: strings.ToValidUTF8(a.Text, "?"), Values: advice.Values{}}
	for name, value := range a.Values {
		if value != "" {
			p.Values[name] = strings.ToValidUTF8(value, "?")
		}
	}
	return p
}

// adviceWithin returns the first pieces of advice, in at most room bytes.
func adviceWithin(all []advice.Advice, room int) []*cordonv1.Advice {
	return slices.DeleteFunc(each(all, adviceToProto), func(a *cordonv1.Advice) bool {
		room -= proto.Size(a)
		return room < 0
	})
}

func limitsToProto(l spec.Limits) *cordonv1.Limits {
	return &cordonv1.Limits{MemoryBytes: l.MemoryBytes, Pids: l.Pids, Cpus: l.CPUs}
}

func waiversToProto(s spec.Spec) []*cordonv1.Waiver {
	return each(s.Waivers(), func(w spec.Waiver) *cordonv1.Waiver {
		return &cordonv1.Waiver{Field: w.Field, Description: w.Description}
	})
}

func policyToProto(r egress.Rules) *cordonv1.Policy {
	rule := func(r egress.RuleInForce) *cordonv1.Rule {
		return &cordonv1.Rule{Rule: r.Rule, Operator: r.Operator, ExpireTime: timeToProto(r.Expires)}
	}
	return &cordonv1.Policy{Mode: modeToProto(r.Mode), Allow: each(r.Allow, rule), Deny: each(r.Deny, rule), AllowPrivate: r.AllowPrivate}
}

func countersToProto(c sandbox.Counters) *cordonv1.Counters {
	return &cordonv1.Counters{
		Hosts: each(c.Hosts, func(h egress.HostCounters) *cordonv1.HostCounters {
			return &cordonv1.HostCounters{
				Host: h.Host, TxBytes: h.TxBytes, RxBytes: h.RxBytes, TxPackets: h.TxPackets, RxPackets: h.RxPackets, QuotaUsedBytes: h.QuotaUsedBytes,
			}
		}),
		RefusedPackets: c.RefusedPackets, RefusedBytes: c.RefusedBytes, QuotaUsedBytes: c.QuotaUsedBytes,
		Denials: each(c.Denials, denialToProto), Routes: each(c.Routes, routeUsageToProto),
	}
}

func routeUsageToProto(u egress.RouteUsage) *cordonv1.RouteUsage {
	return &cordonv1.RouteUsage{
		Name: u.Name, Requests: u.Requests, RefusedRequests: u.RefusedRequests, TxBytes: u.TxBytes, RxBytes: u.RxBytes,
		InputTokens: u.InputTokens, OutputTokens: u.OutputTokens, CachedInputTokens: u.CachedInputTokens,
		EstimatedTokens: u.EstimatedTokens, MaxTokens: u.MaxTokens,
	}
}

func denialToProto(e events.Event) *cordonv1.Denial {
	return &cordonv1.Denial{
		Host: e.Host, Port: uint32(e.Port), Protocol: e.Protocol, Reason: reasonToProto(e.Reason), Rule: e.Rule,
		Message: e.Message, SuggestedRule: e.SuggestedRule, SuggestedPrivate: e.SuggestedPrivate, Count: e.Count, Advice: each(e.Advice, adviceToProto),
		Method: e.Method, Path: e.Path,
	}
}

func eventToProto(e watch.Event) *cordonv1.Event {
	return &cordonv1.Event{
		SandboxId: e.SandboxID, Labels: e.Labels, Sequence: e.Sequence, Time: timeToProto(e.Time),
		Type: cordonv1.EventType(cordonv1.EventType_value["EVENT_TYPE_"+string(e.Type)]), Reason: reasonToProto(e.Reason),
		Host: e.Host, Port: uint32(e.Port), Protocol: e.Protocol, Address: e.Address, Rule: e.Rule, Message: e.Message,
		SuggestedRule: e.SuggestedRule, SuggestedPrivate: e.SuggestedPrivate, CommandId: e.CommandID, Count: e.Count,
		Route: e.Route, RouteTokens: e.RouteTokens, Method: e.Method, Path: e.Path, Status: uint32(e.Status), Advice: each(e.Advice, adviceToProto),
	}
}

func reasonToProto(reason events.Reason) cordonv1.EventReason {
	return cordonv1.EventReason(cordonv1.EventReason_value["EVENT_REASON_"+string(reason)])
}

func usageToProto(u backend.Usage) *cordonv1.Usage {
	return &cordonv1.Usage{
		UserCpu: durationpb.New(u.UserCPU), SystemCpu: durationpb.New(u.SystemCPU),
		PeakMemoryBytes: u.PeakMemoryBytes, MemoryBytes: u.MemoryBytes, PageCacheBytes: u.PageCacheBytes,
		Pids: uint32(u.Pids), OomKills: uint32(u.OOMKills), PidLimitHits: uint32(u.PidLimitHits),
	}
}

func resultToProto(r command.Result) *cordonv1.Result {
	return &cordonv1.Result{
		Outcome: cordonv1.Outcome(r.Outcome), ExitCode: int32(r.ExitCode), Signal: uint32(r.Signal), Message: r.Message,
		WallTime: durationpb.New(r.WallTime), Usage: usageToProto(r.Usage), Denials: each(r.Denials, denialToProto), Advice: each(r.Advice, adviceToProto),
		Failures: each(r.Failures, func(e events.Event) *cordonv1.Failure {
			return &cordonv1.Failure{Host: e.Host, Port: uint32(e.Port), Protocol: e.Protocol, Message: e.Message, Count: e.Count}
		}),
	}
}

func commandToProto(c *command.Command) *cordonv1.CommandInfo {
	info := c.Info()
	p := &cordonv1.CommandInfo{
		Id: info.ID, Argv: info.Argv, Pid: uint32(info.PID), Detached: info.Detached, Terminal: info.Terminal, StartTime: timeToProto(info.Started),
		StdinOffset: info.StdinOffset, StdinEnded: info.StdinEnded, Annotation: info.Annotation, StdoutOffset: info.Sent[0], StderrOffset: info.Sent[1],
	}
	if info.Result != nil {
		p.Result = resultToProto(*info.Result)
	}
	return p
}

func isolationToProto(i isolation.Report) *cordonv1.Isolation {
	p := &cordonv1.Isolation{
		Status: cordonv1.IsolationStatus_ISOLATION_STATUS_UNKNOWN, Reason: cordonv1.IsolationReason(i.Reason), Message: events.Escape(i.Message),
		Advice: each(i.Advice, adviceToProto),
	}
	m := i.Mechanisms
	if m == nil {
		return p
	}
	if i.Reason == isolation.Confined {
		p.Status = cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED
	}
	p.Mechanisms = &cordonv1.Mechanisms{
		Namespaces: m.Namespaces, Uid: m.UID, Gid: m.GID, Groups: m.Groups,
		Capabilities: m.Capabilities, NoNewPrivs: m.NoNewPrivs, Seccomp: m.Seccomp,
		CgroupLayout: m.CgroupLayout, Limits: limitsToProto(m.Limits), Interfaces: m.Network.Interfaces,
		Mounts: each(m.Mounts, func(m backend.KernelMount) *cordonv1.MountInfo {
			return &cordonv1.MountInfo{Target: events.Escape(m.Target), Filesystem: events.Escape(m.Filesystem), Writable: m.Writable}
		}),
	}
	if p.Mechanisms.Kernel = cordonv1.IsolationMode_ISOLATION_MODE_NATIVE; m.GVisor {
		p.Mechanisms.Kernel = cordonv1.IsolationMode_ISOLATION_MODE_GVISOR
	}
	if f := m.Network.Firewall; f != nil {
		p.Mechanisms.Firewall = &cordonv1.Firewall{Chains: f.Chains, Allowed: f.Allowed}
	}
	return p
}
