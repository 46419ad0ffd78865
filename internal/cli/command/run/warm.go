package run

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// WarmMessages has protobuf build its tables for the messages of a run, in the
// order of their use. It would otherwise do so at each one's first use, which
// takes a tenth of a short run's time while the other processors are idle.
func WarmMessages() {
	for _, m := range []proto.Message{
		&cordonv1.Spec{}, &cordonv1.Network{}, &cordonv1.Lifetime{}, &cordonv1.LaunchRequest{},
		&cordonv1.LaunchResponse{}, &cordonv1.Sandbox{}, &cordonv1.Limits{}, &cordonv1.Workspace{}, &cordonv1.User{}, &timestamppb.Timestamp{},
		&cordonv1.ExecRequest{}, &cordonv1.ExecStart{}, &cordonv1.Command{}, &cordonv1.Input{},
		&cordonv1.ExecResponse{}, &cordonv1.CommandInfo{}, &cordonv1.Result{}, &cordonv1.Usage{}, &durationpb.Duration{},
		&cordonv1.TeardownRequest{}, &cordonv1.TeardownResponse{}, &cordonv1.Counters{},
	} {
		proto.Size(m)
	}
}
