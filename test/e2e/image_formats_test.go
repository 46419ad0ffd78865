package e2e

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
)

// zstdAfterSkippableFrame compresses plain behind a frame that a decoder must skip.
func zstdAfterSkippableFrame(t *testing.T, variant byte, plain []byte) []byte {
	encoder, err := zstd.NewWriter(nil)
	harness.Check(t, err)
	return encoder.EncodeAll(plain, []byte{0x50 | variant, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 'h', 'i'})
}

// encodedLayer is a layer whose blob the test has made itself.
type encodedLayer struct {
	v1.Layer
	blob []byte
}

func (l encodedLayer) Size() (int64, error) { return int64(len(l.blob)), nil }

func (l encodedLayer) Compressed() (io.ReadCloser, error) {
	return io.NopCloser(bytes.NewReader(l.blob)), nil
}

func (l encodedLayer) Digest() (v1.Hash, error) {
	digest, _, err := v1.SHA256(bytes.NewReader(l.blob))
	return digest, err
}

func TestImageZstdMayStartWithASkippableFrame(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	entries := []imageEntry{imageFile("says", "hello")}
	layer := encodedLayer{imageLayer(t, entries, tarball.WithMediaType("application/vnd.oci.image.layer.v1.tar+zstd")), zstdAfterSkippableFrame(t, 0, imageTar(t, entries...))}
	image, err := mutate.AppendLayers(imageOf(t), layer)
	harness.Check(t, err)
	s.Sh("cat /says", "--image", registry.push("skippable", image)).WantOut("hello")

	archive := imageArchive(t, imageSaying(t, "whole"))
	harness.WriteFile(t, harness.Root, archive, string(zstdAfterSkippableFrame(t, 0xf, []byte(harness.ReadFile(t, archive)))))
	s.Sh("cat /says", "--image", archive).WantOut("whole")
}

func TestImageHardLinkToADeviceIsLeftOutWithIt(t *testing.T) {
	hardLink := func(name, to string) imageEntry { return imageEntry{tar.TypeLink, name, to, 0} }
	image := imageOf(t, []imageEntry{
		imageFile("t/replaced", "lower"), {tar.TypeFifo, "t/fifo", "", 0o666}, {tar.TypeChar, "t/char", "", 0o666}, {tar.TypeBlock, "t/block", "", 0o666},
		hardLink("t/a", "t/fifo"), hardLink("t/b", "t/char"), hardLink("t/c", "t/b"),
	}, []imageEntry{
		hardLink("t/replaced", "t/block"), imageFile("t/fifo", "a file"), hardLink("t/kept", "t/fifo"),
	})
	harness.Start(t).Sh("ls /t; test -p /t/a && cat /t/kept", "--image", imageArchive(t, image)).WantOut("a\nfifo\nkept\na file")
}

func TestImageKeepsHoles(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // It counts holes among the blocks of a file.
	s := harness.Start(t)
	zeros := strings.Repeat("\x00", 4<<20)
	s.Sh(`wc -c </says; tr -d '\0' </says; [ $(stat -c %b /says) -lt 64 ]`, "--image", imageArchive(t, imageSaying(t, zeros+"data"+zeros))).
		WantOut(fmt.Sprint(8<<20+4, "\ndata"))
}

// countReads returns a function that says how many times path has been read from since.
func countReads(t *testing.T, path string) func() int {
	watcher, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	harness.Check(t, err)
	t.Cleanup(func() { _ = unix.Close(watcher) })
	// The kernel folds equal events that follow each other. With two watches, none do.
	for _, watched := range []string{path, filepath.Dir(path)} {
		_, err = unix.InotifyAddWatch(watcher, watched, unix.IN_ACCESS)
		harness.Check(t, err)
	}
	return func() int {
		events := make([]byte, 1<<20)
		n, err := unix.Read(watcher, events)
		harness.Check(t, err)
		return bytes.Count(events[:n], []byte(filepath.Base(path)))
	}
}

func TestImageCompressedArchiveIsReadOnceAndItsCopyIsBounded(t *testing.T) {
	var layers [][]imageEntry
	for i := range 40 {
		layers = append(layers, []imageEntry{imageFile("says", fmt.Sprint(i)), imageFile(fmt.Sprint("layer/", i), "")})
	}
	s, archive := harness.Start(t), imageArchive(t, imageOf(t, layers...))
	s.As(harness.Root).Host("gzip", "-1", archive).OK()
	archive += ".gz"
	info, err := os.Stat(archive)
	harness.Check(t, err)
	reads := countReads(t, archive)
	s.Sh("cat /says; ls /layer | wc -l", "--image", archive).WantOut("3940\n")
	if got, once := reads(), int(info.Size()/(256<<10))+2; got > once {
		t.Errorf("the archive of %d bytes was read from %d times, and one pass takes %d", info.Size(), got, once)
	}

	s.Supctl("images", "prune").OK()
	s.Reload("images: {max_size: 1MiB}")
	bomb := s.TempDir(harness.File{Name: "f", Content: string(zstdAfterSkippableFrame(t, 0, imageTar(t, imageFile("a", strings.Repeat("a", 4<<20)))))})
	s.Supctl("images", "pull", bomb+"/f").WantCode(125).WantErr("images.max_size")
	imageWantNone(t, s)
	held := strings.Fields(s.As(harness.Root).Host("ls", "-l", fmt.Sprintf("/proc/%d/fd", s.PID())).OK())
	if slices.ContainsFunc(held, func(path string) bool { return strings.Contains(path, "/images/v2/tmp/") }) {
		t.Errorf("the supervisor still holds a copy: %q", held)
	}
}
