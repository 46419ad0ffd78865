package broker

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/child/broker/coding"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/login"
)

// isTokenRequest reports whether a request is to the token endpoint of e's login.
func (e *endpoint) isTokenRequest(x *exchange) bool {
	return e.Login != nil && e.tokenRule.Reaches(x.target) && e.tokenRule.Requests().Match(x.request.Method, x.path)
}

// A tokenTransport carries a request to a login's token endpoint. It puts the real refresh token
// in the request, keeps the tokens of the reply, and passes placeholders on.
type tokenTransport struct {
	*endpoint
	state *loginState
	x     *exchange
}

// RoundTrip implements http.RoundTripper.
func (t tokenTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	var body []byte
	var err error
	if r.Body != nil {
		if body, err = readBounded(r.Body); err != nil {
			return nil, err
		}
	}
	// The server may spend the refresh token at once, so its reply must be read even if the client hangs up.
	t.state.refreshing.Lock()
	defer t.state.refreshing.Unlock()
	r = r.Clone(context.WithoutCancel(r.Context()))
	r.Header.Del("Accept-Encoding")

	save := gatewaymsg.LoginRequest{Step: gatewaymsg.LoginOwn}
	request, _ := parseFields(body)
	if request.text("grant_type") == "refresh_token" && request.text("refresh_token") == t.Login.RefreshPlaceholder {
		old, err := t.state.step(gatewaymsg.LoginLock)
		if err != nil {
			return nil, err
		}
		save = gatewaymsg.LoginRequest{Step: gatewaymsg.LoginUnlock, Replaces: old.Refresh}
		body = asRefresh(r, request, old.Refresh)
	}
	res, tokens, err := t.exchange(r, body)
	if tokens.Access != "" {
		tokens.Refresh = cmp.Or(tokens.Refresh, save.Replaces)
		save.Tokens = tokens
		t.state.note(tokens, &save)
		if saveErr := t.state.save(true); saveErr != nil {
			t.x.failed(fmt.Errorf("the new tokens are in use, but not yet saved: %w", saveErr))
			go t.state.keepSaving()
		}
	} else if save.Step == gatewaymsg.LoginUnlock {
		_, _ = t.state.ask(save, false) // the lock also ends with its supervisor
	}
	t.x.secrets = slices.Concat(t.x.secrets, t.state.secrets())
	return res, err
}

// asRefresh makes r a plain refresh with the real token, and returns its body. Any other parameter
// could narrow the user's login, or have the server answer with the tokens of another.
func asRefresh(r *http.Request, request fields, refreshToken string) []byte {
	maps.DeleteFunc(request.values, func(name string, _ any) bool {
		return !slices.Contains([]string{"grant_type", "resource", "audience"}, name) && !strings.HasPrefix(name, "client_")
	})
	request.values["refresh_token"] = refreshToken
	r.URL.RawQuery = ""
	r.Header.Del("Content-Encoding")
	r.Header.Set("Content-Type", request.contentType())
	return request.encode()
}

// exchange sends a request, and returns the reply with placeholders in it, and the tokens that they stand for.
func (t tokenTransport) exchange(r *http.Request, body []byte) (_ *http.Response, tokens login.Tokens, _ error) {
	ctx, cancel := context.WithTimeout(r.Context(), gatewaymsg.RefreshTimeout)
	defer cancel()
	r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	res, err := t.link.transport.RoundTrip(r.WithContext(ctx))
	if err != nil {
		return nil, tokens, err
	}
	defer res.Body.Close()
	decoder := coding.NewDecoder(res.Body, res.Header.Get("Content-Encoding"))
	for body = nil; err == nil && len(body) <= login.MaxFileBytes; {
		p := decoder.Next()
		body, err = append(body, p.Plain...), p.Err
	}
	if !errors.Is(err, io.EOF) {
		return nil, tokens, cmp.Or(err, errTooLong)
	}
	if reply, ok := parseFields(body); ok && reply.text("access_token") != "" {
		tokens = login.Tokens{Access: reply.text("access_token"), Refresh: reply.text("refresh_token"), ID: reply.text("id_token")}
		if seconds, err := strconv.ParseFloat(reply.text("expires_in"), 64); err == nil && seconds > 0 {
			tokens.Expires = time.Now().Unix() + int64(min(seconds, 1e10))
		}
		if err := tokens.Check(); err != nil {
			return nil, login.Tokens{}, err
		}
		t.hideTokens(reply.values)
		body = reply.encode()
	} else if res.StatusCode < http.StatusMultipleChoices && bytes.Contains(bytes.ToLower(body), []byte("token")) && reply.text("error") == "" {
		return nil, tokens, errors.New("its reply is not OAuth's, and may hold a token, so it was withheld")
	}
	res.Header.Del("Content-Encoding")
	res.Header.Set("Content-Length", strconv.Itoa(len(body)))
	res.Body, res.ContentLength, res.Trailer = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	return res, tokens, nil
}

// hideTokens replaces the tokens in a reply, at any depth.
func (t tokenTransport) hideTokens(value any) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			t.hideTokens(item)
		}
	case map[string]any:
		for name, inner := range value {
			switch text := (fields{values: value}).text(name); {
			case text == "":
				t.hideTokens(inner)
			case name == "access_token":
				value[name] = t.Placeholder
			case name == "refresh_token":
				value[name] = t.Login.RefreshPlaceholder
			case name == "id_token":
				value[name] = login.Unsigned(text)
			}
		}
	}
}

var errTooLong = fmt.Errorf("a request to a token endpoint, and its reply, can have %d bytes", login.MaxFileBytes)

func readBounded(r io.Reader) ([]byte, error) {
	body, err := io.ReadAll(io.LimitReader(r, login.MaxFileBytes+1))
	if len(body) > login.MaxFileBytes {
		return nil, errTooLong
	}
	return body, err
}

// fields are the parameters of a token request or its reply, which servers take and give as JSON or as a form.
type fields struct {
	values map[string]any
	isForm bool
}

func parseFields(body []byte) (fields, bool) {
	if object, err := login.ParseObject(body); err == nil {
		return fields{values: object}, true
	}
	form, err := url.ParseQuery(strings.TrimSpace(string(body)))
	f := fields{values: map[string]any{}, isForm: true}
	for name := range form {
		f.values[name] = form.Get(name)
	}
	return f, err == nil
}

// text returns a field that is a string or a number, or else "".
func (f fields) text(name string) string {
	switch value := f.values[name].(type) {
	case string:
		return value
	case json.Number:
		return value.String()
	}
	return ""
}

func (f fields) contentType() string {
	if f.isForm {
		return "application/x-www-form-urlencoded"
	}
	return "application/json"
}

func (f fields) encode() []byte {
	if !f.isForm {
		text, _ := json.Marshal(f.values) // they were read from JSON
		return text
	}
	form := url.Values{}
	for name := range f.values {
		form.Set(name, f.text(name))
	}
	return []byte(form.Encode())
}
