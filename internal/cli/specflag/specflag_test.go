package specflag

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/session"
)

func specOf(t *testing.T, args string) *cordonv1.Spec {
	t.Helper()
	cmd := &cobra.Command{}
	flags := Add(&session.Session{Stderr: io.Discard}, cmd)
	if err := cmd.ParseFlags(strings.Fields(args)); err != nil {
		t.Fatal(err)
	}
	spec, err := flags.Spec(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return spec
}

func TestEverySpecFlagReachesItsField(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("HOME", "/home/me")
	t.Setenv("TOKEN", "a=b")
	got := specOf(t, `--name n --workspace .:/w:ro --git shared --mount ~/go --mount data:/data:rw --mount /opt:rw
		--network public --allow a.test,b.test --allow c.test --deny d.test --allow-private 10.0.0.0/8
		--ask --ask-timeout 5s --max-send 1MB --max-send-per-host 100B --broker unix:b.sock
		--memory 64MiB --pids 32 --cpus 0.5 --env TOKEN --env LIST=a,b --env EMPTY= --label k=v
		--user 1:0 --max-age 1h --idle-timeout 10m`)
	want := &cordonv1.Spec{
		Name:      "n",
		Workspace: &cordonv1.Workspace{Source: dir, Target: "/w", ReadOnly: true, Git: cordonv1.GitMode_GIT_MODE_SHARED},
		Mounts: []*cordonv1.Mount{
			{Source: "/home/me/go"}, {Source: dir + "/data", Target: "/data", Writable: true}, {Source: "/opt", Writable: true},
		},
		Network: &cordonv1.Network{
			Mode: cordonv1.NetworkMode_NETWORK_MODE_PUBLIC, Allow: []string{"a.test,b.test", "c.test"}, Deny: []string{"d.test"},
			AllowPrivate: []string{"10.0.0.0/8"}, Ask: true, AskTimeout: durationpb.New(5 * time.Second),
			MaxSendBytes: 1e6, MaxSendBytesPerHost: 100,
		},
		Broker:   &cordonv1.Broker{Upstream: "unix:" + dir + "/b.sock"},
		Limits:   &cordonv1.Limits{MemoryBytes: 64 << 20, Pids: 32, Cpus: 0.5},
		Env:      map[string]string{"TOKEN": "a=b", "LIST": "a,b", "EMPTY": ""},
		Labels:   map[string]string{"k": "v"},
		User:     &cordonv1.User{Uid: 1, Gid: proto.Uint32(0)},
		Lifetime: &cordonv1.Lifetime{MaxAge: durationpb.New(time.Hour), IdleTimeout: durationpb.New(10 * time.Minute)},
	}
	if !proto.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestFlagsAddToAFilesListsAndOverrideItsScalars(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	file := "name: old\nnetwork: {allow: [a.test], ask: true}\nenv: {A: 1, B: 1}\nlimits: {pids: 9}"
	if err := os.WriteFile("spec.yaml", []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	got := specOf(t, "--name new --allow b.test -f spec.yaml --env B=2 --ask=false --cpus 1")
	want := &cordonv1.Spec{
		Name: "new", Network: &cordonv1.Network{Allow: []string{"a.test", "b.test"}},
		Env: map[string]string{"A": "1", "B": "2"}, Limits: &cordonv1.Limits{Pids: 9, Cpus: 1},
		Hold: []string{filepath.Join(dir, "spec.yaml")},
	}
	if !proto.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestEveryFlagNamesAFieldAndOnlyThoseOfBooleansAreSwitches(t *testing.T) {
	for _, flag := range table() {
		if _, field := findField(&cordonv1.Spec{}, flag.field); field == nil || flag.isSwitch() != (field.Kind() == protoreflect.BoolKind) {
			t.Errorf("--%s does not fit the field %s", flag.name, flag.field)
		}
	}
}
