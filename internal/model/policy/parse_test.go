package policy

import (
	"net/netip"
	"strings"
	"testing"
)

// failer is what *testing.T, *testing.B and *rapid.T share.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func rule(t failer, entry string) Rule {
	t.Helper()
	r, _, err := Parse(entry)
	if err != nil {
		t.Fatalf("Parse: %v", err)
	}
	return r
}

// rules parses entries separated by spaces.
func rules(t failer, entries string) []Rule {
	t.Helper()
	var out []Rule
	for entry := range strings.FieldsSeq(entries) {
		out = append(out, rule(t, entry))
	}
	return out
}

func prefixes(t failer, entries string) []netip.Prefix {
	t.Helper()
	var out []netip.Prefix
	for entry := range strings.FieldsSeq(entries) {
		p, err := ParsePrivate(entry)
		if err != nil {
			t.Fatalf("ParsePrivate: %v", err)
		}
		out = append(out, p)
	}
	return out
}

func longName(n int) string { return strings.Repeat("a.", (n-1)/2) + "zz"[:2-n%2] }

func goodEntries() map[string]string {
	return map[string]string{
		"a.test":                      "a.test",
		"A.Test.":                     "a.test",
		"_srv.a-b.test":               "_srv.a-b.test",
		"intranet":                    "intranet",
		"xn--bcher-kva.test":          "xn--bcher-kva.test",
		"1.2.3.4.test":                "1.2.3.4.test",
		"HTTPS://a.test/":             "a.test:443",
		"http://a.test":               "a.test:80",
		"https://a.test:80":           "a.test:80",
		"git+https://a.test":          "a.test:443",
		"ssh://a.test":                "a.test:22",
		"wss://[2001:db8::7]":         "[2001:db8::7]:443",
		"http://localhost":            "localhost:80",
		"Bücher.test":                 "xn--bcher-kva.test",
		"Bu\u0308cher\u3002test.":     "xn--bcher-kva.test",
		"https://*.BÜCHER.test":       "*.xn--bcher-kva.test:443",
		"_x.straße.test":              "_x.xn--strae-oqa.test",
		"\u212a.test":                 "k.test",
		"git+ssh://a.test:22":         "a.test:22",
		"https://*.a.test":            "*.a.test:443",
		"http://[2001:db8::7]:80":     "[2001:db8::7]:80",
		"*.A.test.:443":               "*.a.test:443",
		"a.test:8000-8100":            "a.test:8000-8100",
		"a.test:443-443/TCP":          "a.test:443",
		"a.test:1-65535":              "a.test/tcp",
		"a.test:123/udp":              "a.test:123/udp",
		"a.test/udp":                  "a.test/udp",
		"192.0.2.7/32":                "192.0.2.7",
		"192.0.2.0/24":                "192.0.2.0/24",
		"192.0.2.0/24:53/udp":         "192.0.2.0/24:53/udp",
		"192.0.2.0/24/udp":            "192.0.2.0/24/udp",
		"0.0.0.0/0":                   "0.0.0.0/0",
		"2001:DB8:0::7":               "2001:db8::7",
		"[2001:db8::7]":               "2001:db8::7",
		"[2001:db8::/32]:443":         "[2001:db8::/32]:443",
		"[2001:db8::/32]/udp":         "2001:db8::/32/udp",
		"LocalHost.:5432":             "localhost:5432",
		"127.0.0.1:5432":              "localhost:5432",
		"127.0.0.1/32:5432":           "localhost:5432",
		"[::1]:5432":                  "localhost:5432",
		"http://localhost:3000":       "localhost:3000",
		"localhost:1-64":              "localhost:1-64",
		"127.0.0.0/8":                 "127.0.0.0/8",
		longName(maxNameLen) + ".":    longName(maxNameLen),
		"*." + longName(maxNameLen-2): "*." + longName(maxNameLen-2),
	}
}

// badEntries maps each to the fix that its error must suggest.
func badEntries() map[string]string {
	return map[string]string{
		"":                            "leave the entry out",
		" ":                           "leave the entry out",
		"*":                           "mode public",
		"*:443":                       "mode public",
		"*a.test":                     "write *.a.test",
		"**.a.test":                   "write *.a.test",
		".a.test":                     "write *.a.test",
		"a.*.test":                    "whole label",
		"192.0.2.*":                   "192.0.2.0/24",
		"*.192.0.2.7":                 "end in a number",
		"a.test/path":                 "write https://a.test/PATH",
		"a.test:443/path":             "only /tcp or /udp",
		"a.test:443/sctp":             "only /tcp or /udp",
		"a.test,b.test":               "entry of its own",
		"a.test:80,443":               "entry of its own",
		"a.test b.test":               "no spaces",
		"a.test\n":                    "no spaces",
		"a.test\x1b[2J":               "use letters",
		"a..test":                     "extra dot",
		"a.test..":                    "extra dot",
		"--memory":                    "hyphen",
		"0x7f.1":                      "four decimal numbers",
		"2130706433":                  "four decimal numbers",
		"0X7F000001":                  "four decimal numbers",
		"192.0.2.07":                  "four decimal numbers",
		"192.0.2.7.":                  "four decimal numbers",
		"a.test:":                     "1 to 65535",
		"a.test:0":                    "1 to 65535",
		"a.test:65536":                "1 to 65535",
		"a.test:+80":                  "1 to 65535",
		"a.test:https":                "1 to 65535",
		"a.test:90-80":                "write 80-90",
		":443":                        "example.com",
		"192.0.2.7/24":                "write 192.0.2.0/24 for the network, or 192.0.2.7",
		"192.0.2.0/33":                "0 to 32",
		"2001:db8::/32:443":           "brackets",
		"[2001:db8::7":                "brackets",
		"[2001:db8::7]443":            "brackets",
		"[192.0.2.7]:80":              "brackets",
		"[fe80::1%eth0]:80":           "zone",
		"::ffff:192.0.2.7":            "write 192.0.2.7",
		"::ffff:c000:200/120":         "write 192.0.2.0/24",
		"localhost":                   "localhost:5432",
		"127.0.0.1":                   "localhost:5432",
		"::1":                         "localhost:5432",
		"tcp://localhost":             "localhost:5432",
		"b\xfccher.test":              "xn--",
		"a\u200db.test":               "xn--",
		"\uff0a.a.test":               "use letters",
		"\uff11\uff19\uff12.0.2.7":    "four decimal numbers",
		"localhost:53/udp":            "remove /udp",
		"localhost:1-65":              "at most 64",
		"app.localhost:3000":          "localhost:PORT",
		"*.localhost":                 "localhost:PORT",
		"udp://a.test:53":             "HOST:PORT/udp",
		"a.test/x://b.test":           "only the host",
		`https://a.test\.b.test`:      "use letters",
		strings.Repeat("a", 64):       "at most 63",
		longName(maxNameLen + 1):      "at most 253",
		"*." + longName(maxNameLen-1): "remove the wildcard",
	}
}

func TestEverySpellingHasOneCanonicalForm(t *testing.T) {
	for entry, want := range goodEntries() {
		r, notice, err := Parse(entry)
		if err != nil || notice != "" || r.String() != want || r != rule(t, want) {
			t.Errorf("Parse(%q) = %q, %q, %v; want %q", entry, r, notice, err, want)
		}
	}
}

func TestBadEntryIsQuotedWithAFix(t *testing.T) {
	for entry, fix := range badEntries() {
		_, _, err := Parse(entry)
		if err == nil || !strings.Contains(err.Error(), quote(entry)) || !strings.Contains(err.Error(), fix) {
			t.Errorf("Parse(%q): %v; want the entry and %q", entry, err, fix)
		}
	}
}

func TestAQueryOrAPathThatIsNotHTTPsIsDroppedWithANotice(t *testing.T) {
	for _, entry := range []string{"https://a.test:8443?s3cret", "https://a.test:8443/#s3cret", "postgres://a.test:8443/s3cret"} {
		if r, notice, err := Parse(entry); err != nil || r.String() != "a.test:8443" || !strings.Contains(notice, "was dropped") || strings.Contains(notice, "s3cret") {
			t.Errorf("Parse(%q) = %q, %q, %v", entry, r, notice, err)
		}
	}
}

func TestURLOfAnUnknownSchemeAllowsEveryPortWithANotice(t *testing.T) {
	if r, notice, err := Parse("ftp://a.test"); err != nil || r.String() != "a.test" || !strings.Contains(notice, "every TCP port") {
		t.Errorf("got %q, %q, %v", r, notice, err)
	}
}

func TestDeniedURLStandsForItsWholeHostUnlessItNamesAPort(t *testing.T) {
	for entry, want := range map[string]string{"https://a.test": "a.test", "ftp://a.test/": "a.test", "https://a.test:443": "a.test:443"} {
		if r, notice, err := ParseDeny(entry); err != nil || notice != "" || r.String() != want {
			t.Errorf("ParseDeny(%q) = %q, %q, %v; want %q", entry, r, notice, err, want)
		}
	}
}

func TestErrorsNeverEchoCredentials(t *testing.T) {
	for _, entry := range []string{
		"https://me:s3cret@a.test", "https://s3cret@a.test/x", "me:s3cret@a.test", "https://me:s3cret/x@a.test",
		"https://me:s3cret@x@a.test", "https://me:s3cret ,@a.test", "https://me:s3cret#@a.test",
		"https://a.test:0/?token=s3cret", "a.test?token=s3cret",
	} {
		_, _, err := Parse(entry)
		if err == nil || strings.Contains(err.Error(), "s3cret") || !strings.Contains(err.Error(), "a.test") {
			t.Errorf("Parse(%q): %v", entry, err)
		}
	}
}

func TestTrafficAndRulesShareCanonicalNames(t *testing.T) {
	if got, err := CanonicalName("_X.A.Test."); got != "_x.a.test" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	for _, name := range []string{"", ".", "*.a.test", "a.test:80", "a.test\x00.b.test", `a\.b.test`, "192.0.2.7", "::1", "0x7f.1", "a.0x", "\xff", "bücher.test", "\u212a.test"} {
		if got, err := CanonicalName(name); err == nil {
			t.Errorf("CanonicalName(%q) = %q", name, got)
		}
	}
}

func TestPrivateRangeHasOneSpelling(t *testing.T) {
	if got, err := ParsePrivate("10.77.0.10"); err != nil || got.String() != "10.77.0.10/32" {
		t.Errorf("got %v, %v", got, err)
	}
	for _, entry := range []string{"", "a.test", "10.0.0.1/8", "::ffff:10.0.0.1", "fe80::1%eth0", "10.0.0.1:80"} {
		if got, err := ParsePrivate(entry); err == nil {
			t.Errorf("ParsePrivate(%q) = %v", entry, got)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, entries := range []map[string]string{goodEntries(), badEntries()} {
		for entry := range entries {
			f.Add(entry)
		}
	}
	f.Add("https://me:pw@a.test/x?y#z")
	f.Fuzz(func(t *testing.T, entry string) {
		r, _, err := Parse(entry)
		if err != nil {
			if r != (Rule{}) || len(err.Error()) > 4096 || strings.ContainsFunc(err.Error(), func(c rune) bool { return c < ' ' || c > '~' }) {
				t.Fatalf("Parse(%q) = %q with an error unfit for a terminal: %q", entry, r, err)
			}
			return
		}
		if again, notice, err := Parse(r.String()); again != r || notice != "" || err != nil {
			t.Fatalf("%q became %q, then %q, %q, %v", entry, r, again, notice, err)
		}
		if !r.Covers(r) {
			t.Fatalf("%q does not cover itself", r)
		}
		if name, err := CanonicalName(r.Host()); r.Kind() == KindName && name != r.Host() {
			t.Fatalf("no traffic can match %q: %v", r, err)
		}
	})
}
