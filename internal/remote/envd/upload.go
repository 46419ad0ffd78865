package envd

import (
	"bufio"
	"context"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"

	"github.com/klauspost/compress/gzip"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	metadataHeader = "X-Metadata-"
	// E2B's limits on one key, and on all of a file's metadata with the prefixes of its attributes.
	maxMetadataKey = 246
	maxMetadata    = 4096
	// maxUploads is how many files one request may have.
	maxUploads = 10000
)

// written describes a file that has been uploaded.
type written struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitzero"`
}

func (c *call) upload(w http.ResponseWriter, r *http.Request) error {
	files, err := c.receive(r)
	if err != nil {
		return err
	}
	return web.Reply(w, http.StatusOK, files)
}

func (c *call) receive(r *http.Request) ([]written, error) {
	attributes, err := attributesOf(r.Header)
	if err != nil {
		return nil, err
	}
	// The multipart reader would ask the connection for 4 KiB at a time.
	var body io.Reader = r.Body
	if r.ContentLength < 0 || r.ContentLength > 64<<10 {
		body = bufio.NewReaderSize(body, 128<<10)
	}
	switch encoding := r.Header.Get("Content-Encoding"); encoding {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(body); err != nil {
			return nil, web.Invalid("the body is not gzip: %v", err)
		}
	default:
		return nil, web.Unsupported("Content-Encoding: "+encoding, "only gzip is")
	}
	name := r.URL.Query().Get("path")
	switch kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind {
	case "application/octet-stream":
		file, err := c.store(r.Context(), name, body, attributes)
		return []written{file}, err
	case "multipart/form-data":
		return c.storeParts(r.Context(), name, multipart.NewReader(body, parameters["boundary"]), attributes)
	}
	return nil, web.Invalid("Content-Type must be multipart/form-data or application/octet-stream")
}

func attributesOf(header http.Header) (map[string][]byte, error) {
	attributes, size := map[string][]byte{}, 0
	for name, values := range header {
		key, ok := strings.CutPrefix(name, metadataHeader)
		if !ok {
			continue
		}
		size += len("user.") + len(metadataPrefix) + len(key) + len(values[0])
		switch {
		case key == "" || len(key) > maxMetadataKey:
			return nil, web.Invalid("a key of metadata has 1 to %d bytes", maxMetadataKey)
		case strings.ContainsFunc(values[0], func(r rune) bool { return r < ' ' || r > '~' }):
			return nil, web.Invalid("the metadata %q is not printable ASCII", key)
		case size > maxMetadata:
			return nil, web.Invalid("a file's metadata has at most %d bytes", maxMetadata)
		}
		attributes[metadataPrefix+strings.ToLower(key)] = []byte(values[0])
	}
	return attributes, nil
}

// storeParts stores each file of a form under its own name, or the only one under name unless that is empty.
func (c *call) storeParts(ctx context.Context, name string, form *multipart.Reader, attributes map[string][]byte) (files []written, _ error) {
	// This is all that a browser's form escapes.
	unescape := strings.NewReplacer("%22", `"`, "%0A", "\n", "%0D", "\r")
	for {
		part, err := form.NextRawPart()
		switch {
		case err == io.EOF && len(files) > 0: //nolint:errorlint // A form that is cut short gives an error that wraps it.
			return files, nil
		case err != nil:
			return nil, web.Invalid("reading a file from the form: %v", err)
		case part.FormName() != "file":
			return nil, web.Invalid("the form's field %.64q is not supported; a file's is named file", part.FormName())
		case name != "" && len(files) > 0:
			return nil, web.Invalid("the URL names one path, and the form has several files")
		case len(files) == maxUploads:
			return nil, web.Invalid("a form has at most %d files", maxUploads)
		}
		partName := name
		if name == "" {
			// FileName would drop the directories.
			_, parameters, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
			partName = unescape.Replace(parameters["filename"])
		}
		file, err := c.store(ctx, partName, part, attributes)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
}

func (c *call) store(ctx context.Context, name string, content io.Reader, attributes map[string][]byte) (written, error) {
	if name == "" {
		return written{}, web.Invalid("a path is required")
	}
	name, err := c.resolve(ctx, name)
	if err != nil {
		return written{}, err
	}
	info, err := c.root.WriteFile(ctx, name, filler{content}, client.Owner(c.user), client.Attributes(attributes))
	return written{Name: path.Base(name), Path: name, Type: "file", Metadata: metadataOf(info)}, err
}

// filler fills each buffer that it is given, so that a file reaches the supervisor in few messages.
// Unlike io.ReadFull, it keeps the end of a file apart from that of a body which is cut short.
type filler struct{ io.Reader }

func (f filler) Read(p []byte) (n int, err error) {
	for n < len(p) && err == nil {
		var more int
		more, err = f.Reader.Read(p[n:])
		n += more
	}
	if err != nil && !errors.Is(err, io.EOF) {
		err = web.Invalid("%v", err)
	}
	return n, err
}
