package e2e

import (
	"archive/tar"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// dockerPatience is for steps that unpack or start much.
const dockerPatience = 5 * time.Minute

// curlLayer has the host's curl with its libraries, and no certificates.
func curlLayer(t *testing.T) (entries []imageEntry) {
	t.Helper()
	curl := testenv.RequireTool(t, "/usr/bin/curl")
	libraries, err := exec.Command("ldd", curl).Output()
	harness.Check(t, err)
	for _, file := range append(regexp.MustCompile(`/\S+`).FindAllString(string(libraries), -1), curl) {
		entries = append(entries, imageEntry{tar.TypeReg, file[1:], harness.ReadFile(t, file), 0o755})
	}
	return entries
}

func TestDockerRunsInsideUnderTheSandboxsRules(t *testing.T) {
	image := os.Getenv("CORDON_TEST_DOCKER")
	if image == "" {
		testenv.RunsElsewhere(t, "test-docker", "it needs gVisor and an image with Docker")
	}
	s, user := startTrusting(t)
	up, registry := routeServe(t, nil), newImageRegistry(t, "")
	base := registry.push("base", imageOf(t, curlLayer(t)))
	// A rule with a method has the gateway end TLS, so dockerd and the containers must trust the sandbox's CA.
	launch := user.Background("launch", gVisor, "--image", image, "--root", "--disk", "256MiB", "--allow", "GET https://"+registry.host+"/**", "--allow", "HEAD https://"+registry.host+"/**", "--allow", "a.test", up.secret())
	box := user.Sandbox(strings.TrimSpace(launch.WaitFor(dockerPatience).OK()))
	sh := func(script string) harness.Result {
		t.Helper()
		return box.Background("exec", "--", "sh", "-ec", "BASE="+base+"; "+script).WaitFor(dockerPatience)
	}
	daemon := box.Background("exec", "--", "/run/cordon/bin/cordon-dockerd")
	defer func() {
		if t.Failed() {
			_, log, _ := strings.Cut(daemon.Stderr(), "API listen on")
			t.Log(log)
		}
	}()
	daemon.AwaitErr("API listen on")
	sh("docker pull $BASE").OK()

	// A container stays in the group that has the sandbox's limit on processes.
	sh("docker run --rm $BASE cat /proc/self/cgroup").WantOutHas(":pids:/cordon\n")
	sh("docker run --rm $BASE curl -sS -o /dev/null http://a.test/mb/2").OK()
	if got := harness.HostCounters(box.Counters(), "a.test").GetRxBytes(); got < 2<<20 {
		t.Errorf("a container's download of 2 MiB was counted as %d bytes", got)
	}
	sh("docker run --rm $BASE sh -c 'curl -sS http://b.test/; echo $?; curl -sS http://192.0.2.11/; echo $?'").WantOut("6\n7\n")
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_REFUSED, "b.test")
	if n := s.World.Connections("192.0.2.11:80"); n != 0 {
		t.Errorf("a refused address got %d connections", n)
	}
	sh(`docker run --rm $BASE curl -sS ` + withToken + up.url("/run")).WantOutHas("/run via")
	up.wantLast("Authorization", "Bearer "+realToken)

	sh(`mkdir /app; cd /app
		printf '%s\n' "FROM $BASE" 'USER root' 'RUN mkdir /www && curl -sSf -o /www/index.html ` + up.url("/build") + `' 'CMD ["httpd", "-f", "-h", "/www"]' >Dockerfile
		docker build -t web .`).OK()
	sh(`cd /app
		echo '{version: "3", services: {web: {image: web, ports: ["8080:80"]}, client: {image: web}}}' >docker-compose.yml
		COMPOSE_HTTP_TIMEOUT=300 docker-compose up -d`).OK()
	const retried = "curl -sS --retry 30 --retry-delay 1 --retry-all-errors "
	sh("docker exec app_client_1 "+retried+"http://web/ http://a.test/ "+up.url("/exec")).WantOutHas("/build via", "a.test / via", "/exec via")
	forward := box.Background("forward", "0:8080")
	forward.AwaitOut("\n")
	s.Host("sh", "-c", retried+forward.Stdout()).WantOutHas("/build via")

	box.Supctl("fork").WantCode(125).WantErr("a network of its own making", "--files-only")
	sh(retried + "http://127.0.0.1:8080/").WantOutHas("/build via")
}
