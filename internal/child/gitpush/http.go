package gitpush

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

const (
	uploadPack, receivePack = "git-upload-pack", "git-receive-pack"
	// maxBatchBytes bounds a request for Git LFS objects, which has at most a few hundred.
	maxBatchBytes = 1 << 20
)

// IsPush reports whether a request to a remote is for its receive-pack.
func IsPush(r *http.Request) bool { return strings.HasSuffix(r.URL.Path, "/"+receivePack) }

// CheckRequest returns an error if a request to a remote may not have the user's credential. A
// push that it accepts must go through a Transport. readBody returns the request's whole body.
func CheckRequest(r *http.Request, patterns []string, readBody func(limit int) ([]byte, error)) error {
	reads := r.Method == http.MethodGet && !strings.Contains(r.URL.Query().Get("service"), "receive")
	switch path := r.URL.Path; {
	case r.Method == http.MethodPost && strings.HasSuffix(path, "/info/lfs/objects/batch"):
		body, err := readBody(maxBatchBytes)
		var batch struct{ Operation string }
		// The word must not be there for a server that reads the JSON in another way.
		reads = err == nil && json.Unmarshal(body, &batch) == nil && batch.Operation == "download" && r.URL.RawQuery == "" &&
			!bytes.Contains(body, []byte(`"upload"`)) && !bytes.Contains(body, []byte(`\`))
	case r.Method == http.MethodPost && strings.Contains(path, "/info/lfs/locks"):
		if reads = strings.HasSuffix(path, "/info/lfs/locks/verify"); !reads {
			return &Refusal{Reason: "Git LFS locks cannot be changed with the user's credential"}
		}
	case r.Method == http.MethodPost && !strings.Contains(path, "/info/lfs/"):
		reads = strings.HasSuffix(path, "/"+uploadPack)
	}
	if !reads && len(patterns) == 0 {
		return ErrOff
	}
	return nil
}

// A Transport carries a push over HTTP.
type Transport struct {
	Next     http.RoundTripper
	Patterns []string
	// Refused is called before the client can see a refusal.
	Refused func(*Refusal)
}

// RoundTrip implements http.RoundTripper.
func (t Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Body == nil || r.Header.Get("Content-Encoding") != "" {
		return nil, errMalformed
	}
	in := bufio.NewReader(r.Body)
	push, err := Read(in)
	if err != nil {
		return nil, err
	}
	var res *http.Response
	if err = push.Check(t.Patterns); err == nil {
		res, err = t.forward(r, push, in)
	}
	refusal, refused := errors.AsType[*Refusal](err)
	if !refused {
		return res, err
	}
	t.Refused(refusal)
	_, _ = io.Copy(io.Discard, in) // git reads no answer before it has sent all
	report := push.Report(refusal)
	return &http.Response{
		StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/x-" + receivePack + "-result"}},
		Body: io.NopCloser(bytes.NewReader(report)), ContentLength: int64(len(report)), Request: r,
	}, nil
}

func (t Transport) forward(r *http.Request, push *Push, in *bufio.Reader) (*http.Response, error) {
	body, feed := io.Pipe()
	forwarded := make(chan error, 1)
	go func() {
		err := push.Forward(feed, in, func(request []byte) (io.ReadCloser, error) { return t.fetch(r, request) })
		forwarded <- err
		feed.CloseWithError(err)
	}()
	out := r.Clone(r.Context())
	out.Body = body
	res, err := t.Next.RoundTrip(out)
	if err == nil && res.StatusCode != http.StatusOK {
		return res, nil
	}
	// A server may begin its answer before it has the pack.
	if refusal, refused := errors.AsType[*Refusal](<-forwarded); refused {
		if err == nil {
			_ = res.Body.Close() // the answer is Report's
		}
		return nil, refusal
	}
	return res, err
}

// fetch sends a request to the upload-pack beside the receive-pack of push, with push's credential.
func (t Transport) fetch(push *http.Request, request []byte) (io.ReadCloser, error) {
	r := push.Clone(push.Context())
	for _, path := range []*string{&r.URL.Opaque, &r.URL.Path, &r.URL.RawPath} {
		if base, ok := strings.CutSuffix(*path, receivePack); ok {
			*path = base + uploadPack
		}
	}
	r.URL.RawQuery = ""
	r.Header = http.Header{
		"Authorization": push.Header["Authorization"], "User-Agent": {"git/cordon"},
		"Content-Type": {"application/x-" + uploadPack + "-request"}, "Accept": {"application/x-" + uploadPack + "-result"},
	}
	r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(request)), int64(len(request)), nil
	res, err := t.Next.RoundTrip(r)
	if err != nil {
		return nil, errors.New("the server cannot be reached") // the cause may quote the request
	}
	if res.StatusCode != http.StatusOK {
		return nil, errors.Join(fmt.Errorf("the server answered a fetch with status %d", res.StatusCode), res.Body.Close())
	}
	return res.Body, nil
}
