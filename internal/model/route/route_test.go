package route

import (
	"fmt"
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/errdefs"
)

func TestURLIsMadeCanonicalOrRefused(t *testing.T) {
	for text, want := range map[string]string{
		"HTTPS://A.Test.:443/v1/": "https://a.test/v1", "https://a.test:8443": "https://a.test:8443", "https://[2001:DB8::1]/a b": "https://[2001:db8::1]/a%20b",
		"a.test": "", "https://": "", "https://*.a.test": "", "https://a.test:0": "", "https://a.test/v1/..": "", "https://a.test/#": "", "wss://a.test": "",
	} {
		if got, err := canonicalURL(text); got != want || (err == nil) != (want != "") {
			t.Errorf("%s became %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestBasicSecretMayBringItsOwnUser(t *testing.T) {
	for secret, want := range map[Secret]string{"me:pw": "Basic bWU6cHc=", "pw": "Basic eC1hY2Nlc3MtdG9rZW46cHc="} {
		r := Route{Upstream: Upstream{Form: Basic}, Secret: secret}
		if got := r.Credential(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		if printed := fmt.Sprintf("%v %+v %#v", r, r, r); strings.Contains(printed, "pw") {
			t.Errorf("a route prints as %s", printed)
		}
	}
}

func TestPathMustMatchHoweverAServerReadsIt(t *testing.T) {
	scope := Scope{Paths: []string{"/", "/v1/messages", "/repos/*.git/**", "/npm/**"}}
	for escaped, want := range map[string]bool{
		"": true, "/": true, "/v1/messages": true, "/v1/m%65ssages": true, "/repos/a.git": true, "/repos/a.git/info/refs": true, "/npm/@a%2fb": true,
		"/v1/messages/": false, "/v1%2fmessages": false, "/V1/messages": false, "//v1/messages": false, "/npmx": false,
		"/repos/admin%2fa.git": false, "/repos/admin%252fa.git": false, "/repos/admin;.git": false, "/repos/admin%3f.git": false,
	} {
		if scope.PermitsPath(escaped) != want {
			t.Errorf("%q is permitted: %v", escaped, !want)
		}
	}
}

func FuzzAcceptedPathStaysBeneathItsPattern(f *testing.F) {
	for _, seed := range []string{"/in/a", "/in/../out", "/in/%2e%2e/out", "/in/..%5cout", "/in/%252e%252e%252fout", "/in/..;/out", "/in/100%25", "/in//x"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, escaped string) {
		if !strings.HasPrefix(escaped, "/") || CheckPath(escaped) != nil || !(Scope{Paths: []string{"/in/**"}}).PermitsPath(escaped) {
			return
		}
		for seen, err := url.PathUnescape(escaped); err == nil; seen, err = url.PathUnescape(seen) {
			if resolved := path.Clean(strings.ReplaceAll(seen, `\`, "/")); !strings.HasPrefix(resolved+"/", "/in/") {
				t.Fatalf("%q leads to %q", escaped, resolved)
			}
			if !strings.Contains(seen, "%") {
				break
			}
		}
	})
}

func FuzzNormalizedUpstreamStaysAsItIs(f *testing.F) {
	f.Add("https://A.test:8443/v1/", "x-api-key")
	f.Add("https://[::ffff:192.0.2.1]", "")
	f.Fuzz(func(t *testing.T, text, header string) {
		var problems errdefs.Problems
		once := Upstream{URL: text, Header: header}
		if once.Normalize(&problems, ""); problems.Err() != nil || len(once.URL) > maxURLBytes {
			return
		}
		twice := once
		if twice.Normalize(&problems, ""); problems.Err() != nil || twice != once || once.Target().Port == 0 {
			t.Errorf("%+v became %+v, for %v: %v", once, twice, once.Target(), problems.Err())
		}
	})
}
