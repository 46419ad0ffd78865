package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func quotaRefusal(field, says string) harness.Refusal {
	return harness.Refusal{Code: codes.ResourceExhausted, Reason: "QUOTA_EXCEEDED", Field: field, Says: says}
}

func quotaShell(script string) *cordonv1.Command {
	return &cordonv1.Command{Argv: client.Argv("sh", "-c", script)}
}

func TestCallersMemoryIsBoundedWhateverItsSandboxesAskFor(t *testing.T) {
	harness.NativeOnly(t, harness.OwnUse)
	const touch96MiB = "exec dd if=/dev/zero of=/dev/null bs=96M count=1"
	s := harness.Start(t, harness.Config("per_caller: {memory: 160MiB}"))
	holder, box := s.Launch("--memory", "1GiB"), s.Launch("--memory", "1GiB")
	box.Sh(touch96MiB).OK()

	holder.Sh("head -c 96M /dev/zero >/tmp/held").OK()
	box.Sh(touch96MiB).WantCode(137).WantErr("per_caller.memory", "160")
	s.As(harness.Bob).Sh(touch96MiB).OK()
	holder.Exec("test", "-s", "/tmp/held").OK()

	s.Reload("per_caller: {memory: 320MiB}")
	s.Sh(touch96MiB).OK()
	box.Sh(touch96MiB).OK()
}

func TestCallersPidsAreBoundedWhateverItsSandboxesAskFor(t *testing.T) {
	harness.NativeOnly(t, harness.OwnUse)
	const forks = "for i in $(seq 40); do sleep 600 & done"
	s := harness.Start(t, harness.Config("per_caller: {pids: 64}"))
	before := s.Footprint()
	first, second := s.Launch("--pids", "1000"), s.Launch("--pids", "1000")
	first.Sh("echo kept >/tmp/result; " + forks).OK()
	refused := second.Sh(forks).WantFailure().WantNowhere("--pids")
	// Newer kernels tell a v2 group nothing of a refusal by a group above it.
	if s.Cgroup.Pids != s.Cgroup.Unified {
		refused.WantErr("per_caller.pids")
	}
	if n := first.Inspect().Usage.GetPids() + second.Inspect().Usage.GetPids(); n != 63 {
		t.Errorf("the caller has %d jobs, want 63", n)
	}
	s.As(harness.Bob).Sh(forks).OK()
	s.As(harness.Bob).Sh(forks, "--pids", "8").WantFailure().WantErr("(--pids) refused")

	// Its helpers are counted apart, so its results can still be fetched.
	dir := s.TempDir()
	s.Supctl("cp", first.ID+":/tmp/result", dir).OK()
	first.Teardown()
	second.Teardown()
	s.AwaitFootprint(before)
}

func TestInitsAndHelpersAreBoundedApartFromTheCommands(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {helper_memory: 700MiB, helper_pids: 300}"))
	repository := s.TempDir()
	s.In(repository).Host("git", "init", "-q").OK()
	box := s.Launch("--allow", "a.test", "--workspace", s.TempDir(), "--cow")
	box.Sh("curl -sS http://a.test/ >f").OK()

	memoryFile := "memory.limit_in_bytes"
	if s.Cgroup.Memory == s.Cgroup.Unified {
		memoryFile = "memory.max"
	}
	read := func(root, group, file string) string {
		paths, _ := filepath.Glob(filepath.Join(root, "cordon-*", group, file))
		if len(paths) != 1 {
			t.Fatalf("%s of %s is at %q", file, group, paths)
		}
		return strings.TrimSpace(harness.ReadFile(t, paths[0]))
	}
	for group, want := range map[string]string{box.ID: "1073741824 4096", "*.helpers": "734003200 300"} {
		got := read(s.Cgroup.Memory, group, memoryFile) + " " + read(s.Cgroup.Pids, group, "pids.max")
		if got != want || read(s.Cgroup.Pids, group, "pids.current") == "0" {
			t.Errorf("%s is bounded by %s, want %s and a member", group, got, want)
		}
	}

	// With no room in the total, no kind of helper starts, though commands do.
	s.Reload("per_caller: {helper_pids: 1}")
	// Under gVisor only a call that replaces a file needs a helper outside.
	other := s.TempDir(harness.File{Name: "f", Content: "new"})
	needHelpers := func() []harness.Result {
		return []harness.Result{s.Sh("true", "--workspace", repository), s.Supctl("cp", other+"/f", box.ID+":f"), box.Supctl("diff")}
	}
	for _, result := range needHelpers() {
		result.WantCode(125).WantErr("per_caller.helper_pids")
	}
	stub, ctx := s.Stub(), harness.Context(t)
	_, err := stub.Launch(ctx, &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{Workspace: &cordonv1.Workspace{Source: repository}}})
	quotaRefusal("", "per_caller.helper_pids").Check(t, err)
	if !harness.UnderGVisor() {
		_, err = stub.Stat(ctx, &cordonv1.StatRequest{Sandbox: box.ID, Path: []byte("f")})
		quotaRefusal("", "per_caller.helper_pids").Check(t, err)
	}
	box.Sh("cat f").WantOutHas("a.test")
	s.Reload("{}")
	for _, result := range needHelpers() {
		result.OK()
	}

	// Nor does the total keep a tree from being deleted.
	box.Teardown()
	s.Reload("per_caller: {helper_pids: 1}")
	box.Supctl("discard").OK()
	wantNoChangeSets(t, s)
}

func TestOversizedRequestsAreRefusedAsExhaustion(t *testing.T) {
	s := harness.Start(t)
	stub, ctx, dir := s.Stub(), harness.Context(t), s.TempDir()
	launch := func(asked *cordonv1.Spec) error {
		_, err := stub.Launch(ctx, &cordonv1.LaunchRequest{Spec: asked})
		return err
	}
	mounts := func(n int) *cordonv1.Spec {
		asked := &cordonv1.Spec{}
		for i := range n {
			asked.Mounts = append(asked.Mounts, &cordonv1.Mount{Source: dir, Target: fmt.Sprint("/mnt/", i)})
		}
		return asked
	}
	rules := func(format string, n int) *cordonv1.Spec {
		network := &cordonv1.Network{}
		for i := range n {
			network.Allow = append(network.Allow, fmt.Sprintf(format, 1+2*i))
		}
		return &cordonv1.Spec{Network: network}
	}
	harness.Check(t, launch(mounts(spec.MaxMounts)))
	quotaRefusal("spec.mounts", "at most 128").Check(t, launch(mounts(spec.MaxMounts+1)))
	harness.Check(t, launch(rules("h%d.test", spec.MaxRules)))
	quotaRefusal("spec.network.allow", "at most 20000").Check(t, launch(rules("h%d.test", spec.MaxRules+1)))
	quotaRefusal("spec.network.allow[0]", "port ranges").Check(t, launch(rules("a.test:%d", policy.MaxHostRanges+1)))

	// Small on the wire, and a hundred megabytes once decoded.
	swollen := &cordonv1.Spec{Mounts: slices.Repeat([]*cordonv1.Mount{{}}, 1<<20)}
	quotaRefusal("", "too many entries").Check(t, launch(swollen))
	if err := launch(&cordonv1.Spec{Name: strings.Repeat("x", 4<<20)}); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("a request of over 4 MiB: %v", err)
	}
}

func TestUnreadResponsesRefuseOnlyTheirCallerUntilTheyAreDropped(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {buffers: 8MiB}"))
	// A window that grew would move the responses into the client.
	box, conn, stub := s.Launch(), s.Conn(grpc.WithStaticStreamWindowSize(64<<10)), s.Stub()
	run := &cordonv1.RunRequest{Sandbox: box.ID, Command: quotaShell("head -c 1M /dev/zero")}
	// Those that are read cost nothing, however many there are.
	for range 24 {
		got, err := stub.Run(harness.Context(t), run)
		if err != nil || len(got.GetStdout()) != 1<<20 {
			t.Fatalf("%d bytes, %v", len(got.GetStdout()), err)
		}
	}

	ctx, drop := context.WithCancel(harness.Context(t))
	defer drop()
	for range 12 {
		unread, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, cordonv1.SupervisorService_Run_FullMethodName)
		harness.Check(t, err)
		_ = unread.SendMsg(run)
		_, _ = unread.Header() // It comes with the response, or the refusal.
	}
	if got, err := stub.Run(ctx, run); err == nil && !got.GetTruncated() {
		t.Error("there is room for a whole response beside twelve unread ones")
	}
	// A few idle calls take what is left.
	var err error
	for n := 0; err == nil && n < 16; n++ {
		watch, watchErr := stub.WatchEvents(ctx, &cordonv1.WatchEventsRequest{Follow: true})
		harness.Check(t, watchErr)
		_, _ = watch.Header()
		_, err = stub.List(ctx, &cordonv1.ListRequest{})
	}
	quotaRefusal("", "per_caller.buffers").Check(t, err)
	s.As(harness.Bob).Sh("true").OK()

	drop()
	testenv.Eventually(t, "room for a whole response", func() bool {
		got, err := stub.Run(harness.Context(t), run)
		return err == nil && !got.GetTruncated()
	})
}

func TestRequestsThatPileUpCostTheirCallerItsConnection(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {buffers: 8MiB}"))
	box, stub, ctx := s.Launch(), s.Stub(), harness.Context(t)
	start := func(script string) cordonv1.SupervisorService_ExecClient {
		stream, err := stub.Exec(ctx)
		harness.Check(t, err)
		harness.Check(t, stream.Send(&cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Start{Start: &cordonv1.ExecStart{Sandbox: box.ID, Command: quotaShell(script)}}}))
		_, err = stream.Recv()
		harness.Check(t, err)
		return stream
	}
	input := &cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Input{Input: &cordonv1.Input{Input: &cordonv1.Input_Stdin{Stdin: make([]byte, 2<<20)}}}}

	// Input that is read costs nothing, however much there is.
	reader := start("head -c 32M | wc -c")
	for range 16 {
		harness.Check(t, reader.Send(input))
	}
	if got, err := reader.Recv(); string(got.GetStdout().GetData()) != "33554432\n" {
		t.Fatalf("%v, %v", got, err)
	}

	var deaf []cordonv1.SupervisorService_ExecClient
	for range 12 {
		deaf = append(deaf, start("exec sleep 600"))
	}
	for _, stream := range deaf {
		_ = stream.Send(input) // Recv has the reason for a failure.
	}
	if _, err := deaf[0].Recv(); status.Code(err) != codes.Unavailable {
		t.Errorf("with 24 MiB of input held: %v", err)
	}
	testenv.Eventually(t, "the log to name the quota", func() bool { return strings.Contains(s.Log(), "per_caller.buffers") })
	box.Exec("true").OK()
}

func TestCancelledCallCountsUntilItsHandlerReturns(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {calls: 4}"))
	// A call waits for the adoption of its sandbox, which waits for this init.
	box := s.Launch()
	init := s.Helper(box, "init")
	harness.Check(t, syscall.Kill(init, syscall.SIGSTOP))
	crashAndRestart(s)
	stub := s.Stub()
	list := func() error {
		_, err := stub.List(harness.Context(t), &cordonv1.ListRequest{})
		return err
	}
	var err error
	for n := 0; err == nil && n < 40; n++ {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		_, _ = stub.Get(ctx, &cordonv1.GetRequest{Sandbox: box.ID})
		cancel()
		err = list()
	}
	quotaRefusal("", "per_caller.calls").Check(t, err)
	harness.Check(t, syscall.Kill(init, syscall.SIGCONT))
	testenv.Eventually(t, "the quota to come back", func() bool { return list() == nil })
}

func TestCallerCannotMakeTheSupervisorHoldMoreThanItsDescriptors(t *testing.T) {
	const limit = 200
	s := harness.Start(t, harness.Config(fmt.Sprintf("per_caller: {descriptors: %d}", limit)))
	stub, ctx := s.Stub(), harness.Context(t)
	_, err := stub.List(ctx, &cordonv1.ListRequest{})
	harness.Check(t, err)
	before := s.Footprint()
	var boxes []string
	launch := func() error {
		got, err := stub.Launch(ctx, &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{Network: &cordonv1.Network{Allow: []string{"a.test"}}}})
		if err == nil {
			boxes = append(boxes, got.GetSandbox().GetId())
			s.Sandbox(got.GetSandbox().GetId()).Sh("curl -sS http://a.test/").OK()
		}
		return err
	}
	command := func() error {
		_, err := stub.StartCommand(ctx, &cordonv1.StartCommandRequest{Sandbox: boxes[0], Command: quotaShell("exec sleep 600"), OpenStdin: true})
		return err
	}
	for _, more := range []func() error{launch, command} {
		err := launch()
		for n := 0; err == nil && n < limit; n++ {
			err = more()
		}
		quotaRefusal("", "per_caller.descriptors").Check(t, err)
		if held := s.Footprint().Descriptors - before.Descriptors; held > limit {
			t.Errorf("the supervisor holds %d descriptors for a caller that may have %d", held, limit)
		}
		s.As(harness.Bob).Sh("true").OK()
		s.Supctl(append([]string{"teardown"}, boxes...)...).OK()
		boxes = nil
	}
}

func TestASandboxIsChargedForEveryDescriptorThatItHolds(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	in := func(mode spec.GitMode) spec.Workspace { return spec.Workspace{Source: "/w", Git: mode} }
	for name, c := range map[string]struct {
		flags []string
		// priced has what the charge depends on.
		priced spec.Spec
	}{
		"a gateway":              {},
		"a copy":                 {[]string{"--workspace", "w", "--cow"}, spec.Spec{Workspace: in(spec.GitReadOnly)}},
		"private git":            {[]string{"--workspace", "w", "--git", "private"}, spec.Spec{Workspace: in(spec.GitPrivate)}},
		"synced git and a route": {append(routeFlags(t, "https://b.test"), "--workspace", "w", "--git", "sync"), spec.Spec{Workspace: in(spec.GitSync), Routes: make([]spec.Route, 1)}},
	} {
		t.Run(name, func(t *testing.T) {
			// Spares would come and go between the counts.
			s := harness.Start(t, harness.Config("{spares: 0, disks: {size: 16MiB}}"))
			g := newGitShell(t, routeCaller(s), `repo w`)
			const sandboxes = 2
			before := s.Footprint().Descriptors
			for range sandboxes {
				g.Launch(append([]string{"--allow", "a.test"}, c.flags...)...).Sh("curl -sS http://a.test/").OK()
			}
			charged := sandboxes * quota.SandboxDescriptors(&c.priced)
			testenv.Eventually(t, fmt.Sprint("at most ", charged, " more descriptors"), func() bool { return s.Footprint().Descriptors-before <= charged })
		})
	}
}

func TestLoopbackPortsCountAgainstTheCallersDescriptors(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {descriptors: 140}"))
	const many, few = "localhost:20001-20064", "localhost:20001-20032"
	refused := func(r harness.Result) { r.WantCode(125).WantErr("per_caller.descriptors") }
	refused(s.Supctl("launch", "--allow", many))
	box := s.Launch("--allow", few)
	refused(s.Supctl("launch", "--allow", few))
	refused(box.Supctl("allow", many))

	box.Supctl("revoke", few).OK()
	other := s.Launch("--allow", few)
	refused(box.Supctl("allow", few))
	other.Teardown()
	box.Supctl("allow", few).OK()
}

func TestSandboxAtItsLimitsStopsNobodyElsesCommands(t *testing.T) {
	// Each script makes /tmp/full once it is at its limit, and then stays there.
	for name, script := range map[string]string{
		"forks": `
while True:
    try:
        if os.fork() == 0:
            time.sleep(120)
            os._exit(0)
    except BlockingIOError:
        full()`,
		"connections": `
resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192))
address, held = socket.gethostbyname('a.test'), []
while True:
    if len(held) < 4200:
        held.append(socket.socket())
        held[-1].connect_ex((address, 7000))
    else:
        socket.socket().connect_ex((address, 7000))
        full()`,
		"DNS and events": `
for i in itertools.count():
    with contextlib.suppress(OSError):
        socket.gethostbyname(f'h{i}.refused.test')
    if i > 2000:
        full()`,
		"output": `
os.set_blocking(2, False)
while True:
    if not select.select([], [2], [], 0.5)[1]:
        full()
    with contextlib.suppress(BlockingIOError):
        os.write(2, bytes(1 << 16))`,
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.Start(t)
			loud := s.Launch("--allow", "a.test", "--pids", "64")
			quiet := []harness.Sandbox{s.Launch("--allow", "a.test"), s.As(harness.Bob).Launch("--allow", "a.test")}
			// Its caller reads neither its output nor its events.
			stub, ctx := s.Stub(), harness.Context(t)
			_, err := stub.WatchEvents(ctx, &cordonv1.WatchEventsRequest{Sandbox: loud.ID, Follow: true})
			harness.Check(t, err)
			stream, err := stub.Exec(ctx)
			harness.Check(t, err)
			program := `import contextlib, itertools, os, resource, select, signal, socket, time
signal.alarm(120)
def full():
    open('/tmp/full', 'w').close()
    time.sleep(0.001)` + script
			harness.Check(t, stream.Send(&cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Start{Start: &cordonv1.ExecStart{
				Sandbox: loud.ID, Command: &cordonv1.Command{Argv: client.Argv("python3", "-c", program)},
			}}}))
			testenv.Eventually(t, "the sandbox to reach its limit", func() bool {
				_, err := stub.Stat(ctx, &cordonv1.StatRequest{Sandbox: loud.ID, Path: []byte("/tmp/full")})
				return err == nil
			})

			for _, box := range quiet {
				box.Sh("curl -sS http://a.test/").WantOutHas("a.test /")
			}
			s.As(harness.Bob).Sh("curl -sS http://a.test/", "--allow", "a.test").WantOutHas("a.test /")
			if loud.Inspect().Usage.GetPids() == 0 {
				t.Error("the load had ended")
			}
			loud.Teardown()
		})
	}
}
