package specfile

import (
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

func FuzzASpecReadsBackFromItsOwnJSON(f *testing.F) {
	for _, seed := range []string{
		"name: a\nlabels: {a: b, 1: no}\nnetwork:\n  mode: allowlist\n  allow: [a.test, '*.b.test:443']\n",
		"workspace: {source: w, git: private}\nmounts:\n- &m {source: /a, target: /b}\n- {<<: *m, target: /c}\n",
		`{"limits": {"memoryBytes": "64MiB", "cpus": 0.5}, "network": {"ask": true, "askTimeout": "1m"}}`,
		"a: &a [*a]\n",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		spec, err := Parse(text, "/project")
		if err != nil {
			return
		}
		written, err := protojson.Marshal(spec)
		if err != nil {
			t.Fatalf("%v cannot be sent: %v", spec, err)
		}
		if again, err := Parse(written, "/elsewhere"); err != nil || !proto.Equal(again, spec) {
			t.Errorf("%s became %v: %v", written, again, err)
		}
	})
}
