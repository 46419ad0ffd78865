package policy

import (
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/scope"
)

func parsedBy(t *testing.T, parse func(string) (Rule, string, error), entries ...string) (rules []Rule) {
	t.Helper()
	for _, entry := range entries {
		r, _, err := parse(entry)
		if err != nil {
			t.Fatal(err)
		}
		rules = append(rules, r)
	}
	return rules
}

func TestARuleWithAMethodOrAPathHasOneSpelling(t *testing.T) {
	for entry, want := range map[string]string{
		"GET https://A.Test./repos/acme/**": "GET https://a.test/repos/acme/**",
		"head,get,GET  https://a.test:443":  "GET,HEAD https://a.test/**",
		"wss://*.a.test:8443/x?token=1":     "https://*.a.test:8443/x",
		"http://127.0.0.1:8080/a%20b%2cc":   "http://localhost:8080/a%20b%2Cc",
		"GET https://[2001:db8::7]/.":       "GET https://[2001:db8::7]/.",
		"https://a.test/group%2fapp/**":     "https://a.test/group%2Fapp/**",
		"https://a.test/":                   "a.test:443",
		"git+https://a.test/@org/x.git/**":  "https://a.test/@org/x.git/**",
	} {
		if got := parsedBy(t, Parse, entry)[0]; got.String() != want || parsedBy(t, Parse, want)[0] != got {
			t.Errorf("%q became %q, want %q", entry, got, want)
		}
	}
	for entry, cause := range map[string]string{
		"GET a.test": "needs a URL", "GET ssh://a.test/x": "needs a URL", "TRACE https://a.test": "never passes", "* https://a.test": "not one HTTP method",
		"https://a.test/a/../b": "segment", "https://a.test/**/x/**": "used once", "https://a.test/a%252fb": "percent sign",
		"https://a.test/x,https://b.test": "one host", "https://a.test/ b.test": "one host", "GET, https://a.test": "not one HTTP method",
	} {
		if _, _, err := Parse(entry); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q: got %v, want %q", entry, err, cause)
		}
	}
}

func TestRequestsAreJudgedInTheOrderOfTheLists(t *testing.T) {
	p, err := New(Operator{Floor: parsedBy(t, Parse, "GET https://floor.test/x")}, Request{
		Mode:  Allowlist,
		Allow: parsedBy(t, Parse, "GET https://a.test/repos/acme/**", "POST https://a.test/search", "a.test:22", "b.test", "c.test", "GET https://c.test/x"),
		Deny:  parsedBy(t, ParseDeny, "https://a.test/repos/acme/private/**", "DELETE https://b.test", "GET https://b.test/admin/**"),
	})
	if err != nil {
		t.Fatal(err)
	}
	at := func(host string, port uint16) Target { return Target{Name: host, Protocol: TCP, Port: port} }
	for target, want := range map[Target]bool{
		at("a.test", 443): true, at("b.test", 443): true, at("b.test", 80): true, at("floor.test", 443): true,
		at("a.test", 22): false, at("b.test", 22): false, at("c.test", 443): false,
	} {
		if p.Inspects(target) != want || !p.Decide(target).Allowed {
			t.Errorf("%s: inspected %v, allowed %v", target, !want, p.Decide(target).Allowed)
		}
	}
	for request, want := range map[string]bool{
		"GET a.test /repos/acme": true, "GET a.test /repos/acme/app": true, "POST a.test /search": true, "PUT b.test /admin": true, "GET b.test /administer": true,
		"POST c.test /y": true, "GET floor.test /x": true, "GET floor.test /y": false,
		"POST a.test /repos/acme/app": false, "get a.test /repos/acme": false, "GET a.test /repos/other": false, "GET a.test /repos%2facme": false, "POST a.test /search/": false,
		"GET a.test /repos/acme/private/x": false, "GET a.test /repos/acme/PRIVATE": false, "GET a.test /repos/acme//private": false, "GET a.test /repos/acme/private;x/y": false,
		"GET a.test /repos/acme/;%2Fx/private/y": false, "DELETE b.test /": false, "delete b.test /x": false, "HEAD b.test /admin": false, "GET b.test /%2561dmin": false, "GET b.test /admin%5cx": false, "GET b.test /admin./x": false,
	} {
		f := strings.Fields(request)
		if got := p.DecideRequest(at(f[1], 443), f[0], f[2]); got.Allowed != want {
			t.Errorf("%s: %+v", request, got)
		}
	}
	if p.DecideRequest(at("b.test", 80), "GET", "/admin").Allowed {
		t.Error("a path that is denied over https is open over http")
	}
}

func TestACeilingWithAPathPermitsOnlyWhatIsBeneathIt(t *testing.T) {
	ceiling := Ceiling{Rules: Only(parsedBy(t, Parse, "GET,HEAD https://a.test/pub/**", "b.test", "http://localhost:81/x")...)}
	g := ceiling.Grantor()
	for entry, want := range map[string]bool{
		"GET https://a.test/pub/x/**": true, "HEAD https://a.test/pub": true, "POST https://b.test/x": true, "GET http://localhost:81/x": true,
		"a.test:443": false, "https://a.test/pub/x": false, "GET https://a.test/public": false, "GET https://a.test": false, "localhost:81": false,
	} {
		if g.Permits(parsedBy(t, Parse, entry)[0]) != want {
			t.Errorf("%s is permitted: %v", entry, !want)
		}
	}
	for entry, want := range map[string][]string{"a.test": {"GET,HEAD https://a.test/pub/**"}, "POST https://*.test/x": {"POST https://b.test/x"}} {
		if got := g.NarrowRule(parsedBy(t, Parse, entry)[0]); !slices.Equal(got, parsedBy(t, Parse, want...)) {
			t.Errorf("%s was narrowed to %v, want %v", entry, got, want)
		}
	}
}

func TestTheOperatorsDenyListNamesWholeHosts(t *testing.T) {
	if r, err := ParseWholeHost("https://a.test/x"); err != nil || r.String() != "a.test" {
		t.Errorf("got %q, %v", r, err)
	}
	if _, err := ParseWholeHost("POST https://a.test"); err == nil {
		t.Error("a method was accepted")
	}
}

func FuzzBindingRulesRoundTripAndDenyWhatTheyWouldAllow(f *testing.F) {
	f.Add("GET https://a.test/x/*.git/**", "https://a.test/x/a.git/b", "GET", "/x/a.git/b")
	f.Add("ws://a.test:443/a%20b", "GET http://a.test:443/.", "PUT", "/a%20b")
	f.Fuzz(func(t *testing.T, entry, otherEntry, method, path string) {
		r, _, err := Parse(entry)
		if err != nil || !r.Binds() {
			return
		}
		for _, parse := range []func(string) (Rule, string, error){Parse, ParseDeny} {
			if again, notice, err := parse(r.String()); len(r.String()) <= maxEntryLen && (again != r || notice != "" || err != nil) {
				t.Fatalf("%q became %q, and then %q: %s %v", entry, r, again, notice, err)
			}
		}
		if !strings.HasPrefix(path, "/") || scope.CheckPath(path) != nil {
			return
		}
		if r.requests.Match(method, path) && method == strings.ToUpper(method) && !r.requests.MayMatch(method, path) {
			t.Fatalf("%q allows %s %q, and would not deny it", r, method, path)
		}
		if other, _, err := Parse(otherEntry); err == nil && r.Covers(other) && other.requests.Match(method, path) && !r.requests.Match(method, path) {
			t.Fatalf("%q covers %q, but not %s %q", r, other, method, path)
		}
	})
}
