package specfile

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

const sample = `# A build.
name: build
labels: {job: 42}
workspace:
  source: .
  readOnly: yes
  git: hidden
mounts:
  - source: ~/go
    target: /go
    writable: true
network:
  mode: allowlist
  allow: [a.test, "*.b.test:443"]
  deny: x.b.test
  ask_timeout: 1m30s
  max_send_bytes: 512MB
broker: {upstream: "unix:run/broker.sock"}
limits: {memory_bytes: 512MiB, pids: 0100, cpus: 0.5}
env: {VERSION: 1.10, COUNTRY: no, EMPTY: ""}
user: {uid: 1000, gid: 0}
lifetime:
`

func sampleSpec() *cordonv1.Spec {
	return &cordonv1.Spec{
		Name:      "build",
		Labels:    map[string]string{"job": "42"},
		Workspace: &cordonv1.Workspace{Source: "/project", ReadOnly: true, Git: cordonv1.GitMode_GIT_MODE_HIDDEN},
		Mounts:    []*cordonv1.Mount{{Source: "/home/me/go", Target: "/go", Writable: true}},
		Network: &cordonv1.Network{
			Mode: cordonv1.NetworkMode_NETWORK_MODE_ALLOWLIST, Allow: []string{"a.test", "*.b.test:443"}, Deny: []string{"x.b.test"},
			AskTimeout: durationpb.New(90 * time.Second), MaxSendBytes: 512e6,
		},
		Broker: &cordonv1.Broker{Upstream: "unix:/project/run/broker.sock"},
		Limits: &cordonv1.Limits{MemoryBytes: 512 << 20, Pids: 100, Cpus: 0.5},
		Env:    map[string]string{"VERSION": "1.10", "COUNTRY": "no", "EMPTY": ""},
		User:   &cordonv1.User{Uid: 1000, Gid: proto.Uint32(0)},
	}
}

func TestASpecReadsAsItWasMeant(t *testing.T) {
	t.Setenv("HOME", "/home/me")
	fromAPI, err := protojson.MarshalOptions{EmitUnpopulated: true}.Marshal(sampleSpec())
	if err != nil {
		t.Fatal(err)
	}
	for name, data := range map[string]string{
		"YAML":           sample,
		"from Notepad":   "\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n"),
		"the API's JSON": string(fromAPI),
	} {
		if got, err := Parse([]byte(data), "/project"); err != nil || !proto.Equal(got, sampleSpec()) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

// A field that follows one of the conventions by accident would be misread.
func TestEveryFieldOfTheSpecHasTheNotationItNeeds(t *testing.T) {
	var paths []string
	var walk func(protoreflect.MessageDescriptor)
	walk = func(message protoreflect.MessageDescriptor) {
		for i := range message.Fields().Len() {
			field := message.Fields().Get(i)
			switch inner := field.Message(); {
			case field.Name() == hostPathField || field.Name() == upstreamField:
				paths = append(paths, string(message.Name()+"."+field.Name()))
			case inner == nil || inner.FullName() == durationMessage || IsTime(field):
			case inner.ParentFile().Package() == "google.protobuf":
				t.Errorf("%s is a %s, which has no notation yet", field.FullName(), inner.FullName())
			default:
				walk(inner)
			}
		}
	}
	walk((&cordonv1.Spec{}).ProtoReflect().Descriptor())
	slices.Sort(paths)
	const want = "Broker.upstream Image.source Mount.source Place.source Workspace.source"
	if got := strings.Join(slices.Compact(paths), " "); got != want {
		t.Errorf("these fields are read as host paths: %s; want %s", got, want)
	}
}

func TestAMistakeIsRefusedWithItsLine(t *testing.T) {
	for data, want := range map[string]string{
		"network:\n  alow: [a.test]":                     `line 2: unknown key "alow"; did you mean "allow"?`,
		"limits:\n  memory: 1GiB":                        `line 2: unknown key "memory"; did you mean "memory_bytes"?`,
		"allow: [a.test]":                                `line 1: unknown key "allow"; did you mean "allow", indented under "network"?`,
		"limits:\n  memory_bytes: 1G\n  memoryBytes: 2G": `line 3: duplicate key "memoryBytes"; line 2`,
		"name: a\n---\nname: b":                          "line 2: a second document",
		"network: {mode: open}":                          "line 1: mode: want one of none, allowlist, public",
		"network: {ask: maybe}":                          "line 1: ask: want true or false",
		"network:\n  allow:\n    - a.test: 443":          "line 3: allow: want a single value, not a mapping",
		"lifetime: {max_age: 10}":                        "line 1: max_age: want a duration with a unit",
		"lifetime: {end_time: noon}":                     "line 1: end_time: want a time such as",
		"limits: {pids: -1}":                             "line 1: pids: want a whole number",
		"limits: {cpus: .nan}":                           "line 1: cpus: want a number",
		"limits:\n  memory_bytes: 1,5GB":                 "line 2: memory_bytes: want a size",
		"workspace: .":                                   "line 1: workspace: want a mapping with the keys source,",
		"workspace: {source: ~}":                         `line 1: source: a bare ~`,
		"env:\n  TOKEN:":                                 "line 2: env.TOKEN: want a single value, not an empty value",
	} {
		if _, err := Parse([]byte(data), "/"); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", data, err, want)
		}
	}
}

func TestPathsStartAtTheFileAndKeepTheirLinks(t *testing.T) {
	root, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Chdir(root)
	for _, err := range []error{
		os.MkdirAll("real/conf", 0o700),
		os.Symlink("real/conf", "conf"),
		os.Symlink("/etc", "conf/planted"),
		os.WriteFile("conf/spec.yaml", []byte("workspace: {source: ..}\nmounts: [{source: planted}]"), 0o600),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	file, err := LoadFile("conf/spec.yaml")
	spec := file.Spec
	if err != nil {
		t.Fatal(err)
	}
	if got, want := spec.GetWorkspace().GetSource(), root+"/real"; got != want {
		t.Errorf(".. is %s, but for the kernel it is %s", got, want)
	}
	if got, want := spec.GetMounts()[0].GetSource(), root+"/conf/planted"; got != want {
		t.Errorf("the link became %s, want %s", got, want)
	}
}

func TestSizesReadWithAnyUsualUnit(t *testing.T) {
	for text, want := range map[string]uint64{
		"0": 0, "4096": 4096, "100B": 100, "512MB": 512e6, "512 mb": 512e6, "512MiB": 512 << 20,
		"512Mi": 512 << 20, "512m": 512 << 20, "1.5GiB": 3 << 29, "2T": 2 << 40, "0.0001K": 1,
	} {
		if got, err := ParseSize(text); err != nil || got != want {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "MiB", "-1", "-5MiB", "1,5GB", "1.5", "1.2.3M", "5 bananas", "1e9", "99999999999T", "18446744073709551616"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("%q was read as %d", text, got)
		}
	}
}

func TestSizesAreShownAsTheyAreRead(t *testing.T) {
	for size, want := range map[uint64]string{0: "0B", 1000: "1000B", 64 << 20: "64MiB", 3 << 29: "1.5GiB"} {
		back, err := ParseSize(FormatSize(size))
		if got := FormatSize(size); got != want || back != size || err != nil {
			t.Errorf("%d is shown as %q and read back as %d, %v", size, got, back, err)
		}
	}
}
