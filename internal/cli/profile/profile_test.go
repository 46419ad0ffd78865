package profile

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/cli/userenv"
)

func TestShippedProfilesParseAndToolchainsNameNoHost(t *testing.T) {
	entries, err := shipped.ReadDir("shipped")
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		data, _ := shipped.ReadFile("shipped/" + entry.Name())
		p, err := Parse(data)
		if err != nil {
			t.Errorf("%s: %v", entry.Name(), err)
		} else if p.Kind() == "toolchain" && (p.Hosts != nil || strings.Contains(p.Text, "://")) {
			t.Errorf("%s names a host", entry.Name())
		}
	}
}

func TestAnInconsistentProfileIsRefusedWithItsCause(t *testing.T) {
	const route = "routes: {name: a, url: 'https://a.test', url_env: U, keys: {env: K}}\n"
	const secret = "secrets: {name: s, env: T, hosts: a.test}\n"
	if _, err := Parse([]byte(route + secret + "env: {A: '${secret.s}'}")); err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]string{
		"# nothing":                                "empty",
		"binary: ./agent":                          "not the name of a program",
		"toolchain: npm":                           "need a binary",
		"{toolchain: gem, binary: g}":              "want npm",
		"protect: ../up":                           "within the workspace",
		"detect: '['":                              "within the workspace",
		"hosts: 'a b'":                             "hosts:",
		"files: {relative: x}":                     "neither / nor ~/",
		"git: public":                              "want one of readonly",
		"probe: agent -p hello":                    "want a list",
		"env: {A-B: x}":                            "not the name of a variable",
		route + "env: {K: x}":                      "K is given twice",
		route + "env: {A: '${route.b}'}":           "names no route",
		strings.Replace(route, "https", "http", 1): "url: http would send",
		strings.Replace(route, "K}", "K, header: 'a b'}", 1):            "header: give only",
		strings.Replace(route, "U, ", "U, paths: v1, ", 1):              "start it with a slash",
		strings.Replace(route, "U, ", "U, methods: TRACE, ", 1):         "never passes",
		strings.Replace(route, "url_env: U, ", "", 1):                   "nothing tells the agent",
		strings.Replace(route, ", keys: {env: K}", "", 1):               "keys must name",
		strings.Replace(route, "K}", "K, form: x}", 1):                  "want one of raw",
		secret + "pass_env: T":                                          "T is given twice",
		secret + "env: {A: '${secret.b}'}":                              "names no secret",
		route + strings.Replace(secret, "name: s", "name: a", 1):        "a name of its own",
		strings.Replace(secret, "env: T, ", "", 1):                      "env must name",
		strings.Replace(secret, ", hosts: a.test", "", 1):               "name the hosts",
		strings.Replace(secret, "a.test", "'http://a.test'", 1):         "only over https",
		strings.Replace(secret, "T,", "T, form: raw, username: me,", 1): "only the form basic",
		strings.Replace(secret, "T,", "T, paths: v1,", 1):               "start it with a slash",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestAUsersProfileReplacesTheMachinesWhichReplacesTheShipped(t *testing.T) {
	dir := t.TempDir()
	own, system := dir+"/.config/cordon/profiles", dir+"/etc"
	for _, file := range []string{own + "/npm.yml", system + "/npm.yaml", system + "/go.json", own + "/twice.yaml", own + "/twice.yml"} {
		if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o700), os.WriteFile(file, []byte(`{"include": ["go", "npm", "pip"]}`), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	catalog, err := newCatalog(userenv.New([]string{"HOME=" + dir}), system)
	if err != nil {
		t.Fatal(err)
	}
	profiles, err := catalog.Expand("npm")
	var origins []string
	for _, p := range profiles {
		origins = append(origins, p.Origin)
	}
	if want := []string{own + "/npm.yml", system + "/go.json", "shipped"}; err != nil || !slices.Equal(origins, want) {
		t.Errorf("got %q, %v; want %q", origins, err, want)
	}
	if _, err := catalog.Get("twice"); err == nil || !strings.Contains(err.Error(), "both define") {
		t.Errorf("two files of one name: %v", err)
	}
}

func TestASecretSplitAcrossWritesIsFound(t *testing.T) {
	s := &secretScanner{secrets: map[string]string{"the key": "0123456789", "none": ""}}
	if s.scan("xx01234") != nil || len(s.scan("56789xx")) != 1 {
		t.Errorf("found %q", s.found)
	}
}
