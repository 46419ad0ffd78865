package scope

import (
	"net/url"
	"path"
	"strings"
	"testing"
)

func TestPathMustMatchHoweverAServerReadsIt(t *testing.T) {
	scope := Scope{Paths: []string{"/", "/v1/messages", "/repos/*.git/**", "/npm/**", "/files/**/*.tgz", "/p/group%2Fapp/**"}}
	for escaped, want := range map[string]bool{
		"": true, "/": true, "/v1/messages": true, "/v1/m%65ssages": true, "/repos/a.git": true, "/repos/a.git/info/refs": true, "/npm/@a%2fb": true,
		"/files/a.tgz": true, "/files/@a%2fb/-/c.tgz": true, "/files": false, "/files/a.tgz/b": false, "/files/key%3f/a.tgz": false,
		"/p/group%2fapp/x": true, "/p/group/app/x": false, "/p/group%2fapp%2fother/x": false,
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
