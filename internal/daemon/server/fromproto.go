package server

import (
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
)

func specFromProto(p *cordonv1.Spec) (spec.Spec, error) {
	w, n, limits, lifetime := p.GetWorkspace(), p.GetNetwork(), p.GetLimits(), p.GetLifetime()
	s := spec.Spec{
		Name: p.GetName(), Labels: p.GetLabels(), Env: p.GetEnv(), Broker: p.GetBroker().GetUpstream(),
		Workspace:      spec.Workspace{Source: w.GetSource(), Target: w.GetTarget(), ReadOnly: w.GetReadOnly(), Git: spec.GitMode(w.GetGit()), CopyOnWrite: w.GetCopyOnWrite()},
		FullFilesystem: p.GetFilesystem() == cordonv1.FilesystemMode_FILESYSTEM_MODE_FULL,
		Unguarded:      p.GetUnguarded(), Hold: p.GetHold(),
		Hide: p.GetHide(), Protect: p.GetProtect(), Layout: layoutFromProto(p.GetLayout()), Image: imageFromProto(p.GetImage()),
		Tmpfs: each(p.GetTmpfs(), func(t *cordonv1.Tmpfs) spec.Tmpfs {
			return spec.Tmpfs{Target: t.GetTarget(), SizeBytes: t.GetSizeBytes()}
		}),
		Routes: each(p.GetRoutes(), routeFromProto),
		Network: spec.Network{
			Allow: n.GetAllow(), Deny: n.GetDeny(), AllowPrivate: n.GetAllowPrivate(),
			Ask: n.GetAsk(), AskTimeout: n.GetAskTimeout().AsDuration(),
			MaxSendBytes: n.GetMaxSendBytes(), MaxSendBytesPerHost: n.GetMaxSendBytesPerHost(),
		},
		Limits: spec.Limits{MemoryBytes: limits.GetMemoryBytes(), Pids: limits.GetPids(), CPUs: limits.GetCpus()},
		Lifetime: spec.Lifetime{
			EndsWithClient: lifetime.GetEndsWithClient(),
			MaxAge:         lifetime.GetMaxAge().AsDuration(), IdleTimeout: lifetime.GetIdleTimeout().AsDuration(),
		},
	}
	for _, m := range p.GetMounts() {
		s.Mounts = append(s.Mounts, spec.Mount{Source: m.GetSource(), Target: m.GetTarget(), Writable: m.GetWritable()})
	}
	for _, mode := range []policy.Mode{policy.None, policy.Allowlist, policy.Public} {
		if modeToProto(mode) == n.GetMode() {
			s.Network.Mode = &mode
		}
	}
	if u := p.GetUser(); u != nil {
		s.User = &spec.User{UID: u.GetUid(), GID: u.Gid}
	}
	if p.GetBroker() != nil && s.Broker == "" {
		return s, invalid(spec.BrokerField, "write it as unix:PATH or HOST:PORT")
	}
	return s, nil
}

func layoutFromProto(p *cordonv1.Layout) spec.Layout {
	place := func(p *cordonv1.Place) *spec.Place {
		if p == nil {
			return nil
		}
		return &spec.Place{Source: p.GetSource(), Target: p.GetTarget()}
	}
	return spec.Layout{
		Outputs: place(p.GetOutputs()), Uploads: place(p.GetUploads()), ToolResults: place(p.GetToolResults()),
		Transcripts: place(p.GetTranscripts()), Scratch: place(p.GetScratch()), Skills: eachValue(p.GetSkills(), place),
	}
}

func imageFromProto(p *cordonv1.Image) *spec.Image {
	if p == nil {
		return nil
	}
	return &spec.Image{Source: p.GetSource(), Reference: p.GetReference(), Root: p.GetRoot()}
}

// commandFromProto also checks the command, whose place in the request is field.
func commandFromProto(p *cordonv1.Command, field string) (spec.Command, error) {
	c := spec.Command{Argv: p.GetArgv(), Env: p.GetEnv(), Cwd: p.GetCwd(), Timeout: p.GetTimeout().AsDuration(), MergeStderr: p.GetMergeStderr()}
	if size := p.GetTerminal(); size != nil {
		c.Terminal = new(sizeFromProto(size))
	}
	return c, c.Check(field)
}

func sizeFromProto(p *cordonv1.TerminalSize) spec.TerminalSize {
	return spec.TerminalSize{Columns: p.GetColumns(), Rows: p.GetRows()}
}

func portFromProto(port uint32, field string) (uint16, error) {
	if port < 1 || port > 65535 {
		return 0, invalid(field, "%d is not a port; they run from 1 to 65535", port)
	}
	return uint16(port), nil
}
