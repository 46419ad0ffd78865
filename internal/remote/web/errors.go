// Package web has what all of cordon-api's HTTP handlers share: errors with their
// statuses, JSON bodies, pages of lists, and bounds on slow clients. It needs no privilege.
package web

import (
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"slices"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/spec"
)

// Error is a failed request, in the form in which E2B's SDK reads it.
type Error struct {
	Status  int    `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// Errorf returns an *Error.
func Errorf(status int, format string, args ...any) error {
	return &Error{status, fmt.Sprintf(format, args...)}
}

// Invalid returns an error with the status 400.
func Invalid(format string, args ...any) error {
	return Errorf(http.StatusBadRequest, format, args...)
}

// Unsupported refuses an option by its name.
func Unsupported(option, why string) error {
	return Invalid("%s is not supported: %s", option, why)
}

// statusClientGone is for the audit log and the metrics. No client is left to read it.
const statusClientGone = 499

// NolockKey is the metadata by which a sandbox writes to its volumes beside others that cannot see its locks.
const NolockKey = "cordon/nolock"

// AsError gives any error its status. The supervisor's limits are the whole node's, so
// reaching one is 503, and 429 is left for a key's own quotas.
func AsError(err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return &Error{known.Status, err.Error()}
	}
	status := http.StatusInternalServerError
	if failure, ok := errors.AsType[*client.Error](err); ok {
		status = statusOf(failure.Reason)
		if slices.ContainsFunc(failure.Advice, func(a *cordonv1.Advice) bool { return a.GetValues()["field"] == spec.NolockField }) {
			return &Error{status, fmt.Sprintf("%s; pause or kill that sandbox, or if no file has two writers create each with the metadata {%q: \"true\"}", Cause(err), NolockKey)}
		}
	}
	switch {
	case errors.Is(err, client.ErrUnreachable):
		// Its text has the socket's path, and advice for the operator.
		return &Error{http.StatusServiceUnavailable, "this node's supervisor does not answer"}
	case IsDiskFull(err):
		status = http.StatusInsufficientStorage
	case errors.Is(err, context.DeadlineExceeded):
		status = http.StatusGatewayTimeout
	case errors.Is(err, context.Canceled):
		status = statusClientGone
	}
	return &Error{status, Cause(err)}
}

// IsDiskFull reports whether a write has found no space in a sandbox or a volume.
func IsDiskFull(err error) bool {
	failure, ok := errors.AsType[*client.Error](err)
	return ok && errors.Is(err, client.ErrQuotaExceeded) && strings.HasPrefix(failure.Message, "cannot write")
}

// Cause returns an error's text without the supervisor's advice, which names calls and fields that E2B's SDK does not have.
func Cause(err error) string {
	text := err.Error()
	if failure, ok := errors.AsType[*client.Error](err); ok {
		for _, advice := range failure.Advice {
			if before, _, found := strings.Cut(text, advice.GetText()); found && strings.Contains(before, "; ") {
				text = before[:strings.LastIndex(before, "; ")]
			}
		}
	}
	return text
}

func statusOf(reason cordonv1.ErrorReason) int {
	switch reason {
	case cordonv1.ErrorReason_ERROR_REASON_INVALID_ARGUMENT, cordonv1.ErrorReason_ERROR_REASON_FILE_FAILED,
		cordonv1.ErrorReason_ERROR_REASON_IMAGE_UNAVAILABLE:
		return http.StatusBadRequest
	case cordonv1.ErrorReason_ERROR_REASON_PERMISSION_DENIED, cordonv1.ErrorReason_ERROR_REASON_POLICY_CONFLICT:
		return http.StatusForbidden
	case cordonv1.ErrorReason_ERROR_REASON_SANDBOX_NOT_FOUND, cordonv1.ErrorReason_ERROR_REASON_COMMAND_NOT_FOUND,
		cordonv1.ErrorReason_ERROR_REASON_PATH_NOT_FOUND, cordonv1.ErrorReason_ERROR_REASON_VOLUME_NOT_FOUND,
		cordonv1.ErrorReason_ERROR_REASON_SNAPSHOT_NOT_FOUND:
		return http.StatusNotFound
	case cordonv1.ErrorReason_ERROR_REASON_ALREADY_EXISTS, cordonv1.ErrorReason_ERROR_REASON_SANDBOX_NOT_RUNNING,
		cordonv1.ErrorReason_ERROR_REASON_VOLUME_IN_USE:
		return http.StatusConflict
	case cordonv1.ErrorReason_ERROR_REASON_HOST_UNSUPPORTED, cordonv1.ErrorReason_ERROR_REASON_UNKNOWN_FIELD:
		return http.StatusNotImplemented
	case cordonv1.ErrorReason_ERROR_REASON_PORT_UNREACHABLE:
		return http.StatusBadGateway
	case cordonv1.ErrorReason_ERROR_REASON_QUOTA_EXCEEDED, cordonv1.ErrorReason_ERROR_REASON_SHUTTING_DOWN:
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}

// Handler serves a request, or returns an error before it has written anything.
type Handler func(w http.ResponseWriter, r *http.Request) error

func (h Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := h(w, r); err != nil {
		Drain(r)
		Fail(w, r, err)
	}
}

// maxDrained bounds what Drain reads.
const maxDrained = 1 << 30

// Drain reads the rest of a key's upload that has failed. Otherwise a client that is still
// sending would get a broken connection in place of the reason.
func Drain(r *http.Request) {
	kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	isUpload := r.ContentLength > 0 || kind == "application/octet-stream" || kind == "multipart/form-data"
	if body, ok := r.Body.(*timedBody); ok && isUpload && NoteOf(r).Key != "" && !body.failed {
		_, _ = io.CopyN(io.Discard, body, maxDrained)
	}
}

// Fail answers with an error, and notes it for the audit log.
func Fail(w http.ResponseWriter, r *http.Request, err error) {
	NoteOf(r).Error = err.Error()
	failure := AsError(err)
	_ = Reply(w, failure.Status, failure) // An Error always encodes.
}

// ErrStopping is the cause with which a request's context ends when the server will wait for it no longer.
var ErrStopping = Errorf(http.StatusServiceUnavailable, "cordon-api is stopping")
