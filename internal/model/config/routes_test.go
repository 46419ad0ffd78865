package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOperatorsRouteIsReadOrRefusedWithItsCause(t *testing.T) {
	key := filepath.Join(t.TempDir(), "key")
	if err := os.WriteFile(key, []byte("\ufeffthe-secret\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	const head = "routes:\n  team:\n    url: https://a.test\n    groups: 7\n"
	good := head + "    secret_file: " + key + "\n"
	c, err := Parse([]byte(good))
	if err != nil {
		t.Fatal(err)
	}
	if r, ok := c.Routes.Granted("team", 1, []uint32{7}); !ok || r.Credential() != "Bearer the-secret" {
		t.Errorf("a member got %+v, %v", r, ok)
	}
	if _, ok := c.Routes.Granted("team", 0, []uint32{0}); ok {
		t.Error("it is granted to an admin who is not listed")
	}

	for text, cause := range map[string]string{
		head:                                   "routes.team.secret_file",
		head + "    secret_file: the-secret\n": "absolute path",
		head + "    secret: the-secret\n":      `unknown key "secret"`,
		good + "    paths:\n":                  "paths is empty",
		good + "    methods: []\n":             "methods is empty",
		good + "    form: digest\n":            "routes.team.form",
		good + "    ca_file: " + key + "\n":    "no PEM certificate",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "the-secret") {
			t.Errorf("got %v, want %q, for\n%s", err, cause, text)
		}
	}
}

func TestOperatorsSecretMustBeClosedToThoseWhoAreGrantedItsRoute(t *testing.T) {
	key, uid, gid := filepath.Join(t.TempDir(), "key"), cmp.Or(os.Getuid(), 42000), os.Getgid()
	if err := errors.Join(os.WriteFile(key, []byte("the-secret"), 0o600), os.Chown(key, uid, gid), os.Chmod(key, 0o640)); err != nil {
		t.Fatal(err)
	}
	for grant, cause := range map[string]string{
		fmt.Sprintf("users: %d, groups: %d", uid+1, gid+1): "",
		fmt.Sprintf("users: %d", uid):                      "chown root",
		fmt.Sprintf("groups: %d", gid):                     "chmod g-rwx",
	} {
		_, err := Parse(fmt.Appendf(nil, "routes: {team: {url: 'https://a.test', secret_file: %s, %s}}", key, grant))
		if (err == nil) != (cause == "") || !strings.Contains(fmt.Sprint(err), cause) {
			t.Errorf("%s: got %v, want %q", grant, err, cause)
		}
	}
}
