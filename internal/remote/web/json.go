package web

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"
)

// MaxJSON is the size of the largest JSON body.
const MaxJSON = 1 << 20

// jsonTimeout bounds the whole of a JSON body, however steadily it trickles.
const jsonTimeout = 30 * time.Second

// ReadJSON returns the bytes of a request's JSON body.
func ReadJSON(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if body, ok := r.Body.(*timedBody); ok {
		body.deadline = time.Now().Add(jsonTimeout)
	}
	text, err := io.ReadAll(http.MaxBytesReader(w, r.Body, MaxJSON))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, Errorf(http.StatusRequestEntityTooLarge, "the request's body is larger than %d bytes", MaxJSON)
	} else if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, Errorf(http.StatusRequestTimeout, "the request's body came too slowly")
	} else if err != nil {
		return nil, Invalid("reading the request's body: %v", err)
	}
	return text, nil
}

// Decode stores a request's JSON body, if it has one, in a struct. It refuses a field that the
// struct lacks, so that no option is ignored.
func Decode(w http.ResponseWriter, r *http.Request, into any) error {
	text, err := ReadJSON(w, r)
	if err != nil || len(text) == 0 {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	if err = decoder.Decode(into); err == nil {
		if len(bytes.TrimSpace(text[decoder.InputOffset():])) > 0 {
			return Invalid("the request's body has text after its JSON value")
		}
		return nil
	}
	if name, ok := strings.CutPrefix(err.Error(), "json: unknown field "); ok {
		return Invalid("the option %s is not supported", name)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && mismatch.Field != "" {
		return Invalid("%s cannot be this %s", mismatch.Field, mismatch.Value)
	}
	return Invalid("the request's body is not a JSON object: %v", err)
}

// OnlyParameters refuses a request whose query has any parameter but these.
func OnlyParameters(r *http.Request, names ...string) error {
	for name := range r.URL.Query() {
		if !slices.Contains(names, name) {
			return Invalid("the option %q is not supported", name)
		}
	}
	return nil
}

// Reply answers with a value as JSON, or with no body if it is nil. It returns an error only if it has written nothing.
func Reply(w http.ResponseWriter, status int, value any) error {
	if value == nil {
		w.WriteHeader(status)
		return nil
	}
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write(text) // The client has gone.
	return nil
}
