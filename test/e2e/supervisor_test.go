package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestSupervisorAnswersHealthChecksAndReflection(t *testing.T) {
	const service = "cordon.v1.SupervisorService"
	conn, ctx := harness.Start(t).Conn(), harness.Context(t)
	for _, name := range []string{"", service} {
		health, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{Service: name})
		if health.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING {
			t.Errorf("the health of %q is %v: %v", name, health, err)
		}
	}
	stream, err := grpc_reflection_v1.NewServerReflectionClient(conn).ServerReflectionInfo(ctx)
	harness.Check(t, err)
	harness.Check(t, stream.Send(&grpc_reflection_v1.ServerReflectionRequest{
		MessageRequest: &grpc_reflection_v1.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: service + ".Launch"},
	}))
	answer, err := stream.Recv()
	if len(answer.GetFileDescriptorResponse().GetFileDescriptorProto()) == 0 {
		t.Errorf("reflection gave %v: %v", answer, err)
	}
}

func TestOnlyTheSocketsGroupMayCall(t *testing.T) {
	s := harness.Start(t, harness.Flags("--socket-group", fmt.Sprint(harness.Alice.GID)))
	s.Sh("true").OK()
	s.As(harness.Bob).Sh("true").WantCode(125).WantErr("permission denied", "--socket-group")
}

func TestWithNoSupervisorTheErrorSaysHowToStartOne(t *testing.T) {
	alice := harness.NewCaller(t, filepath.Join(harness.TempDir(t, harness.Root), "none.sock"))
	alice.Sh("true").WantCode(125).WantErr("none.sock", "sudo", "supervisor")
	alice.Supctl("doctor").WantCode(1).WantOutHas("sudo", "supervisor")
	alice.Supctl("version").WantCode(0).WantOutHas("supctl")
}

func TestDoctorPassesOnAHostThatWorks(t *testing.T) {
	s := harness.Start(t)
	s.Supctl("doctor").OK()
	s.Supctl("ls", "-q").WantOut("")
	if version := harness.JSONMember(t, s.Supctl("version", "-o", "json").OK(), "supervisor"); len(version) <= len(`""`) {
		t.Errorf("the supervisor's version is %s", version)
	}
}

func TestWhatTheHostCannotDoHasItsOwnReasonAndARemedy(t *testing.T) {
	s := harness.Start(t, harness.Wrapper(testenv.RequireTool(t, "setpriv"), "--bounding-set", "-net_admin"))
	spec := &cordonv1.Spec{Network: &cordonv1.Network{Allow: []string{"a.test"}}}
	_, err := s.Stub().Launch(harness.Context(t), &cordonv1.LaunchRequest{Spec: spec})
	harness.Refusal{Code: codes.FailedPrecondition, Reason: "HOST_UNSUPPORTED", Says: "`Diagnose()` says what it needs"}.Check(t, err)
	s.Supctl("launch", "--allow", "a.test").WantCode(125).WantErr("`supctl doctor` says what it needs")
	s.Supctl("doctor").WantCode(1).WantOutHas("NET_ADMIN")
}

func TestSupervisorRefusesToStartWhereItCouldNotServe(t *testing.T) {
	s := harness.Start(t)
	supervisor, root := harness.Binary(t, "supervisor"), s.As(harness.Root)
	dir := root.TempDir(harness.File{Name: "bad.yaml", Content: "admin: [0]\n"})
	fresh := []string{"--socket", dir + "/s", "--state-dir", dir + "/state"}

	s.Host(supervisor, fresh...).WantCode(1).WantErr("must run as root")
	root.Host(supervisor, append(fresh, "--config", dir+"/bad.yaml")...).WantCode(1).WantErr(`"admin"`)
	root.Host(supervisor, "--socket", dir+"/s", "--state-dir", s.StateDir).WantCode(1).WantErr("another supervisor")
	s.Sh("true").OK()
}

func TestBadConfigLeavesTheOldOneInForce(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {sandboxes: 1}"))
	s.Launch()
	if s.TryReload("per_caller: {sandboxes: 2, comands: 1}") {
		t.Fatal("a misspelt key was accepted")
	}
	s.Supctl("launch").WantCode(125).WantErr("per_caller.sandboxes")
	s.Reload("per_caller: {sandboxes: 2}")
	s.Launch()
}

func TestNextSupervisorRemovesWhatItCannotAdopt(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--name", "dev", "--allow", "a.test")
	box.Sh("curl -sSf http://a.test/ && { setsid sleep 600 & }").OK()
	ofTheSandbox := func(dir string) bool { return strings.Contains(dir, box.ID) }

	s.PowerOff()
	if !slices.ContainsFunc(s.Cgroups(), ofTheSandbox) {
		t.Fatal("the killed supervisor left nothing to remove")
	}
	s.Sh("true").WantCode(125).WantErr("start it again")

	s.Restart()
	if slices.ContainsFunc(s.Cgroups(), ofTheSandbox) || len(s.Processes()) != 1 {
		t.Errorf("the next supervisor has the cgroups %q and the processes %v", s.Cgroups(), s.Processes())
	}
	s.Launch("--name", "dev").Exec("true").OK()
}

func TestConcurrentSandboxesDoNotMixAndLeaveNothing(t *testing.T) {
	const sandboxes = 8
	s := harness.Start(t)
	api, ctx := s.Client(), harness.Context(t)
	visit := func(host string) {
		box, err := api.Launch(ctx, &cordonv1.Spec{Network: &cordonv1.Network{Allow: []string{host}}})
		if err != nil {
			t.Error(err)
			return
		}
		out, runErr := box.Command(ctx, "curl", "-sS", "http://"+host+"/").CombinedOutput()
		ended, endErr := box.Teardown(ctx)
		hosts := ended.GetCounters().GetHosts()
		if runErr != nil || endErr != nil || !strings.HasPrefix(string(out), host+" ") || len(hosts) != 1 || hosts[0].GetHost() != host {
			t.Errorf("%s: output %q (%v), counters %v (%v)", host, out, runErr, hosts, endErr)
		}
	}
	visit("first.wild.test")
	before := s.Footprint()

	var visits sync.WaitGroup
	for i := range sandboxes {
		visits.Go(func() { visit(fmt.Sprintf("n%d.wild.test", i)) })
	}
	visits.Wait()
	s.AwaitFootprint(before)
}
