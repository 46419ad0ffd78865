package unpack

import (
	"cmp"
	"compress/gzip"
	"io"
	"os"
	"runtime"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/stream"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/cordon/cordon/internal/child/imagefs"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

// push writes a directory to a registry as an image of one layer, and returns the manifest's digest.
// The layer is compressed and sent as it is read, so it needs no room on disk.
func push(job unpackmsg.Job, source *os.File, progress *meter) (v1.Hash, error) {
	ref, options, err := connect(job.Registry)
	if err != nil {
		return v1.Hash{}, err
	}
	root, err := imagefs.RootAt(source)
	if err != nil {
		return v1.Hash{}, err
	}
	tree, err := fromDirectory(root, job)
	if err != nil {
		return v1.Hash{}, err
	}
	if tree.bytes > job.Limits.Bytes {
		return v1.Hash{}, job.Limits.TooLarge()
	}
	content, packed := io.Pipe()
	image, err := imageOf(*job.Push, stream.NewLayer(content, stream.WithCompressionLevel(gzip.BestSpeed), stream.WithMediaType(types.OCILayer)))
	if err != nil {
		return v1.Hash{}, err
	}
	sent := make(chan error, 1)
	go func() {
		// The supervisor ends a push by killing the process.
		err := remote.Write(ref, image, options...)
		sent <- err
		_ = content.CloseWithError(err)
	}()
	// The tree is read on this thread, the only one that has the capability to.
	_, err = tree.send(0, packed, job.Limits, progress)
	_ = packed.CloseWithError(err)
	// A failure to pack ends the upload with that error, so the upload's own is the first either way.
	if err := cmp.Or(<-sent, err); err != nil {
		return v1.Hash{}, err
	}
	return image.Digest()
}

func imageOf(config unpackmsg.Config, layer v1.Layer) (v1.Image, error) {
	base, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Env: config.Env, WorkingDir: config.WorkingDir, Labels: config.Labels},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}
