package route

import (
	"fmt"
	"regexp"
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

func TestPlaceholderHasTheSecretsShapeAndNoneOfItsText(t *testing.T) {
	for secret, shape := range map[Secret]string{
		"github_pat_11AAAAAAA0zzzzzzzzzzzz_zzzz":   `github_pat_\w{27}`,
		"sk-ant-oat01-zzzzzzzzzzzzzzzzzzzzzzzz":    `sk-ant-oat01-\w{24}`,
		"mine_zzzzzzzzzzzzzzzzzzzzzzz":             `[A-Za-z0-9]{28}`,
		"0123456789abcdef0123456789abcdef":         `[0-9a-f]{32}`,
		"550e8400-e29b-41d4-a716-446655440000":     `[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`,
		"eyJzzzzzzzzzzzz.eyJzzzzzzzzzz.zzzzzzzzzz": `eyJ[\w-]+\.eyJ[\w-]+\.\w+`,
		"me:zzzzzzzzzz":                            `\w\w:\w{20}`,
		"":                                         `\w{20}`,
	} {
		got := NewPlaceholder(secret)
		if !regexp.MustCompile(`^`+shape+`$`).MatchString(got) || strings.Contains(got, "zzzzzzzz") || got == NewPlaceholder(secret) {
			t.Errorf("%s became %s", string(secret), got)
		}
	}
}
