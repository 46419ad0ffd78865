package graphql

import (
	"encoding/json"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
)

func TestOnlyWhatNoServerTakesForAMutationPasses(t *testing.T) {
	const asJSON, query = "application/json; charset=utf-8", `{"query":"{ viewer { mutationCount } }"}`
	for _, c := range []struct {
		target, kind, body string
		passes             bool
	}{
		{"/graphql", asJSON, query, true},
		{"/api/graphql", "application/x-www-form-urlencoded", query, true},
		{"/graphql", asJSON, `{"query":"query Q($s: String) { search(q: $s) }","variables":{"s":"mutation"},"operationName":"Q"}`, true},
		{"/graphql?query={a}", "", "", true},
		{"/other", asJSON, `{"query":"mutation { a }"}`, true},
		{"/graphql", asJSON, `{"query":"mutation{a}"}`, false},
		{"/GraphQL/", asJSON, `{"query":"mutation{a}"}`, false},
		{"/graphql", asJSON, `{"query":"query A {a},\u006dutation B {b}","operationName":"B"}`, false},
		{"/graphql", asJSON, `{"query":"mutation{a}","query":"{a}"}`, false},
		{"/graphql", asJSON, `{"query":"{a}","Query":"mutation{a}"}`, false},
		{"/graphql", asJSON, `{"extensions":{"persistedQuery":{"sha256Hash":"00"}}}`, false},
		{"/graphql", asJSON, `[` + query + `]`, false},
		{"/graphql", asJSON, query + query, false},
		{"/graphql?query=mutation{a}", asJSON, query, false},
		{"/graphql", "websocket", "", false},
		{"/graphql?documentId=abc", "", "", false},
		{"/graphql?a=1;query=%6dutation{a}", "", "", false},
		{"/graphql", "application/json; charset=utf-7", query, false},
		{"/graphql", "application/x-www-form-urlencoded", `{"variables":"&query=mutation{a}&"}`, false},
	} {
		r := httptest.NewRequest("POST", c.target, strings.NewReader(c.body))
		if r.Header.Set("Content-Type", c.kind); c.body == "" {
			r.Method = "GET"
			r.Header.Set("Upgrade", c.kind)
		}
		if err := CheckReadOnly(r, func(int) ([]byte, error) { return []byte(c.body), nil }); (err == nil) != c.passes {
			t.Errorf("%s %s: %v", c.target, c.body, err)
		}
	}
}

func FuzzAnAcceptedBodyHasNoMutationForAnotherParser(f *testing.F) {
	f.Add([]byte(`{"query":"{a}","variables":{"query":"mutation"}}`))
	f.Add([]byte(`{"query":"{a} \u006dutation{b}"}`))
	keyword := regexp.MustCompile(`\bmutation\b`)
	f.Fuzz(func(t *testing.T, body []byte) {
		if checkQuery(body) != nil {
			return
		}
		var request struct{ Query string }
		if err := json.Unmarshal(body, &request); err != nil || keyword.MatchString(request.Query) {
			t.Fatalf("%q was accepted: %v", body, err)
		}
	})
}
