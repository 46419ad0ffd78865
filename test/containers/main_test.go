//go:build containers

// Package containers runs the image and the manifests of deploy/containers under
// podman, and shows the manifests to a Kubernetes API server.
package containers

import (
	"io"
	"log"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

const (
	pagePath     = "docs/containers.md"
	registryHost = "registry.wild.test"
	// sandboxImage is pulled by the supervisor, over TLS.
	sandboxImage = registryHost + "/busybox"
)

func TestMain(m *testing.M) { harness.Main(m) }

// host is root at a shell in the checkout, on a machine with podman.
type host struct {
	harness.Caller
	t *testing.T
}

func newHost(t *testing.T) host {
	t.Helper()
	w := harness.World(t)
	if os.Getenv("CORDON_TEST_ENCLOSURE") == "" {
		testenv.Unavailable(t, "podman would use this machine's own storage and cgroups; run make test-containers")
	}
	goEnv, err := exec.Command("go", "env", "GOCACHE", "GOMODCACHE").Output()
	harness.Check(t, err)
	buildCache, modules, _ := strings.Cut(strings.TrimSpace(string(goEnv)), "\n")
	home := harness.TempDir(t, harness.Root)
	harness.WriteFile(t, harness.Root, home+"/sudo", "#!/bin/sh\nexec env \"$@\"\n")
	return host{t: t, Caller: harness.NewCaller(t, "").As(harness.Root).In(harness.Checkout(t, ".")).Env(
		"PATH="+home+":"+os.Getenv("PATH"), "HOME="+home, "CA_BUNDLE="+w.CAFile, "DISABLE_HC_SYSTEMD=true",
		// It takes minutes to build, and the chart's test runs it.
		"RUNSC=",
		// Git would refuse a checkout that is another user's.
		"GOFLAGS=-buildvcs=false", "GOCACHE="+buildCache, "GOMODCACHE="+modules, "GOPROXY=off",
	)}
}

// run puts the world's hosts in the place of a page's.
func (h host) run(commands string) harness.Result {
	h.t.Helper()
	commands = strings.NewReplacer("example.org", "a.test", "example.com", "b.test", "docker.io/library/busybox", sandboxImage).Replace(commands)
	return h.Spawn(h.Command("bash", "-euo", "pipefail", "-c", commands)).WaitFor(5 * time.Minute)
}

func (h host) podman(args ...string) harness.Result {
	h.t.Helper()
	return h.Host("podman", args...)
}

// images are made once, by the first test that needs them.
var images struct {
	sync.Once
	made bool
}

// busyboxRoot makes a root filesystem of this machine's busybox.
func (h host) busyboxRoot(owner harness.User) string {
	h.t.Helper()
	root, busybox := harness.TempDir(h.t, owner), testenv.RequireTool(h.t, "busybox")
	harness.WriteFile(h.t, owner, root+"/bin/busybox", harness.ReadFile(h.t, busybox))
	harness.Check(h.t, os.Chmod(root+"/bin/busybox", 0o755))
	for _, applet := range strings.Fields("sh cat cut dd grep id ls rm sleep touch true wget") {
		harness.Symlink(h.t, owner, "busybox", root+"/bin/"+applet)
	}
	return root
}

// makeBaseImage gives busybox to podman and to the world's registry.
func (h host) makeBaseImage() {
	h.t.Helper()
	archive := h.TempDir() + "/image.tar"
	h.In(h.busyboxRoot(harness.Root)).Script(`tar -c . | podman import -q --change ENV=PATH=/usr/local/bin:/bin - docker.io/library/busybox
		podman save -q -o ` + archive + ` docker.io/library/busybox`).OK()
	image, err := tarball.ImageFromPath(archive, nil)
	harness.Check(h.t, err)
	w := harness.World(h.t)
	w.Handle(registryHost, registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	tag, err := name.NewTag(sandboxImage)
	harness.Check(h.t, err)
	harness.Check(h.t, remote.Write(tag, image, remote.WithTransport(&http.Transport{TLSClientConfig: w.ClientTLS()})))
}

// withImages runs the page's commands that build localhost/cordon and localhost/agent.
func (h host) withImages() host {
	h.t.Helper()
	testenv.RequireTool(h.t, "podman")
	images.Do(func() {
		h.makeBaseImage()
		h.run(harness.ReadPage(h.t, pagePath).Block("sh", "make image")).OK()
		images.made = true
	})
	if !images.made {
		h.t.Fatal("an earlier test could not make the images")
	}
	return h
}

// container is a running container, by its name.
type container struct {
	host
	name string
}

func (c container) exec(argv ...string) harness.Result {
	c.t.Helper()
	return c.podman(append([]string{"exec", c.name}, argv...)...)
}

func (c container) sh(script string) harness.Result {
	c.t.Helper()
	return c.exec("sh", "-ec", strings.ReplaceAll(script, "$IMAGE", sandboxImage))
}

func (c container) inspect(field string) string {
	c.t.Helper()
	return c.podman("inspect", "--format", "{{"+field+"}}", c.name).OK()
}

func (c container) awaitSupervisor() {
	c.t.Helper()
	testenv.Eventually(c.t, "a supervisor to answer in "+c.name, func() bool { return c.exec("supctl", "ls").Code == 0 })
}

// cleanUp runs a podman command when the test ends, and after a failure shows a container's log first.
func (h host) cleanUp(logged string, args ...string) {
	h.t.Cleanup(func() {
		if h.t.Failed() {
			out, _ := h.Command("podman", "logs", logged).CombinedOutput()
			h.t.Logf("the log of %s:\n%s", logged, out)
		}
		if out, err := h.Command("podman", args...).CombinedOutput(); err != nil {
			h.t.Errorf("podman %v: %v\n%s", args, err, out)
		}
	})
}

// wantOnlyAllowedHost runs a sandbox that may reach a.test alone, and then one that may reach b.test.
func (c container) wantOnlyAllowedHost() {
	c.t.Helper()
	w := harness.World(c.t)
	fetch := func(allowed, asked string) harness.Result {
		return c.sh("supctl run --image $IMAGE --allow " + allowed + " -- wget -qO- http://" + asked + "/")
	}
	fetch("a.test", "a.test").WantOut("a.test / via " + world.ServerA + "\n")
	arrived := func() int {
		return len(slices.DeleteFunc(w.Requests(), func(r world.Request) bool { return r.Host != "b.test" }))
	}
	before := arrived()
	fetch("a.test", "b.test").WantFailure().WantErr("refused b.test")
	fetch("b.test", "b.test").WantOut("b.test / via " + world.ServerA + "\n")
	if n := arrived() - before; n != 1 {
		c.t.Errorf("b.test got %d requests, want only the allowed one", n)
	}
}
