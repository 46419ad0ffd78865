package config

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"testing"
)

func TestThePackagedConfigIsTheDefaultsAndItsExamplesCanBeUncommented(t *testing.T) {
	text, err := os.ReadFile("../../../deploy/package/config.yaml")
	if err != nil {
		t.Fatal(err)
	}
	defaults, _ := Parse(nil)
	if packaged, err := Parse(text); err != nil || !reflect.DeepEqual(packaged, defaults) {
		t.Errorf("as packaged it is %+v: %v", packaged, err)
	}
	secret := filepath.Join(t.TempDir(), "key")
	if err := os.WriteFile(secret, []byte("0123456789abcdef"), 0o600); err != nil {
		t.Fatal(err)
	}
	text = bytes.ReplaceAll(text, []byte("/etc/cordon/model.key"), []byte(secret))
	examples, err := Parse(regexp.MustCompile(`(?m)^#([^#])`).ReplaceAll(text, []byte("$1")))
	if err != nil || examples.Metrics == defaults.Metrics || examples.Network.Proxy == nil {
		t.Errorf("uncommented it is %+v: %v", examples, err)
	}
}
