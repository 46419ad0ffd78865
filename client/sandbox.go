package client

import (
	"context"
	"slices"
	"syscall"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// Sandbox is a handle on a sandbox. It holds no resources and is safe for
// concurrent use. Methods that take a request message fill in its sandbox
// field themselves, in a copy.
type Sandbox struct {
	client  *Client
	ref     string
	notices []string
	// user is who the file calls act as.
	user string
}

// ID returns the id of a launched sandbox, or what was given to [Client.Sandbox].
func (s *Sandbox) ID() string { return s.ref }

// Notices returns what [Client.Launch] was told about how the spec was read.
func (s *Sandbox) Notices() []string { return slices.Clone(s.notices) }

// Get returns the supervisor's record of the sandbox.
func (s *Sandbox) Get(ctx context.Context) (*cordonv1.Sandbox, error) {
	resp, err := s.client.rpc.Get(ctx, &cordonv1.GetRequest{Sandbox: s.ref})
	return resp.GetSandbox(), s.client.translate(ctx, err)
}

// WaitLaunched waits for a launch with [NoWait] to finish, and returns the
// record. If the launch failed, it also returns [ErrLaunchFailed].
func (s *Sandbox) WaitLaunched(ctx context.Context) (*cordonv1.Sandbox, error) {
	resp, err := s.client.rpc.Get(ctx, &cordonv1.GetRequest{Sandbox: s.ref, Wait: true})
	record := resp.GetSandbox()
	if record.GetState() == cordonv1.SandboxState_SANDBOX_STATE_FAILED {
		return record, &Error{Reason: cordonv1.ErrorReason_ERROR_REASON_LAUNCH_FAILED, Message: record.GetEndMessage()}
	}
	return record, s.client.translate(ctx, err)
}

// Teardown kills everything in the sandbox and removes it. It returns the final
// record and counters, and may be repeated.
func (s *Sandbox) Teardown(ctx context.Context) (*cordonv1.TeardownResponse, error) {
	resp, err := s.client.rpc.Teardown(ctx, &cordonv1.TeardownRequest{Sandbox: s.ref})
	s.client.owned.ids.Delete(resp.GetSandbox().GetId())
	return resp, s.client.translate(ctx, err)
}

// Update changes the sandbox's labels, annotations and lifetime in one step, and returns its record.
func (s *Sandbox) Update(ctx context.Context, change *cordonv1.UpdateSandboxRequest) (*cordonv1.Sandbox, error) {
	req := clone(change)
	req.Sandbox = s.ref
	resp, err := s.client.rpc.UpdateSandbox(ctx, req)
	return resp.GetSandbox(), s.client.translate(ctx, err)
}

// Pause freezes the sandbox's commands. Timeouts and lifetimes keep running, but for the end time.
func (s *Sandbox) Pause(ctx context.Context) error {
	_, err := s.client.rpc.Pause(ctx, &cordonv1.PauseRequest{Sandbox: s.ref})
	return s.client.translate(ctx, err)
}

// Resume undoes Pause.
func (s *Sandbox) Resume(ctx context.Context) error {
	_, err := s.client.rpc.Resume(ctx, &cordonv1.ResumeRequest{Sandbox: s.ref})
	return s.client.translate(ctx, err)
}

// Usage reads the sandbox's resource use.
func (s *Sandbox) Usage(ctx context.Context) (*cordonv1.Usage, error) {
	resp, err := s.client.rpc.GetUsage(ctx, &cordonv1.GetUsageRequest{Sandbox: s.ref})
	return resp.GetUsage(), s.client.translate(ctx, err)
}

// Isolation reads the sandbox's confinement back from the kernel. The report is
// never nil: when there is an error, it says UNKNOWN for the reason UNREACHABLE.
func (s *Sandbox) Isolation(ctx context.Context) (*cordonv1.Isolation, error) {
	resp, err := s.client.rpc.GetIsolation(ctx, &cordonv1.GetIsolationRequest{Sandbox: s.ref})
	if err != nil {
		err = s.client.translate(ctx, err)
		return unknown(cordonv1.IsolationReason_ISOLATION_REASON_UNREACHABLE, err.Error()), err
	}
	if resp.GetIsolation() == nil {
		return unknown(cordonv1.IsolationReason_ISOLATION_REASON_READ_BACK_FAILED, "the supervisor sent no report"), nil
	}
	return resp.GetIsolation(), nil
}

func unknown(reason cordonv1.IsolationReason, message string) *cordonv1.Isolation {
	return &cordonv1.Isolation{Status: cordonv1.IsolationStatus_ISOLATION_STATUS_UNKNOWN, Reason: reason, Message: message}
}

// Counters reads the sandbox's traffic counters and denials.
func (s *Sandbox) Counters(ctx context.Context) (*cordonv1.Counters, error) {
	resp, err := s.client.rpc.GetCounters(ctx, &cordonv1.GetCountersRequest{Sandbox: s.ref})
	return resp.GetCounters(), s.client.translate(ctx, err)
}

// UpdatePolicy changes the sandbox's rules in one step, or not at all. When it
// returns, connections that the new rules forbid have been cut.
func (s *Sandbox) UpdatePolicy(ctx context.Context, change *cordonv1.UpdatePolicyRequest) (*cordonv1.UpdatePolicyResponse, error) {
	req := clone(change)
	req.Sandbox = s.ref
	resp, err := s.client.rpc.UpdatePolicy(ctx, req)
	return resp, s.client.translate(ctx, err)
}

// AnswerAsk approves or rejects the held connections to a host.
func (s *Sandbox) AnswerAsk(ctx context.Context, answer *cordonv1.AnswerAskRequest) error {
	req := clone(answer)
	req.Sandbox = s.ref
	_, err := s.client.rpc.AnswerAsk(ctx, req)
	return s.client.translate(ctx, err)
}

// SuggestPolicy returns the smallest allowlist that covers what the sandbox
// reached or was refused. It works for as long as the sandbox is on record.
func (s *Sandbox) SuggestPolicy(ctx context.Context) (*cordonv1.SuggestPolicyResponse, error) {
	resp, err := s.client.rpc.SuggestPolicy(ctx, &cordonv1.SuggestPolicyRequest{Sandbox: s.ref})
	return resp, s.client.translate(ctx, err)
}

// Commands lists the running and recently ended commands, oldest first.
func (s *Sandbox) Commands(ctx context.Context) ([]*cordonv1.CommandInfo, error) {
	resp, err := s.client.rpc.ListCommands(ctx, &cordonv1.ListCommandsRequest{Sandbox: s.ref})
	return resp.GetCommands(), s.client.translate(ctx, err)
}

// SignalCommand signals the process group of the command with the given id.
// SIGKILL reaches all of its descendants.
func (s *Sandbox) SignalCommand(ctx context.Context, id string, signal syscall.Signal) error {
	req := &cordonv1.SignalCommandRequest{Sandbox: s.ref, CommandId: id, Signal: uint32(signal)}
	_, err := s.client.rpc.SignalCommand(ctx, req)
	return s.client.translate(ctx, err)
}

// WaitCommand waits for the command with the given id to end. However it ended,
// that is a result and not an error.
func (s *Sandbox) WaitCommand(ctx context.Context, id string) (*cordonv1.Result, error) {
	resp, err := s.client.rpc.WaitCommand(ctx, &cordonv1.WaitCommandRequest{Sandbox: s.ref, CommandId: id})
	return resp.GetResult(), s.client.translate(ctx, err)
}

// Run runs a command to its end in one call, with its input and its capped
// output in memory. However it ended, that is a result and not an error. [Argv]
// makes the command's arguments.
func (s *Sandbox) Run(ctx context.Context, run *cordonv1.RunRequest) (*cordonv1.RunResponse, error) {
	req := clone(run)
	req.Sandbox = s.ref
	var resp *cordonv1.RunResponse
	err := s.client.withRequestID(&req.RequestId, func() (err error) {
		resp, err = s.client.rpc.Run(ctx, req)
		return s.client.translate(ctx, err)
	})
	return resp, err
}

// Argv converts a program and its arguments for [cordonv1.Command].
func Argv(args ...string) [][]byte {
	argv := make([][]byte, len(args))
	for i, arg := range args {
		argv[i] = []byte(arg)
	}
	return argv
}
