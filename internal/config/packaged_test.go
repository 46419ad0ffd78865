package config

import (
	"os"
	"reflect"
	"regexp"
	"testing"
)

func TestThePackagedConfigIsTheDefaultsAndItsExamplesCanBeUncommented(t *testing.T) {
	text, err := os.ReadFile("../../deploy/package/config.yaml")
	if err != nil {
		t.Fatal(err)
	}
	defaults, _ := Parse(nil)
	if packaged, err := Parse(text); err != nil || !reflect.DeepEqual(packaged, defaults) {
		t.Errorf("as packaged it is %+v: %v", packaged, err)
	}
	examples, err := Parse(regexp.MustCompile(`(?m)^#([^#])`).ReplaceAll(text, []byte("$1")))
	if err != nil || examples.Metrics == defaults.Metrics || examples.Network.Proxy == nil {
		t.Errorf("uncommented it is %+v: %v", examples, err)
	}
}
