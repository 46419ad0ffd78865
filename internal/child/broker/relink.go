package broker

import (
	"bytes"
	"io"
	"mime"
	"net/http"
	"strings"
)

// hasLinks reports whether a reply is a whole document of a sort in which
// registries give the URLs of their files.
func hasLinks(res *http.Response) bool {
	kind, _, _ := mime.ParseMediaType(res.Header.Get("Content-Type"))
	coding := res.Header.Get("Content-Encoding")
	return res.StatusCode == http.StatusOK && (coding == "" || decoderFor(coding) != nil) &&
		(strings.HasSuffix(kind, "json") || strings.HasSuffix(kind, "html"))
}

// A urlRewriter replaces a route's URL with its address inside the sandbox.
type urlRewriter struct {
	io.ReadCloser
	from, to []byte

	in, out bytes.Buffer
	err     error
}

func (r *urlRewriter) Read(p []byte) (int, error) {
	for r.out.Len() == 0 && len(p) > 0 {
		if r.err != nil {
			return 0, r.err
		}
		var n int
		n, r.err = r.ReadCloser.Read(p)
		r.in.Write(p[:n])
		r.replace()
	}
	return r.out.Read(p)
}

func (r *urlRewriter) replace() {
	for {
		before, after, found := bytes.Cut(r.in.Bytes(), r.from)
		if !found || len(after) == 0 {
			break
		}
		r.out.Write(before)
		// Anything else continues the host's name or the path's last segment.
		if strings.IndexByte(`/"'?#`, after[0]) >= 0 {
			r.out.Write(r.to)
		} else {
			r.out.Write(r.from)
		}
		r.in.Next(len(before) + len(r.from))
	}
	undecided := len(r.from)
	if r.err != nil {
		undecided = 0
	}
	r.out.Write(r.in.Next(max(0, r.in.Len()-undecided)))
}
