package dockerlogin

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/cli/userenv"
)

func TestTheLoginIsTheOneThatDockerWouldUse(t *testing.T) {
	const helper = `#!/bin/sh
		read -r address
		case $address in
		absent.test) echo "credentials not found in native keychain"; exit 1 ;;
		broken.test) echo s3cret; exit 1 ;;
		esac
		echo "{\"Username\": \"${0##*-}\", \"Secret\": \"$1 $address\"}"`
	// It is me:pass:word.
	const auth = `{"auth": "bWU6cGFzczp3b3Jk"}`
	for _, c := range []struct{ config, reference, want string }{
		{`{"auths": {"a.test": ` + auth + `}}`, "a.test/x", "me pass:word"},
		{`{"auths": {"https://a.test/v2/": ` + auth + `}}`, "a.test/x:1", "me pass:word"},
		{`{"auths": {"a.test": ` + auth + `}}`, "a.test:5000/x", "none"},
		{`{"auths": {"a.test": ` + auth + `}}`, "b.a.test/x", "none"},
		{`{"auths": {"https://index.docker.io/v1/": ` + auth + `}}`, "debian:12", "me pass:word"},
		{`{"auths": {"docker.io": ` + auth + `}}`, "docker.io/me/x", "me pass:word"},
		{`{"auths": {"docker.io": ` + auth + `}}`, "a.test/x", "none"},
		{`{"auths": {"a.test": {"username": "me", "password": "p"}}}`, "a.test/x", "me p"},
		{`{"auths": {"a.test": {"auth": "bWU6", "identitytoken": "t"}}}`, "a.test/x", "<token> t"},
		{`{"auths": {"a.test": {}}, "credsStore": "store"}`, "a.test/x", "store get a.test"},
		{`{"credsStore": "store"}`, "debian", "store get https://index.docker.io/v1/"},
		{`{"credsStore": "store", "credHelpers": {"a.test": "own"}}`, "a.test/x", "own get a.test"},
		{`{"credsStore": "store", "credHelpers": {"a.test": ""}, "auths": {"a.test": ` + auth + `}}`, "a.test/x", "me pass:word"},
		{`{"credsStore": "store"}`, "absent.test/x", "none"},
		{``, "a.test/x", "none"},
		{`{"credsStore": "store"}`, "broken.test/x", "exit status 1"},
		{`{"credsStore": "missing"}`, "a.test/x", "docker-credential-missing is not on your PATH"},
		{`{"credsStore": "x/../docker-credential-own"}`, "a.test/x", "which is a path"},
		{`{"auths": {"a.test": {"auth": "s3cret"}}}`, "a.test/x", "not USER:PASSWORD"},
		{`{"auths": s3cret}`, "a.test/x", "not a valid config"},
	} {
		dir := t.TempDir()
		if err := errors.Join(os.WriteFile(dir+"/config.json", []byte(c.config), 0o600),
			os.WriteFile(dir+"/docker-credential-store", []byte(helper), 0o700), os.WriteFile(dir+"/docker-credential-own", []byte(helper), 0o700)); err != nil {
			t.Fatal(err)
		}
		got := "none"
		login, err := Find(userenv.New([]string{"DOCKER_CONFIG=" + dir, "PATH=" + dir}), c.reference)
		if login != nil {
			credentials, askErr := login.Credentials(t.Context())
			if err = askErr; credentials != nil {
				got = credentials.GetUsername() + " " + credentials.GetPassword()
			}
		}
		if text := fmt.Sprint(err); err == nil && got != c.want || err != nil && (!strings.Contains(text, c.want) || strings.Contains(text, "s3cret")) {
			t.Errorf("%s for %s: got %q and %v; want %q", c.config, c.reference, got, err, c.want)
		}
	}
}
