package unpack

import (
	"bufio"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"maps"
	"net/http"
	"path"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/cordon/cordon/internal/model/unpackmsg"
)

const (
	// maxDocument bounds a manifest, an index or a config.
	maxDocument = 16 << 20
	maxNesting  = 4
)

// layered is an image made of a config and layers. Its digest is the config's, which
// is the same in every format, and covers the layers' uncompressed content.
type layered struct {
	id      v1.Hash
	layers  []layer
	diffIDs []v1.Hash
	config  unpackmsg.Config
}

type layer struct {
	size int64
	open func() (io.ReadCloser, error)
}

func newLayered(config []byte, layers []layer) (*layered, error) {
	var parsed struct {
		OS, Architecture string
		RootFS           v1.RootFS
		Config           struct {
			Env        []string
			WorkingDir string
			Labels     map[string]string
		}
	}
	if err := json.Unmarshal(config, &parsed); err != nil {
		return nil, fmt.Errorf("its config: %w", err)
	}
	switch {
	case !runsHere(parsed.OS, parsed.Architecture):
		return nil, fmt.Errorf("it is for %s/%s, and this host is linux/%s", parsed.OS, parsed.Architecture, runtime.GOARCH)
	case len(parsed.RootFS.DiffIDs) != len(layers):
		return nil, fmt.Errorf("its manifest lists %d layers, but its config %d", len(layers), len(parsed.RootFS.DiffIDs))
	case len(layers) > unpackmsg.MaxLayers:
		return nil, fmt.Errorf("it has %d layers; at most %d", len(layers), unpackmsg.MaxLayers)
	}
	l := &layered{id: digestOf(config), layers: layers, diffIDs: parsed.RootFS.DiffIDs, config: unpackmsg.Config(parsed.Config)}
	if len(layers) == 0 {
		l.layers, l.diffIDs = []layer{{open: func() (io.ReadCloser, error) { return http.NoBody, nil }}}, []v1.Hash{digestOf(nil)}
	}
	// Docker takes an entry without a value to unset the variable.
	l.config.Env = slices.DeleteFunc(l.config.Env, func(entry string) bool { return !strings.Contains(entry, "=") })
	maps.DeleteFunc(l.config.Labels, func(key, _ string) bool { return !strings.HasPrefix(key, unpackmsg.LabelPrefix) })
	if l.config.WorkingDir != "" {
		l.config.WorkingDir = path.Join("/", l.config.WorkingDir)
	}
	return l, l.config.Check()
}

func digestOf(text []byte) v1.Hash {
	return v1.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%x", sha256.Sum256(text))}
}

func runsHere(os, architecture string) bool {
	return (os == "" || os == "linux") && (architecture == "" || architecture == runtime.GOARCH)
}

func (l *layered) manifest() unpackmsg.Manifest {
	m := unpackmsg.Manifest{Digest: l.id.String(), Config: l.config}
	for _, id := range l.diffIDs {
		m.Layers = append(m.Layers, id.String())
	}
	return m
}

func totalSize(layers []layer) (total uint64) {
	for _, each := range layers {
		total += uint64(max(0, each.size))
	}
	return total
}

func (l *layered) send(n int, out io.Writer, limits unpackmsg.Limits, progress *meter) (_ unpackmsg.Unreadable, err error) {
	progress.Done, progress.Total = totalSize(l.layers[:n]), totalSize(l.layers)
	if err = l.layers[n].send(out, limits, progress, l.diffIDs[n]); err != nil {
		err = fmt.Errorf("layer %d of %d: %w", n+1, len(l.layers), err)
	}
	return unpackmsg.Unreadable{}, err
}

func (l layer) send(out io.Writer, limits unpackmsg.Limits, progress *meter, diffID v1.Hash) error {
	blob, err := l.open()
	if err != nil {
		return err
	}
	defer blob.Close()
	raw := bufio.NewReaderSize(io.TeeReader(&bounded{Reader: blob, limits: limits}, progress), 256<<10)
	plain, err := decompress(raw)
	if err != nil {
		return err
	}
	if plain == nil {
		plain = io.NopCloser(raw)
	}
	defer plain.Close()
	if _, err := io.Copy(out, verify(&bounded{Reader: plain, limits: limits}, diffID)); err != nil {
		return err
	}
	// Read the blob to its end too, since a digest is checked only at EOF.
	_, err = io.Copy(io.Discard, raw)
	return err
}

// verifier turns the end of a stream into an error unless it had the right digest.
type verifier struct {
	stream io.Reader
	hash   hash.Hash
	want   v1.Hash
}

func verify(stream io.Reader, want v1.Hash) io.Reader { return &verifier{stream, sha256.New(), want} }

func (v *verifier) Read(p []byte) (int, error) {
	n, err := v.stream.Read(p)
	v.hash.Write(p[:n])
	if errors.Is(err, io.EOF) {
		if got := fmt.Sprintf("sha256:%x", v.hash.Sum(nil)); got != v.want.String() {
			return n, fmt.Errorf("the content has the digest %s, not %s", got, v.want)
		}
	}
	return n, err
}

type readCloser struct {
	io.Reader
	io.Closer
}

// readDocument reads and closes a manifest, an index or a config. It takes the results of an open.
func readDocument(r io.ReadCloser, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	defer r.Close()
	text, err := io.ReadAll(io.LimitReader(r, maxDocument+1))
	if len(text) > maxDocument {
		return nil, fmt.Errorf("a manifest or config of more than %d bytes", maxDocument)
	}
	return text, err
}

// blobs opens manifests and blobs by digest, in a registry or an OCI layout.
type blobs struct {
	manifest, blob func(v1.Hash) (io.ReadCloser, error)
}

func openVerified(open func(v1.Hash) (io.ReadCloser, error), digest v1.Hash) (io.ReadCloser, error) {
	r, err := open(digest)
	if err != nil {
		return nil, err
	}
	return readCloser{verify(r, digest), r}, nil
}

// image follows a manifest, or an index of them, to the image for this host.
func (b blobs) image(text []byte) (*layered, error) {
	for range maxNesting {
		var document struct {
			Manifests, Layers []v1.Descriptor
			Config            *v1.Descriptor
		}
		if err := json.Unmarshal(text, &document); err != nil {
			return nil, fmt.Errorf("its manifest: %w", err)
		}
		if document.Config != nil {
			return b.assemble(*document.Config, document.Layers)
		}
		chosen, err := choose(document.Manifests)
		if err != nil {
			return nil, err
		}
		if text, err = readDocument(openVerified(b.manifest, chosen)); err != nil {
			return nil, fmt.Errorf("its manifest: %w", err)
		}
	}
	return nil, errors.New("its indexes are nested too deeply")
}

func (b blobs) assemble(config v1.Descriptor, descriptors []v1.Descriptor) (*layered, error) {
	text, err := readDocument(openVerified(b.blob, config.Digest))
	if err != nil {
		return nil, fmt.Errorf("its config: %w", err)
	}
	layers := make([]layer, len(descriptors))
	for i, d := range descriptors {
		layers[i] = layer{d.Size, func() (io.ReadCloser, error) { return openVerified(b.blob, d.Digest) }}
	}
	return newLayered(text, layers)
}

// choose picks an index's entry for this host. Among the variants of one platform it
// takes the first, which is the most widely usable. It fails if several images fit: entries
// with different tags, or different entries that name no platform.
func choose(entries []v1.Descriptor) (v1.Hash, error) {
	var fitting []v1.Hash
	var others []string
	tags := map[string]bool{}
	for _, e := range entries {
		switch p := e.Platform; {
		case p != nil && !runsHere(p.OS, p.Architecture):
			others = append(others, p.String())
		case !slices.Contains(fitting, e.Digest):
			fitting = append(fitting, e.Digest)
			if p == nil {
				tags[e.Digest.Hex] = true
			} else {
				tags[e.Annotations["org.opencontainers.image.ref.name"]] = true
			}
		}
	}
	switch {
	case len(tags) > 1:
		return v1.Hash{}, errSeveral(len(tags))
	case len(fitting) > 0:
		return fitting[0], nil
	case len(others) > 0:
		return v1.Hash{}, fmt.Errorf("it is for %s, and this host is linux/%s", strings.Join(others, ", "), runtime.GOARCH)
	}
	return v1.Hash{}, errors.New("its manifest lists no image, or is of the obsolete schema 1")
}

func errSeveral(images int) error {
	return fmt.Errorf("it holds %d images; save the one that you want by itself", images)
}
