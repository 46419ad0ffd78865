package server

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/errdefs"
)

func TestEveryReasonInTheAPIHasItsOwnCode(t *testing.T) {
	for number, name := range cordonv1.ErrorReason_name {
		reason := errdefs.Reason(strings.TrimPrefix(name, "ERROR_REASON_"))
		internal := number == 0 || reason == "INTERNAL" || reason == errdefs.LaunchFailed || reason == errdefs.TeardownIncomplete
		if (codeOf(reason) == codes.Internal) != internal {
			t.Errorf("%s maps to %v", reason, codeOf(reason))
		}
	}
}

func TestAStatusNamesEachBadFieldAndFitsInSmallHeaders(t *testing.T) {
	var problems errdefs.Problems
	for i := range 100 {
		problems.Addf(fmt.Sprintf("spec.mounts[%d]", i), "%s", strings.Repeat("é", 4000))
	}
	st := status.Convert((&Server{}).toStatus("", problems.Err()))
	info, bad := st.Details()[0].(*errdetails.ErrorInfo), st.Details()[1].(*errdetails.BadRequest)
	if st.Code() != codes.InvalidArgument || info.GetMetadata()["field"] != "spec.mounts[0]" || bad.GetFieldViolations()[1].GetField() != "spec.mounts[1]" {
		t.Errorf("code %v, %v, %v", st.Code(), info, bad)
	}
	if size := proto.Size(st.Proto())*4/3 + len(st.Message()); size > 8<<10 {
		t.Errorf("the status takes %d bytes", size)
	}
}
