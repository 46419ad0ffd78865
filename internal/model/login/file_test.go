package login

import (
	"bytes"
	"strings"
	"testing"
)

func compact(text []byte) string { return strings.Join(strings.Fields(string(text)), "") }

func TestAFileKeepsAllElseAndTheFormOfItsExpiry(t *testing.T) {
	l := Login{AccessField: "hosts.a.test.access", RefreshField: "hosts.a.test.refresh", ExpiryField: "until"}
	for old, want := range map[string]string{"1700000000": "1800000000", "1700000000000.5": "1800000000000", `"2023-11-14T22:13:20+01:00"`: `"2027-01-15T08:00:00Z"`} {
		file := []byte("\ufeff{\"big\":12345678901234567890,\r\n\"hosts\":{\"a.test\":{\"access\":\"a\",\"refresh\":\"r\",\"note\":\"<é>\"}},\"until\":" + old + "}\r\n")
		if got, err := l.Read(file); err != nil || got != (Tokens{Access: "a", Refresh: "r"}) {
			t.Fatalf("read %q and %q: %v", got.Access, got.Refresh, err)
		}
		got, err := l.Write(file, Tokens{Access: "a2", Refresh: "r2", Expires: 1800000000})
		if want := `{"big":12345678901234567890,"hosts":{"a.test":{"access":"a2","note":"<é>","refresh":"r2"}},"until":` + want + `}`; err != nil || compact(got) != want {
			t.Errorf("wrote %s, %v; want %s", compact(got), err, want)
		}
	}
}

func TestABadFileIsRefusedWithoutBeingQuoted(t *testing.T) {
	l := Login{AccessField: "access_token", RefreshField: "refresh_token"}
	for file, cause := range map[string]string{
		`s3cret`: "not one JSON object", `["s3cret"]`: "not one JSON object", `{"access_token":"s3cret"}`: `no field "refresh_token"`,
		`{"access_token":"s3cret","refresh_token":null}`: "holds no token", `{"access_token":"s3cret\n","refresh_token":"r"}`: "not printable",
	} {
		if _, err := l.Read([]byte(file)); err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%s: got %v, want %q", file, err, cause)
		}
	}
}

func FuzzWrittenTokensReadBackAndTheCopyHasNone(f *testing.F) {
	f.Add([]byte(`{"o":{"a":"x","r":"y"},"o.r":"z","k":1}`), "o.a", "o.r", "o")
	f.Fuzz(func(t *testing.T, file []byte, access, refresh, kept string) {
		l := Login{AccessField: access, RefreshField: refresh, CopyFields: []string{kept}, RefreshPlaceholder: "R"}
		want := Tokens{Access: "real-access", Refresh: "real-refresh"}
		if _, err := l.Read(file); err != nil || access == refresh || access == "" || bytes.Contains(file, []byte("real-")) || strings.HasPrefix(refresh, access+".") {
			return
		}
		written, err := l.Write(file, want)
		if err != nil {
			t.Fatal(err)
		}
		if holder, _ := find(mustParse(t, written), kept); holder == nil {
			return // the access token's field held it
		}
		copied, copyErr := l.CopyOf(written, "A")
		if got, err := l.Read(written); got != want || err != nil || copyErr != nil || bytes.Contains(copied, []byte("real-")) {
			t.Fatalf("%s was copied as %s: %v, %v", written, copied, err, copyErr)
		}
	})
}

func mustParse(t *testing.T, text []byte) map[string]any {
	t.Helper()
	o, err := ParseObject(text)
	if err != nil {
		t.Fatal(err)
	}
	return o
}
