package broker

import (
	"errors"
	"net/http"
	"sync"
)

// ErrOverQuota marks bytes that the sandbox's quotas leave no room for.
var ErrOverQuota = errors.New("the sandbox's quota of bytes to send has no room for it")

// A Quota is what the sandbox may still send to one upstream.
type Quota interface {
	// Take charges for all of n bytes, or for none and returns an ErrOverQuota.
	Take(n int64) error
	// Return undoes the charge for n bytes that were never sent.
	Return(n int64)
}

// An allowance charges one request's bytes to a Quota, which may be nil. The request's
// known size is prepaid, so that a request that does not fit is never started.
type allowance struct {
	quota Quota

	mu      sync.Mutex
	prepaid int64
	refused error
}

// prepay charges for n bytes that are yet to be sent.
func (a *allowance) prepay(n int64) error {
	if a.quota == nil {
		return nil
	}
	err := a.quota.Take(n)
	if err == nil {
		a.prepaid = n
	}
	return err
}

// spend charges for n bytes that are about to be sent, and returns an error if they
// may not be.
func (a *allowance) spend(n int64) error {
	if a.quota == nil {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	covered := min(n, a.prepaid)
	if a.prepaid -= covered; covered < n && a.refused == nil {
		a.refused = a.quota.Take(n - covered)
	}
	return a.refused
}

// err returns why spend has failed, if it has.
func (a *allowance) err() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.refused
}

// settle refunds the bytes that were prepaid and not sent.
func (a *allowance) settle() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.prepaid > 0 {
		a.quota.Return(a.prepaid)
		a.prepaid = 0
	}
}

// headSize returns the size of a request's line and headers, as HTTP/1.1 writes them.
// The route's credential is not among them, so a quota tells nothing of its length.
func headSize(r *http.Request) int64 {
	size := len(r.Method) + len(r.RequestURI) + len("  HTTP/1.1\r\n\r\n")
	for name, values := range r.Header {
		for _, value := range values {
			size += len(name) + len(value) + len(": \r\n")
		}
	}
	return int64(size)
}
