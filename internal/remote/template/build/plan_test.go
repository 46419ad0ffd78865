package build

import (
	"errors"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/remote/keys"
)

func TestAKeysImageIsAlwaysAVerifiedPullFromARegistry(t *testing.T) {
	key := &keys.Key{Settings: keys.Settings{Registries: []string{"mirror.test", "localhost:5000"}}}
	const refused, public, anywhere = "refused", "public", "anywhere"
	for image, want := range map[string]string{
		"debian:12": public, "a.test:8443/image": public, "mirror.test:8443/image": public, "sha256:" + strings.Repeat("0", 64): public,
		"mirror.test/image": anywhere, "localhost:5000/image": anywhere,
		"localhost:5001/image": refused, "127.0.0.1:5000/image": refused, "[::1]:5000/image": refused,
		"/etc": refused, "./image.tar": refused, "../image.tar": refused, "~/image.tar": refused, "file:///etc": refused,
	} {
		pull, err := pullFor(key, image, nil)
		got := refused
		if err == nil {
			got = map[bool]string{true: public, false: anywhere}[pull.GetPublicOnly()]
			if !pull.GetVerify() || pull.GetImage().GetSource() != "" || !strings.Contains(pull.GetImage().GetReference(), "/") {
				t.Errorf("%s: %v", image, pull)
			}
		}
		if got != want {
			t.Errorf("%s: %s (%v), want %s", image, got, err, want)
		}
	}
}

func TestTheLogKeepsLinesWholeAndIsBounded(t *testing.T) {
	var log buildLog
	log.begin("1", "title")
	for _, piece := range []string{"one", " line\r\n\ntwo\n", strings.Repeat("x", maxLine+1), "\n"} {
		_, _ = log.Write([]byte(piece))
	}
	if got := log.from(1); len(got) != 4 || got[0].Message != "one line" || got[1].Message != "two" || got[3].Message != "x" {
		t.Errorf("got %v", got)
	}
	_, _ = log.Write([]byte(strings.Repeat("y\n", maxOutput) + "the end"))
	if last := log.entries[len(log.entries)-1]; len(log.entries) > maxOutput/entryCost || last.Level != "warn" || len(log.from(0)) != maxPage {
		t.Errorf("%d entries, of which the last is %v", len(log.entries), last)
	}
	if message := log.fail(errors.New("cause")).Message; !strings.HasPrefix(message, "title: cause") || !strings.Contains(message, "the end") {
		t.Errorf("the failure is %q", message)
	}
}
