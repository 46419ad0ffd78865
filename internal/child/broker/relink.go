package broker

import (
	"bytes"
	"io"
	"mime"
	"net/http"
	"strings"

	"github.com/cordon/cordon/internal/child/broker/coding"
)

// hasLinks reports whether a reply is a complete, decodable JSON or HTML document. Package
// registries list the URLs of their files in those.
func hasLinks(res *http.Response) bool {
	kind, _, _ := mime.ParseMediaType(res.Header.Get("Content-Type"))
	encoding := res.Header.Get("Content-Encoding")
	return res.StatusCode == http.StatusOK && (encoding == "" || coding.Supported(encoding)) &&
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
		// Replace only at a URL boundary. Any other byte continues the host name or the last path
		// segment.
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
