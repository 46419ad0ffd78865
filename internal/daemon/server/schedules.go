package server

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/encoding/protojson"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/daemon/schedule"
	"github.com/cordon/cordon/internal/daemon/unattended"
	"github.com/cordon/cordon/internal/model/errdefs"
)

// scheduleService implements the API's ScheduleService.
type scheduleService struct {
	cordonv1.UnimplementedScheduleServiceServer
	scheduler *schedule.Scheduler
	runner    *unattended.Runner
}

// OfferSchedules adds the ScheduleService. It must come before Serve.
func (s *Server) OfferSchedules(scheduler *schedule.Scheduler, runner *unattended.Runner) {
	cordonv1.RegisterScheduleServiceServer(s, &scheduleService{scheduler: scheduler, runner: runner})
	s.health.SetServingStatus(cordonv1.ScheduleService_ServiceDesc.ServiceName, healthpb.HealthCheckResponse_SERVING)
}

// ownerOf is the one place that decides whose schedules a call may touch. Its
// refusal does not reveal whether the other owner has any.
func ownerOf(ctx context.Context, asked *uint32, field string) (uint32, error) {
	switch who := callerOf(ctx); {
	case asked == nil:
		return who.UID, nil
	case *asked != who.UID && !who.Admin:
		return 0, errdefs.New(errdefs.PermissionDenied, field, "only an admin may name another owner; you are uid %d", who.UID)
	}
	return *asked, nil
}

func keyOf(ctx context.Context, ref *cordonv1.ScheduleRef) (schedule.Key, error) {
	if ref.GetName() == "" {
		return schedule.Key{}, invalid("schedule.name", "a name is required")
	}
	uid, err := ownerOf(ctx, ref.OwnerUid, "schedule.owner_uid")
	return schedule.Key{Owner: uid, Name: ref.GetName()}, err
}

func (s *scheduleService) AddSchedule(ctx context.Context, req *cordonv1.AddScheduleRequest) (*cordonv1.AddScheduleResponse, error) {
	if err := s.scheduler.Refusal(); err != nil {
		return nil, err
	}
	d := schedule.Definition{Name: req.GetName(), Cron: req.GetCron(), TimeZone: cmp.Or(req.GetTimeZone(), "UTC"), Enabled: !req.GetDisabled()}
	job, err := jobFromProto(req.GetJob())
	if err != nil {
		return nil, err
	}
	notices, err := s.runner.Accept(connectionOf(ctx).WithEnv(), job, &d)
	if err != nil {
		return nil, err
	}
	if d.Job, err = encodeStored(req.GetJob()); err != nil {
		return nil, invalid("job", "%w", err)
	}
	info, err := s.scheduler.Add(d)
	if err != nil {
		return nil, err
	}
	p, err := scheduleWithJob(info)
	return &cordonv1.AddScheduleResponse{Schedule: p, Notices: notices}, err
}

func (s *scheduleService) GetSchedule(ctx context.Context, req *cordonv1.GetScheduleRequest) (*cordonv1.GetScheduleResponse, error) {
	key, err := keyOf(ctx, req.GetSchedule())
	if err != nil {
		return nil, err
	}
	info, err := s.scheduler.Get(key)
	if err != nil {
		return nil, err
	}
	p, err := scheduleWithJob(info)
	return &cordonv1.GetScheduleResponse{Schedule: p}, err
}

func (s *scheduleService) ListSchedules(ctx context.Context, req *cordonv1.ListSchedulesRequest) (*cordonv1.ListSchedulesResponse, error) {
	uid, err := ownerOf(ctx, req.OwnerUid, "owner_uid")
	if err != nil {
		return nil, err
	}
	whose := &uid
	if req.OwnerUid == nil && callerOf(ctx).Admin {
		whose = nil
	}
	return &cordonv1.ListSchedulesResponse{
		SwitchedOff: errdefs.ReasonOf(s.scheduler.Refusal()) == errdefs.PolicyConflict,
		Schedules: each(s.scheduler.List(whose), func(info schedule.Info) *cordonv1.Schedule {
			info.Runs = info.Runs[max(len(info.Runs)-1, 0):]
			return scheduleToProto(info)
		}),
	}, nil
}

func (s *scheduleService) EnableSchedule(ctx context.Context, req *cordonv1.EnableScheduleRequest) (*cordonv1.EnableScheduleResponse, error) {
	return &cordonv1.EnableScheduleResponse{}, s.setEnabled(ctx, req.GetSchedule(), true)
}

func (s *scheduleService) DisableSchedule(ctx context.Context, req *cordonv1.DisableScheduleRequest) (*cordonv1.DisableScheduleResponse, error) {
	return &cordonv1.DisableScheduleResponse{}, s.setEnabled(ctx, req.GetSchedule(), false)
}

func (s *scheduleService) setEnabled(ctx context.Context, ref *cordonv1.ScheduleRef, enabled bool) error {
	key, err := keyOf(ctx, ref)
	if err != nil {
		return err
	}
	return s.scheduler.SetEnabled(key, enabled)
}

func (s *scheduleService) RemoveSchedule(ctx context.Context, req *cordonv1.RemoveScheduleRequest) (*cordonv1.RemoveScheduleResponse, error) {
	key, err := keyOf(ctx, req.GetSchedule())
	if err != nil {
		return nil, err
	}
	return &cordonv1.RemoveScheduleResponse{}, s.scheduler.Remove(key)
}

func (s *scheduleService) PurgeSchedules(ctx context.Context, req *cordonv1.PurgeSchedulesRequest) (*cordonv1.PurgeSchedulesResponse, error) {
	uid, err := ownerOf(ctx, req.OwnerUid, "owner_uid")
	if err != nil {
		return nil, err
	}
	names, err := s.scheduler.Purge(ctx, uid)
	return &cordonv1.PurgeSchedulesResponse{Names: names}, err
}

func (s *scheduleService) RunSchedule(ctx context.Context, req *cordonv1.RunScheduleRequest) (*cordonv1.RunScheduleResponse, error) {
	key, err := keyOf(ctx, req.GetSchedule())
	if err != nil {
		return nil, err
	}
	run, err := runWithReport(s.scheduler.RunNow(ctx, key, !req.GetNoWait()))
	return &cordonv1.RunScheduleResponse{Run: run}, err
}

func (s *scheduleService) GetScheduleRun(ctx context.Context, req *cordonv1.GetScheduleRunRequest) (*cordonv1.GetScheduleRunResponse, error) {
	key, err := keyOf(ctx, req.GetSchedule())
	if err != nil {
		return nil, err
	}
	run, err := runWithReport(s.scheduler.GetRun(ctx, key, req.GetNumber(), req.GetWait()))
	return &cordonv1.GetScheduleRunResponse{Run: run}, err
}

func scheduleToProto(info schedule.Info) *cordonv1.Schedule {
	return &cordonv1.Schedule{
		Name: info.Name, OwnerUid: info.Owner.UID, Cron: info.Cron, TimeZone: info.TimeZone, Enabled: info.Enabled,
		CreateTime: timeToProto(info.Created), NextTime: timeToProto(info.Next), Runs: each(info.Runs, runToProto),
	}
}

func scheduleWithJob(info schedule.Info) (p *cordonv1.Schedule, err error) {
	p = scheduleToProto(info)
	p.Job, err = decodeJob(info.Definition)
	for _, env := range []map[string]string{p.GetJob().GetSpec().GetEnv(), p.GetJob().GetCommand().GetEnv()} {
		for name := range env {
			env[name] = ""
		}
	}
	return p, err
}

func runToProto(r schedule.Run) *cordonv1.ScheduleRun {
	p := &cordonv1.ScheduleRun{
		Number: r.Number, State: cordonv1.ScheduleRunState_SCHEDULE_RUN_STATE_FAILED, ExitCode: int32(r.ExitCode), Error: r.Error,
		SlotTime: timeToProto(r.Slot), StartTime: timeToProto(r.Started), EndTime: timeToProto(r.Ended), Advice: each(r.Advice, adviceToProto),
	}
	if r.Ended.IsZero() {
		p.State = cordonv1.ScheduleRunState_SCHEDULE_RUN_STATE_RUNNING
	} else if r.ExitCode == 0 {
		p.State = cordonv1.ScheduleRunState_SCHEDULE_RUN_STATE_SUCCEEDED
	}
	return p
}

func runWithReport(r schedule.Run, report json.RawMessage, err error) (*cordonv1.ScheduleRun, error) {
	p := runToProto(r)
	if err != nil || len(report) == 0 {
		return p, err
	}
	p.Report = &cordonv1.ScheduleRunReport{}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(report, p.Report); err != nil {
		return nil, fmt.Errorf("read the report of run %d: %w", r.Number, err)
	}
	return p, nil
}
