package base

import (
	"archive/tar"
	"bytes"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/google/go-containerregistry/pkg/name"
)

// ArchiveName is that of the one file that Prepare writes.
const ArchiveName = "base.tar"

func environment(files tree) []string {
	env := []string{
		"PATH=/usr/local/sbin:/usr/local/bin:" + hostLocal + "/bin:/usr/sbin:/usr/bin:/sbin:/bin",
		"NPM_CONFIG_PREFIX=/usr/local",
	}
	if files["/etc/ssl/cert.pem"] != nil {
		env = append(env, "SSL_CERT_FILE=/etc/ssl/cert.pem")
	}
	return env
}

// writeArchive writes the image in the format of docker save, and returns the file's path.
// The same files give the same digest, so the supervisor stores them once.
func writeArchive(dir string, files tree) (string, error) {
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if err := w.WriteHeader(&files[path].Header); err != nil {
			return "", err
		}
		if _, err := w.Write(files[path].content); err != nil {
			return "", err
		}
	}
	if err := w.Close(); err != nil {
		return "", err
	}
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{Env: environment(files)},
	})
	if err == nil {
		image, err = mutate.AppendLayers(image, static.NewLayer(layer.Bytes(), types.DockerUncompressedLayer))
	}
	if err != nil {
		return "", err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	// Another cordon-api may be launching from the file, so it is replaced whole.
	temp, err := os.CreateTemp(dir, ".base-*")
	if err != nil {
		return "", err
	}
	defer os.Remove(temp.Name())
	if err := errors.Join(tarball.Write(name.MustParseReference("cordon/base"), image, temp), temp.Close()); err != nil {
		return "", err
	}
	archive := filepath.Join(dir, ArchiveName)
	return archive, os.Rename(temp.Name(), archive)
}
