//go:build remote

package remote

import (
	"archive/tar"
	"bytes"
	"io"
	"log"
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// smallImage has busybox and bash, an account with the id 1000, and an /etc/profile that replaces PATH, as Debian's does.
func smallImage(t *testing.T) v1.Image {
	t.Helper()
	busybox := testenv.RequireTool(t, "busybox")
	files := map[string]string{
		"bin/busybox": harness.ReadFile(t, busybox), "opt/bin/tool": "#!/bin/sh\necho the tool\n", "etc/skel/.skeleton": "",
		"etc/passwd": "root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/:/bin/sh\n", "etc/group": "root:x:0:\nnode:x:1000:\n",
		"etc/profile": "PATH=/bin\nfor script in /etc/profile.d/*.sh; do . $script; done\n",
	}
	libraries, err := exec.Command("ldd", "/bin/bash").Output()
	harness.Check(t, err)
	for word := range strings.FieldsSeq("/bin/bash " + string(libraries)) {
		if strings.HasPrefix(word, "/") {
			files[word[1:]] = harness.ReadFile(t, word)
		}
	}
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	for path, text := range files {
		harness.Check(t, w.WriteHeader(&tar.Header{Name: path, Mode: 0o755, Size: int64(len(text))}))
		_, err := io.WriteString(w, text)
		harness.Check(t, err)
	}
	for applet := range strings.FieldsSeq("sh cat chown cp grep id mkdir stat whoami") {
		harness.Check(t, w.WriteHeader(&tar.Header{Name: "bin/" + applet, Typeflag: tar.TypeSymlink, Linkname: "busybox"}))
	}
	harness.Check(t, w.Close())
	image, err := mutate.AppendLayers(empty.Image, static.NewLayer(layer.Bytes(), types.DockerUncompressedLayer))
	harness.Check(t, err)
	image, err = mutate.Config(image, v1.Config{Env: []string{"PATH=/opt/bin:/bin"}})
	harness.Check(t, err)
	return image
}

// serveImage starts a registry at a name of the world's, and returns the reference of its one image. With a password, it serves only the user ann.
func serveImage(t *testing.T, host, password string, image v1.Image) string {
	t.Helper()
	content := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	t.Cleanup(harness.World(t).Handle(host, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, given, _ := r.BasicAuth(); password != "" && (user != "ann" || given != password) {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		content.ServeHTTP(w, r)
	})))
	ref, err := name.ParseReference(host + "/image")
	harness.Check(t, err)
	transport := &http.Transport{DisableKeepAlives: true, TLSClientConfig: harness.World(t).ClientTLS()}
	harness.Check(t, remote.Write(ref, image, remote.WithTransport(transport), remote.WithAuth(&authn.Basic{Username: "ann", Password: password})))
	return ref.String()
}
