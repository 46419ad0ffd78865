package server

import (
	"context"
	"crypto/sha256"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/daemon/doctor"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/model/version"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/sandbox/isolation"
)

const maxRequestID = 128

func (s *Server) find(ctx context.Context, ref string) (*sandbox.Sandbox, error) {
	return s.manager.Find(callerOf(ctx), ref)
}

// Launch implements the API.
func (s *Server) Launch(ctx context.Context, req *cordonv1.LaunchRequest) (*cordonv1.LaunchResponse, error) {
	opts := sandbox.LaunchOptions{NoWait: req.GetNoWait(), RequestID: req.GetRequestId(), Client: connectionOf(ctx).open}
	if len(opts.RequestID) > maxRequestID {
		return nil, invalid("request_id", "%d bytes; at most %d", len(opts.RequestID), maxRequestID)
	}
	if opts.RequestID != "" {
		encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(req.GetSpec())
		if err != nil {
			return nil, err
		}
		opts.Fingerprint = sha256.Sum256(encoded)
	}
	sp, err := specFromProto(req.GetSpec())
	if err != nil {
		return nil, err
	}
	box, err := s.manager.Launch(ctx, connectionOf(ctx).WithEnv(), sp, opts)
	if err != nil {
		return nil, err
	}
	return &cordonv1.LaunchResponse{Sandbox: sandboxToProto(box, true)}, nil
}

// Teardown implements the API.
func (s *Server) Teardown(ctx context.Context, req *cordonv1.TeardownRequest) (*cordonv1.TeardownResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	if err := box.Teardown(ctx); err != nil {
		return nil, err
	}
	counters, err := box.Counters(ctx)
	if err != nil {
		return nil, err
	}
	return &cordonv1.TeardownResponse{Sandbox: sandboxToProto(box, true), Counters: countersToProto(counters)}, nil
}

// UpdateSandbox implements the API.
func (s *Server) UpdateSandbox(ctx context.Context, req *cordonv1.UpdateSandboxRequest) (*cordonv1.UpdateSandboxResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err == nil {
		box, err = box.Update(ctx, updateFromProto(req.GetMetadata(), req.GetLifetime()))
	}
	if err != nil {
		return nil, err
	}
	return &cordonv1.UpdateSandboxResponse{Sandbox: sandboxToProto(box, false)}, nil
}

// Get implements the API.
func (s *Server) Get(ctx context.Context, req *cordonv1.GetRequest) (*cordonv1.GetResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err == nil && req.GetReclaim() {
		box.Reattach(connectionOf(ctx).open)
	}
	if err == nil && req.GetWait() {
		err = box.WaitStarted(ctx)
	}
	if err != nil {
		return nil, err
	}
	return &cordonv1.GetResponse{Sandbox: sandboxToProto(box, true)}, nil
}

// List implements the API.
func (s *Server) List(ctx context.Context, req *cordonv1.ListRequest) (*cordonv1.ListResponse, error) {
	var resp cordonv1.ListResponse
	for _, box := range s.manager.List(callerOf(ctx)) {
		if info := box.Info(); (!info.State.IsOver() || req.GetIncludeEnded()) && spec.HasLabels(info.Spec.Labels, req.GetLabels()) {
			resp.Sandboxes = append(resp.Sandboxes, sandboxToProto(box, false))
		}
	}
	return &resp, nil
}

// Pause implements the API.
func (s *Server) Pause(ctx context.Context, req *cordonv1.PauseRequest) (*cordonv1.PauseResponse, error) {
	return &cordonv1.PauseResponse{}, s.setPaused(ctx, req.GetSandbox(), true)
}

// Resume implements the API.
func (s *Server) Resume(ctx context.Context, req *cordonv1.ResumeRequest) (*cordonv1.ResumeResponse, error) {
	return &cordonv1.ResumeResponse{}, s.setPaused(ctx, req.GetSandbox(), false)
}

func (s *Server) setPaused(ctx context.Context, ref string, paused bool) error {
	box, err := s.find(ctx, ref)
	if err != nil {
		return err
	}
	return box.SetPaused(ctx, paused)
}

// GetUsage implements the API.
func (s *Server) GetUsage(ctx context.Context, req *cordonv1.GetUsageRequest) (*cordonv1.GetUsageResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	usage, err := box.Usage(ctx)
	p := usageToProto(usage)
	used, free := box.Disk().Usage()
	p.DiskUsedBytes, p.DiskTotalBytes = uint64(used), uint64(used+free) //nolint:gosec // They are not negative.
	return &cordonv1.GetUsageResponse{Usage: p}, err
}

// GetIsolation implements the API.
func (s *Server) GetIsolation(ctx context.Context, req *cordonv1.GetIsolationRequest) (*cordonv1.GetIsolationResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if errdefs.ReasonOf(err) == errdefs.SandboxNotFound {
		return &cordonv1.GetIsolationResponse{Isolation: isolationToProto(isolation.Report{Reason: isolation.NoSuchSandbox, Message: err.Error()})}, nil
	}
	if err != nil {
		return nil, err
	}
	report, info := isolationToProto(box.Isolation(ctx)), box.Info()
	report.SandboxId, report.Waivers = info.ID, waiversToProto(info.Spec)
	return &cordonv1.GetIsolationResponse{Isolation: report}, nil
}

// GetInfo implements the API.
func (s *Server) GetInfo(ctx context.Context, _ *cordonv1.GetInfoRequest) (*cordonv1.GetInfoResponse, error) {
	who := callerOf(ctx)
	return &cordonv1.GetInfoResponse{
		Version: version.String(), Kernel: doctor.Kernel(), CgroupLayout: s.manager.CgroupLayout(), CallerUid: who.UID, CallerIsAdmin: who.Admin,
	}, nil
}

// Diagnose implements the API.
func (s *Server) Diagnose(ctx context.Context, _ *cordonv1.DiagnoseRequest) (*cordonv1.DiagnoseResponse, error) {
	return &cordonv1.DiagnoseResponse{Checks: each(s.doctor.Run(ctx, s.manager, callerOf(ctx)), func(c doctor.Check) *cordonv1.Check {
		return &cordonv1.Check{Name: c.Name, Ok: c.OK, Detail: c.Detail, Remedy: c.Remedy, Advice: each(c.Advice, adviceToProto)}
	})}, nil
}
