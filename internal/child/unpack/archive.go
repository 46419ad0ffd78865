package unpack

import (
	"archive/tar"
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/cordon/cordon/internal/model/sparse"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

const (
	layoutMarker   = "oci-layout"
	dockerManifest = "manifest.json"
)

// fromLayout reads an OCI layout whose files open returns.
func fromLayout(open func(name string) (io.ReadCloser, error)) (contents, error) {
	index, err := readDocument(open("index.json"))
	if err != nil {
		return nil, err
	}
	blob := func(digest v1.Hash) (io.ReadCloser, error) {
		return open(path.Join("blobs", digest.Algorithm, digest.Hex))
	}
	return blobs{manifest: blob, blob: blob}.image(index)
}

// archive is a tar file. Its members are read in place.
type archive struct {
	file   *os.File
	limits unpackmsg.Limits
	// scratch returns an empty file for the plain copy of a compressed archive.
	scratch func() (*os.File, error)
}

// fromArchive reads what docker save writes, or a layout in a tar file.
func fromArchive(a *archive) (contents, error) {
	const expected = "it is neither a docker-save archive nor an OCI layout; unpack a plain root filesystem into a directory"
	members, err := a.index()
	if err != nil && (len(members) > 0 || errors.As(err, new(*fs.PathError))) {
		return nil, fmt.Errorf("read the archive: %w", err)
	}
	open := func(name string) (io.ReadCloser, error) {
		m, err := members.find(name)
		if err != nil {
			return nil, err
		}
		return a.open(m)
	}
	if _, ok := members[dockerManifest]; ok {
		return fromDockerSave(members, open)
	}
	if _, ok := members[layoutMarker]; ok {
		return fromLayout(open)
	}
	return nil, errors.New(expected)
}

func fromDockerSave(members memberTable, open func(string) (io.ReadCloser, error)) (contents, error) {
	var images []struct {
		Config string
		Layers []string
	}
	text, err := readDocument(open(dockerManifest))
	if err == nil {
		err = json.Unmarshal(text, &images)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dockerManifest, err)
	}
	if len(images) != 1 {
		return nil, errSeveral(len(images))
	}
	config, err := readDocument(open(images[0].Config))
	if err != nil {
		return nil, fmt.Errorf("its config: %w", err)
	}
	var layers []layer
	for _, name := range images[0].Layers {
		m, err := members.find(name)
		if err != nil {
			return nil, err
		}
		layers = append(layers, layer{m.size, func() (io.ReadCloser, error) { return open(name) }})
	}
	return newLayered(config, layers)
}

type member struct {
	index int
	size  int64
	// link names the member that this one links to, or is "". docker save stores a repeated layer as a link.
	link string
}

type memberTable map[string]member

func (t memberTable) find(name string) (member, error) {
	next := unpackmsg.Inside(name)
	for range unpackmsg.MaxLinks {
		m, ok := t[next]
		if !ok {
			break
		}
		if next = m.link; next == "" {
			return m, nil
		}
	}
	return member{}, fmt.Errorf("%.200q: %w", name, fs.ErrNotExist)
}

// rewind returns a reader of the file from its start. The reader can seek, so a tar
// reader skips members without reading them.
func (a *archive) rewind() io.Reader { return io.NewSectionReader(a.file, 0, math.MaxInt64) }

// index lists the members. A compressed stream cannot seek, so as it is listed
// it is also copied to a scratch file, which then takes the archive's place.
func (a *archive) index() (memberTable, error) {
	plain, err := decompress(bufio.NewReaderSize(a.rewind(), 256<<10))
	if err != nil {
		return nil, err
	}
	if plain == nil {
		return a.list(a.rewind())
	}
	defer plain.Close()
	scratch, err := a.scratch()
	if err != nil {
		return nil, err
	}
	out := sparse.NewWriter(scratch)
	buffered := bufio.NewWriterSize(out, 256<<10)
	members, err := a.list(io.TeeReader(&bounded{Reader: plain, limits: a.limits}, buffered))
	if err != nil {
		return members, err
	}
	a.file = scratch
	return members, errors.Join(buffered.Flush(), out.Finish())
}

// list returns the members of a tar stream. On an error it also returns those found so far.
func (a *archive) list(stream io.Reader) (memberTable, error) {
	entries := tar.NewReader(stream)
	members := memberTable{}
	for i := 0; uint64(i) <= a.limits.Entries; i++ {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return members, nil
		}
		if err != nil {
			return members, err
		}
		name, m := unpackmsg.Inside(header.Name), member{index: i, size: header.Size}
		switch header.Typeflag {
		case tar.TypeSymlink:
			m.link = unpackmsg.Inside(path.Join(path.Dir(name), header.Linkname))
		case tar.TypeLink:
			m.link = unpackmsg.Inside(header.Linkname)
		}
		members[name] = m
	}
	return members, a.limits.TooMany()
}

func (a *archive) open(m member) (io.ReadCloser, error) {
	entries := tar.NewReader(a.rewind())
	for range m.index + 1 {
		if _, err := entries.Next(); err != nil {
			return nil, err
		}
	}
	return io.NopCloser(entries), nil
}
