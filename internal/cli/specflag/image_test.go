package specflag

import (
	"os"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func TestImageIsAPathOrAReferenceByItsSpellingAlone(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("HOME", "/home/me")
	if err := os.Mkdir("debian", 0o700); err != nil {
		t.Fatal(err)
	}
	for value, want := range map[string][2]string{
		"debian": {"", "debian"}, "a.test:5000/x:v1.tar": {"", "a.test:5000/x:v1.tar"},
		"./debian": {dir + "/debian", ""}, "/absent": {"/absent", ""}, "~/x.tar": {"/home/me/x.tar", ""},
	} {
		spec := &cordonv1.Spec{Image: &cordonv1.Image{Source: "/from/a/file", Root: true}}
		err := SetImage(spec, value)
		if image := spec.GetImage(); err != nil || [2]string{image.GetSource(), image.GetReference()} != want || !image.GetRoot() {
			t.Errorf("%q gave %v, %v", value, image, err)
		}
	}
	for _, value := range []string{"", "x.tar", "out/x.tar.gz"} {
		if SetImage(&cordonv1.Spec{}, value) == nil {
			t.Errorf("%q was accepted", value)
		}
	}
}
