package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestImageTagIsAskedAboutOnlyByPull(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	tag := registry.push("tool", imageSaying(t, "old"))
	s.Sh("cat /says", "--image", tag).WantOut("old")
	registry.push("tool", imageSaying(t, "new"))
	before := registry.requests.Load()
	s.Restart()
	s.Sh("cat /says", "--image", tag+":latest").WantOut("old")
	if after := registry.requests.Load(); after != before {
		t.Errorf("a launch of a stored image made %d requests", after-before)
	}
	s.Supctl("images", "pull", tag).OK()
	s.Sh("cat /says", "--image", tag).WantOut("new")
	s.Sh("true", "--image", tag+":absent").WantCode(125).WantErr("tool:absent", "MANIFEST_UNKNOWN")
}

func TestImageLaunchesShareOneUnpackAndShowProgress(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	image := imageSaying(t, "shared")
	tag := registry.push("tool", image)
	begun, release := registry.holdLayer(image)
	stream, err := s.Stub().PullImage(harness.Context(t), &cordonv1.PullImageRequest{Image: &cordonv1.Image{Reference: tag}})
	harness.Check(t, err)
	for progress := new(cordonv1.PullProgress); progress.GetDoneBytes() == 0 || progress.GetTotalBytes() < progress.GetDoneBytes(); {
		response, err := stream.Recv()
		harness.Check(t, err)
		progress = response.GetProgress()
	}
	imageAwait(t, begun)
	var runs []*harness.Process
	for range 3 {
		run := s.Background("run", "--image", tag, "--", "cat", "/says")
		run.AwaitErr("waiting for another pull")
		runs = append(runs, run)
	}
	release()
	for _, run := range runs {
		run.Wait().WantOut("shared")
	}
	if len(begun) > 0 {
		t.Errorf("the layer was fetched %d more times", len(begun))
	}
}

func imageHelper(t *testing.T, s *harness.Supervisor) harness.Member {
	t.Helper()
	members := s.Processes()
	i := slices.IndexFunc(members, func(m harness.Member) bool { return m.Command == "cordon-image" })
	if i < 0 {
		t.Fatalf("no helper among %v", members)
	}
	return members[i]
}

func TestImageHelperHasNoPrivilegeAndIsClosedToItsCaller(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	image := imageOf(t)
	tag := registry.push("tool", image)
	begun, release := registry.holdLayer(image)
	pull := s.Background("images", "pull", tag)
	imageAwait(t, begun)
	pid := imageHelper(t, s).PID
	status := harness.ProcStatus(t, pid)
	if uids := strings.Fields(status["Uid"]); slices.Contains(uids, "0") || uids[1] != fmt.Sprint(harness.Alice.UID) ||
		strings.Trim(status["CapPrm"], "0") != "" || status["NoNewPrivs"] != "1" || status["Seccomp"] != "2" {
		t.Errorf("the helper's status is %v", status)
	}
	s.As(harness.Root).Host("ls", fmt.Sprintf("/proc/%d/root/", pid)).WantOut("etc\n")
	s.Host("ls", fmt.Sprintf("/proc/%d/cwd/", pid)).WantFailure().WantErr("Permission denied")
	s.Host("sh", "-c", fmt.Sprint("kill -0 ", pid)).WantFailure()
	release()
	pull.Wait().OK()
}

func TestImageUnpackThatIsCutShortLeavesNothing(t *testing.T) {
	for how, cut := range map[string]func(*testing.T, *harness.Supervisor, *harness.Process){
		"the client is killed": func(_ *testing.T, _ *harness.Supervisor, pull *harness.Process) { pull.Signal(syscall.SIGKILL) },
		"the helper is killed": func(t *testing.T, s *harness.Supervisor, pull *harness.Process) {
			harness.Check(t, syscall.Kill(imageHelper(t, s).PID, syscall.SIGKILL))
			pull.Wait().WantErr("was killed")
		},
		"the supervisor is killed": func(_ *testing.T, s *harness.Supervisor, _ *harness.Process) { s.Kill(); s.Restart() },
		"the supervisor stops":     func(_ *testing.T, s *harness.Supervisor, _ *harness.Process) { s.Restart() },
	} {
		t.Run(how, func(t *testing.T) {
			s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
			image := imageSaying(t, "whole")
			tag := registry.push("tool", image)
			begun, release := registry.holdLayer(image)
			pull := s.Background("images", "pull", tag)
			imageAwait(t, begun)
			cut(t, s, pull)
			if result := pull.Wait(); result.Code == 0 {
				t.Fatal(result)
			}
			testenv.Eventually(t, "the helpers' cgroup and files to go", func() bool {
				staged, _ := os.ReadDir(s.StateDir + "/images/v2/tmp")
				return len(staged) == 0 && !slices.ContainsFunc(s.Cgroups(), func(group string) bool { return strings.Contains(group, "/job-") })
			})
			imageWantNone(t, s)
			release()
			s.Sh("cat /says", "--image", tag).WantOut("whole")
		})
	}
}

func TestImagePullEndsAtTheOperatorsTimeout(t *testing.T) {
	s, registry := imageSupervisor(t, "images: {pull_timeout: 300ms}"), newImageRegistry(t, "")
	image := imageOf(t)
	tag := registry.push("tool", image)
	_, release := registry.holdLayer(image)
	s.Supctl("launch", "--image", tag).WantCode(125).WantErr("images.pull_timeout")
	release()
	s.Reload("")
	s.Launch("--image", tag)
}

func TestImageCredentialsServeOnePullOfOneCaller(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	tag := registry.push("private", imageSaying(t, "private"))
	registry.intercept(func(w http.ResponseWriter, r *http.Request) {
		user, password, _ := r.BasicAuth()
		if user == "alice" && password == "s3cret" {
			registry.content.ServeHTTP(w, r)
			return
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		http.Error(w, "who is "+password+" "+r.Header.Get("Authorization"), http.StatusUnauthorized)
	})
	s.Input("s3cret-stale\n").Supctl("images", "pull", tag, "--username", "alice").WantCode(125).WantErr("401").WantNowhere("s3cret").WantNowhere("YWxpY2U6")
	s.Input("s3cret\n").Supctl("images", "pull", tag, "--username", "alice").OK()
	s.Sh("cat /says", "--image", tag).WantOut("private")
	s.As(harness.Bob).Sh("cat /says", "--image", tag).WantCode(125).WantErr("401")
	s.As(harness.Root).Host("grep", "-r", "--include=*.json", "s3cret", s.StateDir).WantCode(1)
	if strings.Contains(s.Log(), "s3cret") {
		t.Error("the password is in the log")
	}
}

func TestImagePullObeysTheOperatorsNetworkPolicy(t *testing.T) {
	s, public, private := imageSupervisor(t, ""), newImageRegistry(t, ""), newImageRegistry(t, "mirror.test")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Check(t, err)
	local := newImageRegistry(t, fmt.Sprint("localhost:", listener.Addr().(*net.TCPAddr).Port))
	harness.Serve(t, listener, local)
	image := imageOf(t)
	for registry, policies := range map[*imageRegistry][]string{
		public:  {"deny: ['*.wild.test']", "deny: [" + world.ServerA + "]", "ceiling: {rules: [a.test]}", "ceiling: {modes: []}"},
		private: {"ceiling: {private: []}", "deny: [10.77.0.0/24]"},
		local:   {"ceiling: {loopback_ports: []}", "deny: [127.0.0.0/8]"},
	} {
		tag := registry.push("tool", image)
		for _, policy := range policies {
			s.Reload("network: {" + policy + "}")
			s.Supctl("images", "pull", tag).WantCode(125).WantErr("the operator's policy forbids it")
		}
		if n := registry.requests.Load(); n > 0 {
			t.Errorf("%s got %d requests that were forbidden", registry.host, n)
		}
		s.Reload("")
		s.Supctl("images", "pull", tag).OK()
	}
	s.Reload("network: {floor: [registry.wild.test], ceiling: {rules: []}}")
	s.As(harness.Bob).Supctl("images", "pull", public.host+"/tool").OK()
}

func TestImageRegistryCannotRedirectAPullPastThePolicy(t *testing.T) {
	s, registry := imageSupervisor(t, "network: {deny: [b.test]}"), newImageRegistry(t, "")
	tag := registry.push("tool", imageOf(t))
	for _, to := range []struct{ scheme, host, problem string }{
		{"https", "b.test", "denied by the rule"}, {"https", "mirror.test", "a private address"},
		{"http", "a.test", "plain HTTP"}, {"https", "c.test", ""},
	} {
		storage := newImageRegistry(t, to.host)
		storage.content = registry.content
		registry.intercept(func(w http.ResponseWriter, r *http.Request) {
			if strings.Contains(r.URL.Path, "/blobs/") {
				http.Redirect(w, r, to.scheme+"://"+to.host+r.URL.Path, http.StatusTemporaryRedirect)
			} else {
				registry.content.ServeHTTP(w, r)
			}
		})
		result := s.Supctl("images", "pull", tag).WantErr(to.problem)
		if allowed := to.problem == ""; (result.Code == 0) != allowed || (storage.requests.Load() > 0) != allowed {
			t.Errorf("%s got %d requests: %v", to.host, storage.requests.Load(), result)
		}
	}
}

func TestImagePullGoesThroughTheOperatorsProxy(t *testing.T) {
	proxy, registry := egressStartProxy(t), newImageRegistry(t, "a.outside.test")
	tag := registry.push("tool", imageSaying(t, "proxied"))
	s := imageSupervisor(t, proxy.config("agent:s3cr-stale", ""))
	s.Supctl("images", "pull", tag).WantCode(125).WantErr("status 407").WantNowhere("s3cr")
	s.Reload(proxy.config(egressProxyUserinfo, ""))
	s.Sh("cat /says", "--image", tag).WantOut("proxied")
	if !slices.Contains(proxy.asked(), "a.outside.test:443") {
		t.Errorf("the proxy was asked for %q", proxy.asked())
	}
}

func TestImageRegistryNeedsATrustedCertificate(t *testing.T) {
	tag := newImageRegistry(t, "").push("tool", imageOf(t))
	harness.Start(t, harness.Environment("SSL_CERT_FILE="+os.DevNull)).Supctl("images", "pull", tag).WantCode(125).WantErr("certificate")
	imageSupervisor(t, "").Supctl("images", "pull", tag).OK()
}

func TestImageNamedByDigestCannotBeSwappedByItsRegistry(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	genuine, forged := imageSaying(t, "genuine"), imageSaying(t, "forged")
	registry.push("tool", forged)
	digest, err := genuine.Digest()
	harness.Check(t, err)
	manifest, err := forged.RawManifest()
	harness.Check(t, err)
	registry.intercept(func(w http.ResponseWriter, r *http.Request) {
		if !strings.Contains(r.URL.Path, "/manifests/") {
			registry.content.ServeHTTP(w, r)
			return
		}
		// Of this type, the registry library believes the header.
		w.Header().Set("Content-Type", "application/vnd.docker.distribution.manifest.v1+prettyjws")
		w.Header().Set("Docker-Content-Digest", digest.String())
		_, _ = w.Write(manifest)
	})
	s.Sh("cat /says", "--image", registry.host+"/tool@"+digest.String()).WantCode(125).WantErr("has the digest")
	imageWantNone(t, s)
}

func TestImageVerifiedPullGetsNoStoredLayerThatItsRegistryLacks(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	image := imageSaying(t, "private")
	layers, err := image.Layers()
	harness.Check(t, err)
	first, err := layers[0].Digest()
	harness.Check(t, err)
	s.Supctl("images", "pull", registry.push("private", image)).OK()
	// One has the stored image's digest, and the other only its first layer.
	for _, tag := range []string{registry.push("same", image), registry.push("other", imageSaying(t, "other"))} {
		pull := func() (*cordonv1.StoredImage, error) {
			return s.Client().PullImage(harness.Context(t), &cordonv1.PullImageRequest{Image: &cordonv1.Image{Reference: tag}, Verify: true}, nil)
		}
		registry.intercept(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasSuffix(r.URL.Path, first.String()) {
				http.NotFound(w, r)
			} else {
				registry.content.ServeHTTP(w, r)
			}
		})
		if _, err := pull(); err == nil || !strings.Contains(err.Error(), "layer 1 of") {
			t.Errorf("%s without its layer: %v", tag, err)
		}
		registry.intercept(registry.content.ServeHTTP)
		stored, err := pull()
		harness.Check(t, err)
		if slices.ContainsFunc(stored.GetNames(), func(name string) bool { return strings.HasPrefix(name, tag) }) {
			t.Errorf("the pull named the image: %v", stored)
		}
		s.Sh("test -s /says", "--image", stored.GetDigest()).OK()
	}
	s.Sh("true", "--image", "sha256:"+strings.Repeat("0", 64)).WantCode(125).WantErr("you have no image with the digest")
}
