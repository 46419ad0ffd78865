package server

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/daemon/schedule"
	"github.com/cordon/cordon/internal/daemon/unattended"
	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

const (
	maxReportEntries     = 64
	maxNoticeBytes       = 1 << 10
	maxReportAdviceBytes = 16 << 10
)

// ScheduleRunner returns the runner of the jobs that the API stores. Jobs and
// reports are kept in the API's JSON mapping, which never changes its meaning.
func ScheduleRunner(runner *unattended.Runner) schedule.Runner { return jobRunner{runner} }

type jobRunner struct{ runner *unattended.Runner }

func (r jobRunner) Run(ctx context.Context, d schedule.Definition, runID string) schedule.Outcome {
	job, err := storedJob(d)
	if err != nil {
		return schedule.Outcome{Err: err}
	}
	return outcomeOf(r.runner.Run(ctx, d, runID, job))
}

func (r jobRunner) Resume(ctx context.Context, d schedule.Definition, runID string) schedule.Outcome {
	// A run under way is followed to its end even if its job cannot be read.
	job, _ := storedJob(d)
	return outcomeOf(r.runner.Resume(ctx, d, runID, job))
}

// decodeJob reads a stored job. It refuses a field
// of a later release, which might be a restriction.
func decodeJob(d schedule.Definition) (*cordonv1.ScheduleJob, error) {
	var p cordonv1.ScheduleJob
	if err := protojson.Unmarshal(d.Job, &p); err != nil {
		return nil, fmt.Errorf("this supervisor cannot read the job of schedule %s: %w", d.Name, err)
	}
	return &p, nil
}

func storedJob(d schedule.Definition) (unattended.Job, error) {
	p, err := decodeJob(d)
	if err != nil {
		return unattended.Job{}, err
	}
	return jobFromProto(p)
}

func jobFromProto(p *cordonv1.ScheduleJob) (unattended.Job, error) {
	command, err := commandFromProto(p.GetCommand(), "command")
	if err == nil {
		_, err = specFromProto(p.GetSpec())
	}
	if err != nil {
		return unattended.Job{}, err
	}
	return unattended.Job{Command: command, EnvFromFiles: p.GetEnvFromFiles(), Spec: func() spec.Spec {
		sp, _ := specFromProto(proto.CloneOf(p.GetSpec())) // The same spec was converted above.
		return sp
	}}, nil
}

func encodeStored(message proto.Message) (json.RawMessage, error) {
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(message)
	if err != nil {
		return nil, err
	}
	// protojson varies its spacing on purpose.
	var compact bytes.Buffer
	err = json.Compact(&compact, text)
	return compact.Bytes(), err
}

func outcomeOf(r *unattended.Report, err error) schedule.Outcome {
	outcome := schedule.Outcome{Err: err}
	if r == nil {
		return outcome
	}
	output := func(c stdio.Chunk) *cordonv1.Output {
		return &cordonv1.Output{Data: c.Data, Offset: c.Offset, Dropped: c.Dropped}
	}
	p := &cordonv1.ScheduleRunReport{
		SandboxId: r.SandboxID, Counters: countersToProto(r.Counters), Stdout: output(r.Output[0]), Stderr: output(r.Output[1]),
		Notices: each(firstEntries(r.Notices), func(notice string) string {
			return strings.ToValidUTF8(clip.Head(notice, maxNoticeBytes), "?")
		}),
		Advice: adviceWithin(r.Advice, maxReportAdviceBytes),
	}
	p.Counters.Hosts, p.Counters.Denials = firstEntries(p.Counters.GetHosts()), firstEntries(p.Counters.GetDenials())
	if r.Result != nil {
		p.Result, outcome.ExitCode, outcome.Ended = resultToProto(*r.Result), r.Result.ExitCode, r.Ended
		p.Result.Denials, p.Result.Failures = firstEntries(p.Result.GetDenials()), firstEntries(p.Result.GetFailures())
	}
	if outcome.Report, err = encodeStored(p); err != nil && outcome.Err == nil {
		outcome.Err = fmt.Errorf("encode the report: %w", err)
	}
	return outcome
}

func firstEntries[T any](list []T) []T { return list[:min(len(list), maxReportEntries)] }
