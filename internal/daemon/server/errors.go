package server

import (
	"context"
	"errors"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/errdefs"
)

const (
	errorDomain = "cordon"
	// maxAdviceBytes bounds the advice in a status, which a header carries.
	maxAdviceBytes = 1500
)

var errPanicked = errors.New("the supervisor failed on this request; its log has the details")

func codeOf(reason errdefs.Reason) codes.Code {
	switch reason {
	case errdefs.InvalidArgument, errdefs.UnknownField:
		return codes.InvalidArgument
	case errdefs.PathNotFound, errdefs.SandboxNotFound, errdefs.CommandNotFound, errdefs.AskNotFound, errdefs.ScheduleNotFound, errdefs.VolumeNotFound,
		errdefs.SnapshotNotFound:
		return codes.NotFound
	case errdefs.PermissionDenied, errdefs.PolicyConflict:
		return codes.PermissionDenied
	case errdefs.AlreadyExists:
		return codes.AlreadyExists
	case errdefs.QuotaExceeded:
		return codes.ResourceExhausted
	case errdefs.SandboxNotRunning, errdefs.PortUnreachable, errdefs.HostUnsupported,
		errdefs.FileFailed, errdefs.ExportFailed, errdefs.ImageUnavailable, errdefs.ScheduleRunning, errdefs.VolumeInUse, errdefs.MemoryUnusable:
		return codes.FailedPrecondition
	case errdefs.Conflict:
		return codes.Aborted
	case errdefs.ShuttingDown:
		return codes.Unavailable
	default:
		return codes.Internal
	}
}

// toStatus is the one place where an error becomes a gRPC status.
func (s *Server) toStatus(method string, err error) error {
	classified, ok := errors.AsType[*errdefs.Error](err)
	if !ok {
		if _, isStatus := status.FromError(err); isStatus {
			return err
		}
		if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
			return status.FromContextError(err).Err()
		}
		s.log.Error("a call failed", "method", method, "error", err)
		classified = &errdefs.Error{Reason: "INTERNAL", Err: err}
	}
	info := &errdetails.ErrorInfo{Domain: errorDomain, Reason: string(classified.Reason)}
	if classified.Field != "" {
		info.Metadata = map[string]string{"field": classified.Field}
	}
	details := []protoadapt.MessageV1{info}
	for _, a := range adviceWithin(advice.Of(err), maxAdviceBytes) {
		details = append(details, a)
	}
	code := codeOf(classified.Reason)
	if code == codes.InvalidArgument {
		problems, ok := errors.AsType[errdefs.Problems](err)
		if !ok {
			problems = errdefs.Problems{classified}
		}
		var bad errdetails.BadRequest
		for _, p := range problems {
			bad.FieldViolations = append(bad.FieldViolations, &errdetails.BadRequest_FieldViolation{Field: p.Field, Description: shorten(p.Err, 200)})
		}
		details = append(details, &bad)
	}
	st, detailsErr := status.New(code, shorten(err, 1500)).WithDetails(details...)
	if detailsErr != nil {
		return status.Error(code, shorten(err, 1500))
	}
	return st.Err()
}

// shorten keeps a status within the 8 KiB of headers that some clients accept.
func shorten(err error, limit int) string {
	return strings.ToValidUTF8(clip.Middle(err.Error(), limit, " ... "), "?")
}

func invalid(field, format string, args ...any) error {
	return errdefs.New(errdefs.InvalidArgument, field, format, args...)
}
