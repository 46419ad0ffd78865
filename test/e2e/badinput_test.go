package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func invalidField(field string) harness.Refusal {
	return harness.Refusal{Code: codes.InvalidArgument, Reason: "INVALID_ARGUMENT", Field: field}
}

// footprintOnceDisksAreFree waits for the one step that may outlast a teardown: the kernel's unmounting of a deleted disk.
func footprintOnceDisksAreFree(t *testing.T, s *harness.Supervisor) harness.Footprint {
	t.Helper()
	testenv.Eventually(t, "the deleted disks to be closed", func() bool {
		open, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", s.PID()))
		return !slices.ContainsFunc(open, func(fd string) bool {
			name, _ := os.Readlink(fd)
			return strings.HasSuffix(name, "/disk.img (deleted)")
		})
	})
	return s.Footprint()
}

func TestBadSpecNamesItsFieldAndLeavesNothing(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "file"})
	closed := harness.TempDir(t, harness.Bob, harness.File{Name: "sub/f"})
	harness.Check(t, os.Chmod(closed, 0o700))
	missing := func(field string) harness.Refusal {
		return harness.Refusal{Code: codes.NotFound, Reason: "PATH_NOT_FOUND", Field: field, Says: dir + "/gone"}
	}
	denied := func(field string) harness.Refusal {
		return harness.Refusal{Code: codes.PermissionDenied, Reason: "PERMISSION_DENIED", Field: field}
	}
	// It needs every kind of resource, so that a late failure has them all to undo.
	good := &cordonv1.Spec{
		Workspace: &cordonv1.Workspace{Source: dir},
		Mounts:    []*cordonv1.Mount{{Source: dir, Target: "/m"}},
		Network:   &cordonv1.Network{Allow: []string{"a.test"}},
		Broker:    &cordonv1.Broker{Upstream: "unix:" + dir + "/broker.sock"},
	}
	stub, ctx := s.Stub(), harness.Context(t)
	launched, err := stub.Launch(ctx, &cordonv1.LaunchRequest{Spec: good})
	harness.Check(t, err)
	_, err = stub.Teardown(ctx, &cordonv1.TeardownRequest{Sandbox: launched.GetSandbox().GetId()})
	harness.Check(t, err)
	before := footprintOnceDisksAreFree(t, s)

	type spec = cordonv1.Spec
	for name, c := range map[string]struct {
		spoil func(*spec)
		want  harness.Refusal
	}{
		"missing mount":       {func(s *spec) { s.Mounts[0].Source = dir + "/gone" }, missing("spec.mounts[0].source")},
		"missing workspace":   {func(s *spec) { s.Workspace.Source = dir + "/gone" }, missing("spec.workspace.source")},
		"missing broker dir":  {func(s *spec) { s.Broker.Upstream = "unix:" + dir + "/gone/s" }, missing("spec.broker.upstream")},
		"unreachable mount":   {func(s *spec) { s.Mounts[0].Source = closed + "/sub" }, denied("spec.mounts[0].source")},
		"supervisor's /proc":  {func(s *spec) { s.Mounts[0].Source = "/proc/self" }, denied("spec.mounts[0].source")},
		"another user":        {func(s *spec) { s.User = &cordonv1.User{Uid: harness.Bob.UID} }, denied("spec.user")},
		"relative mount":      {func(s *spec) { s.Mounts[0].Source = "dir" }, invalidField("spec.mounts[0].source")},
		"file as workspace":   {func(s *spec) { s.Workspace.Source = dir + "/file" }, invalidField("spec.workspace.source")},
		"mount over /proc":    {func(s *spec) { s.Mounts[0].Target = "/proc" }, invalidField("spec.mounts[0].target")},
		"target not in grant": {func(s *spec) { s.Mounts[0].Target = "/workspace/gone" }, invalidField("spec.mounts[0].target")},
		"directory over file": {func(s *spec) { s.Mounts[0].Target = "/workspace/file" }, invalidField("spec.mounts[0].target")},
		"bad rule":            {func(s *spec) { s.Network.Allow = []string{"a.test", "a.test:99999"} }, invalidField("spec.network.allow[1]")},
		"rule without net":    {func(s *spec) { s.Network.Mode = cordonv1.NetworkMode_NETWORK_MODE_NONE }, invalidField("spec.network.mode")},
		"bad broker":          {func(s *spec) { s.Broker.Upstream = "broker.sock" }, invalidField("spec.broker.upstream")},
		"file as broker":      {func(s *spec) { s.Broker.Upstream = "unix:" + dir + "/file" }, invalidField("spec.broker.upstream")},
		"bad name":            {func(s *spec) { s.Name = "a b" }, invalidField("spec.name")},
		"bad variable":        {func(s *spec) { s.Env = map[string]string{"A=B": ""} }, invalidField("spec.env")},
		"tiny memory":         {func(s *spec) { s.Limits = &cordonv1.Limits{MemoryBytes: 512} }, invalidField("spec.limits.memory_bytes")},
	} {
		t.Run(name, func(t *testing.T) {
			bad := proto.CloneOf(good)
			c.spoil(bad)
			_, err := stub.Launch(harness.Context(t), &cordonv1.LaunchRequest{Spec: bad})
			c.want.Check(t, err)
			// The answer comes after the rest of the clean-up.
			if after := footprintOnceDisksAreFree(t, s); after != before {
				t.Errorf("the supervisor went from %+v to %+v", before, after)
			}
		})
	}
}

func TestEveryProblemInASpecIsReportedAtOnce(t *testing.T) {
	spec := &cordonv1.Spec{Name: "a b", Network: &cordonv1.Network{Allow: []string{""}}, Limits: &cordonv1.Limits{Cpus: -1}}
	_, err := harness.Start(t).Stub().Launch(harness.Context(t), &cordonv1.LaunchRequest{Spec: spec})
	for _, detail := range status.Convert(err).Details() {
		if bad, ok := detail.(*errdetails.BadRequest); ok && len(bad.GetFieldViolations()) == 3 {
			return
		}
	}
	t.Errorf("got %v with %v, want three field violations", err, status.Convert(err).Details())
}

func TestRequestFromANewerClientIsRefused(t *testing.T) {
	s := harness.Start(t)
	stub, ctx := s.Stub(), harness.Context(t)
	unknown := func(field string) harness.Refusal {
		return harness.Refusal{Code: codes.InvalidArgument, Reason: "UNKNOWN_FIELD", Field: field}
	}
	extend := func(m proto.Message) {
		m.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	}
	launch := func(spec *cordonv1.Spec) error {
		_, err := stub.Launch(ctx, &cordonv1.LaunchRequest{Spec: spec})
		return err
	}
	mount := &cordonv1.Mount{Source: s.TempDir()}
	harness.Check(t, launch(&cordonv1.Spec{Name: "dev", Mounts: []*cordonv1.Mount{mount}}))
	extend(mount)
	unknown("spec.mounts[0]").Check(t, launch(&cordonv1.Spec{Mounts: []*cordonv1.Mount{mount}}))
	unknown("spec.network.mode").Check(t, launch(&cordonv1.Spec{Network: &cordonv1.Network{Mode: 99}}))

	command := &cordonv1.Command{Argv: client.Argv("touch", "ran")}
	extend(command)
	stream, err := stub.Exec(ctx)
	harness.Check(t, err)
	harness.Check(t, stream.Send(&cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Start{Start: &cordonv1.ExecStart{Sandbox: "dev", Command: command}}}))
	_, err = stream.Recv()
	unknown("start.command").Check(t, err)
	s.Sandbox("dev").Exec("ls").WantOut("")
}

func TestBadCallsOnASandboxHaveSpecificCodes(t *testing.T) {
	s := harness.Start(t)
	stub, ctx := s.Stub(), harness.Context(t)
	box := s.Launch("--name", "dev")
	run := func(ref string, argv ...string) error {
		_, err := stub.Run(ctx, &cordonv1.RunRequest{Sandbox: ref, Command: &cordonv1.Command{Argv: client.Argv(argv...)}})
		return err
	}
	harness.Check(t, run("dev", "true"))
	invalidField("command.argv").Check(t, run("dev"))
	invalidField("command.argv[1]").Check(t, run("dev", "echo", "a\x00b"))
	invalidField("sandbox").Check(t, run("", "true"))

	notFound := harness.Refusal{Code: codes.NotFound, Reason: "SANDBOX_NOT_FOUND", Field: "sandbox", Says: "nope"}
	notFound.Check(t, run("nope", "true"))
	_, err := stub.Teardown(ctx, &cordonv1.TeardownRequest{Sandbox: "nope"})
	notFound.Check(t, err)
	_, err = stub.GetCounters(ctx, &cordonv1.GetCountersRequest{Sandbox: "nope"})
	notFound.Check(t, err)

	_, err = stub.Launch(ctx, &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{Name: "dev"}})
	harness.Refusal{Code: codes.AlreadyExists, Reason: "ALREADY_EXISTS", Field: "spec.name"}.Check(t, err)

	box.Teardown()
	harness.Refusal{Code: codes.FailedPrecondition, Reason: "SANDBOX_NOT_RUNNING", Says: box.ID}.Check(t, run(box.ID, "true"))
}

func TestFullQuotaRefusesOnlyItsOwnCallerUntilThereIsRoom(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {sandboxes: 2, commands: 1}"))
	stub, ctx := s.Stub(), harness.Context(t)
	full := func(key string) harness.Refusal {
		return harness.Refusal{Code: codes.ResourceExhausted, Reason: "QUOTA_EXCEEDED", Says: "per_caller." + key}
	}
	first, second := s.Launch(), s.Launch()
	first.Supctl("exec", "-d", "--", "sleep", "600").OK()

	_, err := stub.Launch(ctx, &cordonv1.LaunchRequest{})
	full("sandboxes").Check(t, err)
	_, err = stub.Run(ctx, &cordonv1.RunRequest{Sandbox: second.ID, Command: &cordonv1.Command{Argv: client.Argv("true")}})
	full("commands").Check(t, err)
	s.As(harness.Bob).Sh("true").OK()

	first.Teardown()
	s.Sh("true").OK()
}

func TestMistakeOnTheCommandLineIsNamedAndNothingRuns(t *testing.T) {
	s := harness.Start(t)
	project := s.TempDir(
		harness.File{Name: "good.yaml", Content: "network:\n  allow: [a.test]\n"},
		harness.File{Name: "bad.yaml", Content: "network:\n  alow: [a.test]\n"},
	)
	run := func(flags ...string) harness.Result {
		return s.In(project).Sh("touch ran", append(flags, "--workspace", ".")...)
	}
	run("--mount", "gone:/m").WantCode(125).WantErr(project + "/gone")
	run("-f", "bad.yaml").WantCode(125).WantErr("bad.yaml", `"alow"`)
	run("--allow", "").WantCode(125).WantErr("--allow")
	run("--memory", "lots").WantCode(125).WantErr("--memory")
	run("--env", "UNSET").WantCode(125).WantErr("UNSET")
	run("--cwd", "gone").WantCode(125).WantErr("gone")
	if harness.Exists(filepath.Join(project, "ran")) {
		t.Fatal("the command ran")
	}
	run("-f", "good.yaml").OK()
	harness.WantOwner(t, filepath.Join(project, "ran"), harness.Alice)
}
