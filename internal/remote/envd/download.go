package envd

import (
	"cmp"
	"context"
	"io"
	"mime"
	"net/http"
	"path"
	"strconv"

	"github.com/klauspost/compress/gzip"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/remote/web"
)

// transfer serves /files.
func transfer(w http.ResponseWriter, r *http.Request) error {
	c := callIn(r.Context())
	err := web.OnlyParameters(r, "path", "username", "signature", "signature_expiration")
	switch {
	case err != nil:
	case r.Method == http.MethodGet, r.Method == http.MethodHead:
		err = c.download(w, r)
	case r.Method == http.MethodPost:
		err = c.upload(w, r)
	default:
		w.Header().Set("Allow", "GET, HEAD, POST")
		err = web.Errorf(http.StatusMethodNotAllowed, "a file is read with GET, and written with POST")
	}
	return c.explain(r.Context(), err)
}

func (c *call) download(w http.ResponseWriter, r *http.Request) error {
	name, err := c.resolve(r.Context(), r.URL.Query().Get("path"))
	if err != nil {
		return err
	}
	var length uint64
	isWhole := r.Method == http.MethodGet && r.Header.Get("Range") == ""
	if !isWhole {
		length = 1 // Only its size is wanted yet.
	}
	file, err := c.root.ReadFileRange(r.Context(), name, 0, length)
	if err != nil {
		return err
	}
	defer file.Close()
	info, header := file.Info(), w.Header()
	header.Set("Content-Type", cmp.Or(mime.TypeByExtension(path.Ext(name)), "application/octet-stream"))
	header.Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": path.Base(name)}))
	// The workload wrote it, so a browser must not run it as a page of this server's.
	header.Set("Content-Security-Policy", "sandbox")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-store")
	header.Set("Accept-Ranges", "bytes")
	switch {
	case !isWhole:
		parts := &seeker{ctx: r.Context(), box: c.root, name: name, size: int64(info.GetSizeBytes())} //nolint:gosec // It is an off_t.
		defer parts.close()
		http.ServeContent(w, r, "", info.GetModifyTime().AsTime(), parts)
	case r.Header.Get("Accept-Encoding") == "gzip":
		// Every client offers gzip among others. One that wants it offers nothing else.
		header.Set("Content-Encoding", "gzip")
		compressed, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // The level is valid.
		if _, err = file.WriteTo(compressed); err == nil {
			err = compressed.Close()
		}
	default:
		header.Set("Content-Length", strconv.FormatUint(info.GetSizeBytes(), 10))
		_, err = file.WriteTo(w)
	}
	if err != nil {
		// The status has gone out, so only a broken answer can say that the file is not whole.
		web.NoteOf(r).Error = err.Error()
		panic(http.ErrAbortHandler)
	}
	return nil
}

// seeker reads a file from wherever it was last told to.
type seeker struct {
	ctx          context.Context
	box          *client.Sandbox
	name         string
	offset, size int64
	file         *client.FileReader
}

func (s *seeker) Seek(offset int64, whence int) (int64, error) {
	s.close()
	s.offset = offset + map[int]int64{io.SeekCurrent: s.offset, io.SeekEnd: s.size}[whence]
	return s.offset, nil
}

func (s *seeker) Read(p []byte) (n int, err error) {
	if s.file == nil {
		if s.file, err = s.box.ReadFileRange(s.ctx, s.name, uint64(s.offset), 0); err != nil { //nolint:gosec // ServeContent stays within the file.
			return 0, err
		}
	}
	n, err = s.file.Read(p)
	s.offset += int64(n)
	return n, err
}

func (s *seeker) close() {
	if s.file != nil {
		_ = s.file.Close()
		s.file = nil
	}
}
