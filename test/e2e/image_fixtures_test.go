package e2e

import (
	"archive/tar"
	"bytes"
	"cmp"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// imageEntry is an entry of a layer. Its text is a file's content or a link's target.
type imageEntry struct {
	kind       byte
	name, text string
	mode       int64
}

func imageFile(name, text string) imageEntry { return imageEntry{tar.TypeReg, name, text, 0o644} }
func imageLink(name, to string) imageEntry   { return imageEntry{tar.TypeSymlink, name, to, 0o777} }

// imageBase is a shell with its tools, and two accounts.
func imageBase(t *testing.T) []imageEntry {
	t.Helper()
	busybox := testenv.RequireTool(t, "busybox")
	applets, err := exec.Command(busybox, "--list").Output()
	harness.Check(t, err)
	entries := []imageEntry{
		{tar.TypeReg, "bin/busybox", harness.ReadFile(t, busybox), 0o755},
		imageFile("etc/passwd", "root:x:0:0::/root:/bin/sh\nservice:x:100:101::/:/bin/sh\n"),
		imageFile("etc/group", "root:x:0:\nservice:x:101:\n"),
		imageFile("etc/resolv.conf", "nameserver 192.0.2.99\n"),
	}
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			entries = append(entries, imageLink("bin/"+applet, "busybox"))
		}
	}
	return entries
}

func imageTar(t *testing.T, entries ...imageEntry) []byte {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, e := range entries {
		header, content := &tar.Header{Typeflag: e.kind, Name: e.name, Mode: e.mode, Linkname: e.text}, ""
		if e.kind == tar.TypeReg {
			header.Linkname, header.Size, content = "", int64(len(e.text)), e.text
		}
		harness.Check(t, w.WriteHeader(header))
		_, err := io.WriteString(w, content)
		harness.Check(t, err)
	}
	harness.Check(t, w.Close())
	return out.Bytes()
}

func imageLayer(t *testing.T, entries []imageEntry, options ...tarball.LayerOption) v1.Layer {
	t.Helper()
	content := imageTar(t, entries...)
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil },
		append(options, tarball.WithCompressedCaching)...)
	harness.Check(t, err)
	return layer
}

// imageOf is the base with one more layer for each list of entries.
func imageOf(t *testing.T, layers ...[]imageEntry) v1.Image {
	t.Helper()
	image, err := mutate.Config(empty.Image, v1.Config{Env: []string{"FROM_IMAGE=1"}, User: "service"})
	harness.Check(t, err)
	for _, entries := range append([][]imageEntry{imageBase(t)}, layers...) {
		image, err = mutate.AppendLayers(image, imageLayer(t, entries))
		harness.Check(t, err)
	}
	return image
}

// imageSaying is the base with text in /says.
func imageSaying(t *testing.T, text string) v1.Image {
	return imageOf(t, []imageEntry{imageFile("says", text)})
}

// imageDirectory writes files and links as a root directory that owner owns.
func imageDirectory(t *testing.T, owner harness.User, entries ...imageEntry) string {
	t.Helper()
	dir := harness.TempDir(t, owner)
	for _, e := range entries {
		path := filepath.Join(dir, e.name)
		harness.Mkdir(t, owner, filepath.Dir(path))
		if e.kind == tar.TypeSymlink {
			harness.Check(t, os.Symlink(e.text, path))
		} else {
			harness.WriteFile(t, owner, path, e.text)
			harness.Check(t, os.Chmod(path, os.FileMode(e.mode)))
		}
	}
	return dir
}

func imageLayout(t *testing.T, images ...v1.Image) string {
	t.Helper()
	dir := harness.TempDir(t, harness.Root)
	written, err := layout.Write(dir, empty.Index)
	harness.Check(t, err)
	for _, image := range images {
		harness.Check(t, written.AppendImage(image))
	}
	harness.Check(t, exec.Command("chmod", "-R", "a+rX", dir).Run())
	return dir
}

func imageArchive(t *testing.T, image v1.Image) string {
	t.Helper()
	path := filepath.Join(harness.TempDir(t, harness.Root), "image.tar")
	harness.Check(t, tarball.WriteToFile(path, name.MustParseReference("saved.test/image"), image))
	return path
}

func imagesOf(c harness.Caller) []*cordonv1.StoredImage {
	return harness.JSON[cordonv1.ListImagesResponse](c.Supctl("images", "-o", "json")).GetImages()
}

// imageWantNone checks the store's directory as well as its listing.
func imageWantNone(t *testing.T, s *harness.Supervisor) {
	t.Helper()
	left, err := filepath.Glob(s.StateDir + "/images/v2/*/*")
	harness.Check(t, err)
	if listed := imagesOf(s.As(harness.Root)); len(listed)+len(left) > 0 {
		t.Fatalf("the store lists %v and holds %q", listed, left)
	}
}

// imageRegistry is a registry in the world. What is pushed goes straight to it.
type imageRegistry struct {
	t       *testing.T
	host    string
	content http.Handler
	// front, if set, takes the requests that come over the network.
	front    atomic.Pointer[http.HandlerFunc]
	requests atomic.Int32
}

func newImageRegistry(t *testing.T, host string) *imageRegistry {
	r := &imageRegistry{t: t, host: cmp.Or(host, "registry.wild.test"), content: registry.New(registry.Logger(log.New(io.Discard, "", 0)))}
	t.Cleanup(harness.World(t).Handle(r.host, r))
	return r
}

func (r *imageRegistry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	r.requests.Add(1)
	if front := r.front.Load(); front != nil {
		(*front)(w, request)
	} else {
		r.content.ServeHTTP(w, request)
	}
}

func (r *imageRegistry) intercept(front http.HandlerFunc) { r.front.Store(&front) }

// RoundTrip serves a push.
func (r *imageRegistry) RoundTrip(request *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	request = request.Clone(request.Context())
	request.Body = cmp.Or[io.ReadCloser](request.Body, http.NoBody)
	r.content.ServeHTTP(recorder, request)
	response := recorder.Result()
	response.Request = request
	return response, nil
}

// push returns the reference.
func (r *imageRegistry) push(repository string, what remote.Taggable) string {
	r.t.Helper()
	reference := r.host + "/" + repository
	parsed, err := name.ParseReference(reference)
	harness.Check(r.t, err)
	harness.Check(r.t, remote.Push(parsed, what, remote.WithTransport(r)))
	return reference
}

// holdLayer keeps back the second half of an image's last layer until release.
// begun receives for each request of it.
func (r *imageRegistry) holdLayer(image v1.Image) (begun <-chan struct{}, release func()) {
	r.t.Helper()
	manifest, err := image.Manifest()
	harness.Check(r.t, err)
	last := manifest.Layers[len(manifest.Layers)-1].Digest.String()
	requested, released := make(chan struct{}, 64), make(chan struct{})
	r.intercept(func(w http.ResponseWriter, request *http.Request) {
		if !strings.HasSuffix(request.URL.Path, last) {
			r.content.ServeHTTP(w, request)
			return
		}
		whole := httptest.NewRecorder()
		r.content.ServeHTTP(whole, request)
		_, _ = w.Write(whole.Body.Next(whole.Body.Len() / 2))
		_ = http.NewResponseController(w).Flush()
		requested <- struct{}{}
		select {
		case <-released:
			_, _ = w.Write(whole.Body.Bytes())
		case <-request.Context().Done():
		}
	})
	return requested, func() { close(released) }
}

// imageSupervisor trusts the world's certificates.
func imageSupervisor(t *testing.T, config string) *harness.Supervisor {
	t.Helper()
	return harness.Start(t, harness.Config(config), harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile))
}

func imageAwait(t *testing.T, begun <-chan struct{}) {
	t.Helper()
	select {
	case <-begun:
	case <-harness.Context(t).Done():
		t.Fatal("the layer was never requested")
	}
}
