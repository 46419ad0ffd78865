package client

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// The errors of schedules, for [errors.Is].
var (
	ErrScheduleNotFound = sentinel(cordonv1.ErrorReason_ERROR_REASON_SCHEDULE_NOT_FOUND, "no such schedule or run")
	ErrScheduleRunning  = sentinel(cordonv1.ErrorReason_ERROR_REASON_SCHEDULE_RUNNING, "a run of the schedule is under way")
)

// Schedule is a handle on a job that the supervisor runs on a clock.
type Schedule struct {
	client *Client
	ref    *cordonv1.ScheduleRef
}

// AddSchedule stores a schedule for the caller. Host paths must be absolute.
func (c *Client) AddSchedule(ctx context.Context, req *cordonv1.AddScheduleRequest) (*cordonv1.AddScheduleResponse, error) {
	resp, err := c.schedules.AddSchedule(ctx, clone(req))
	return resp, c.translate(ctx, err)
}

// Schedules lists schedules by owner and name. A nil filter means the caller's,
// or for an admin everybody's.
func (c *Client) Schedules(ctx context.Context, filter *cordonv1.ListSchedulesRequest) (*cordonv1.ListSchedulesResponse, error) {
	return repeat(ctx, c, c.schedules.ListSchedules, clone(filter))
}

// PurgeSchedules removes all the schedules of one owner, and returns their names.
// A nil request means the caller's.
func (c *Client) PurgeSchedules(ctx context.Context, req *cordonv1.PurgeSchedulesRequest) ([]string, error) {
	resp, err := c.schedules.PurgeSchedules(ctx, clone(req))
	return resp.GetNames(), c.translate(ctx, err)
}

// Schedule returns a handle on one of the caller's schedules. It makes no call.
func (c *Client) Schedule(name string) *Schedule {
	return &Schedule{client: c, ref: &cordonv1.ScheduleRef{Name: name}}
}

// OwnedBy returns a handle on the schedule of the same name that uid owns. Only an
// admin can use another's.
func (s *Schedule) OwnedBy(uid uint32) *Schedule {
	return &Schedule{client: s.client, ref: &cordonv1.ScheduleRef{Name: s.ref.GetName(), OwnerUid: &uid}}
}

// Get returns the schedule, with its job and its latest runs.
func (s *Schedule) Get(ctx context.Context) (*cordonv1.Schedule, error) {
	resp, err := repeat(ctx, s.client, s.client.schedules.GetSchedule, &cordonv1.GetScheduleRequest{Schedule: s.ref})
	return resp.GetSchedule(), err
}

// Enable lets the clock start the schedule, from its next slot on.
func (s *Schedule) Enable(ctx context.Context) error {
	_, err := s.client.schedules.EnableSchedule(ctx, &cordonv1.EnableScheduleRequest{Schedule: s.ref})
	return s.client.translate(ctx, err)
}

// Disable keeps the clock from starting the schedule. A run under way goes on.
func (s *Schedule) Disable(ctx context.Context) error {
	_, err := s.client.schedules.DisableSchedule(ctx, &cordonv1.DisableScheduleRequest{Schedule: s.ref})
	return s.client.translate(ctx, err)
}

// Remove ends a run that is under way, and removes the schedule with its runs.
func (s *Schedule) Remove(ctx context.Context) error {
	_, err := s.client.schedules.RemoveSchedule(ctx, &cordonv1.RemoveScheduleRequest{Schedule: s.ref})
	return s.client.translate(ctx, err)
}

// Start starts a run now, and returns its number. If one is under way, the error
// is [ErrScheduleRunning].
func (s *Schedule) Start(ctx context.Context) (uint64, error) {
	resp, err := s.client.schedules.RunSchedule(ctx, &cordonv1.RunScheduleRequest{Schedule: s.ref, NoWait: true})
	return resp.GetRun().GetNumber(), s.client.translate(ctx, err)
}

// Run is Start and WaitRun. The run outlives ctx, and one that fails is not an error.
func (s *Schedule) Run(ctx context.Context) (*cordonv1.ScheduleRun, error) {
	number, err := s.Start(ctx)
	if err != nil {
		return nil, err
	}
	return s.WaitRun(ctx, number)
}

// GetRun returns a run, with its report once it has ended. Number 0 is the newest.
func (s *Schedule) GetRun(ctx context.Context, number uint64) (*cordonv1.ScheduleRun, error) {
	return s.getRun(ctx, &cordonv1.GetScheduleRunRequest{Schedule: s.ref, Number: number})
}

// WaitRun is GetRun once the run has ended. It rides through a restart of the supervisor.
func (s *Schedule) WaitRun(ctx context.Context, number uint64) (*cordonv1.ScheduleRun, error) {
	return s.getRun(ctx, &cordonv1.GetScheduleRunRequest{Schedule: s.ref, Number: number, Wait: true})
}

func (s *Schedule) getRun(ctx context.Context, req *cordonv1.GetScheduleRunRequest) (*cordonv1.ScheduleRun, error) {
	resp, err := repeat(ctx, s.client, s.client.schedules.GetScheduleRun, req)
	return resp.GetRun(), err
}

// repeat makes a read-only call, and repeats it if the supervisor restarts meanwhile.
func repeat[Request, Response any](ctx context.Context, c *Client, call func(context.Context, Request, ...grpc.CallOption) (Response, error), req Request) (resp Response, err error) {
	err = c.retry(ctx, retryWhileSocketExists, false, func() (sent bool, err error) {
		var reached peer.Peer
		if resp, err = call(ctx, req, grpc.Peer(&reached)); reached.Addr == nil {
			// The call has waited for a supervisor already, so this error is final.
			return false, c.translate(ctx, err)
		}
		return true, err
	})
	return resp, c.translate(ctx, err)
}
