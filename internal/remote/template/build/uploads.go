package build

import (
	"cmp"
	"crypto/subtle"
	"errors"
	"io"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"

	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/template/recipe"
	"github.com/cordon/cordon/internal/remote/web"
)

// maxUploads is how many archives one key may have at once. Each holds a descriptor.
const maxUploads = 256

var hashForm = regexp.MustCompile(`^[0-9a-f]{64}$`)

// upload is an archive for COPY steps. It lasts while its template has a build that waits or runs.
// The client computes hash from its files, not from the archive, so it is only a name.
type upload struct {
	templateID, hash string
	// token is in the link, since the SDK sends no key with the archive.
	token string

	// These are guarded by the service's mu. file has no name, and is nil until all of it has come.
	file *os.File
	size int64
	// incoming counts the bytes that the requests in progress have announced.
	incoming int64
}

// findUpload returns one of a key's uploads, or nil. The caller holds mu.
func (s *Service) findUpload(owner, templateID, hash string) *upload {
	for _, u := range s.uploads[owner] {
		if u.templateID == templateID && u.hash == hash {
			return u
		}
	}
	return nil
}

// isUnfinished reports whether a template has a build that waits or runs. The caller holds mu.
func (s *Service) isUnfinished(owner, templateID string) bool {
	return slices.ContainsFunc(s.builds[owner], func(b *build) bool {
		return b.target.ID == templateID && (b.state == waiting || b.state == building)
	})
}

// dropUnneeded deletes a key's uploads that no build can use any more. The caller holds mu.
func (s *Service) dropUnneeded(owner string) {
	s.uploads[owner] = slices.DeleteFunc(s.uploads[owner], func(u *upload) bool {
		if s.isUnfinished(owner, u.templateID) {
			return false
		}
		_ = u.file.Close() // It may be nil.
		return true
	})
}

func (s *Service) uploadLink(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	token, present, err := s.expectUpload(key, r.PathValue("id"), r.PathValue("hash"))
	if err != nil {
		return err
	}
	link := url.URL{Scheme: "http", Host: r.Host, Path: r.URL.Path, RawQuery: url.Values{"key": {key.ID}, "token": {token}}.Encode()}
	if s.Secure {
		link.Scheme = "https"
	}
	return web.Reply(w, http.StatusCreated, map[string]any{"present": present, "url": link.String()})
}

func (s *Service) expectUpload(key *keys.Key, templateID, hash string) (token string, present bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	u := s.findUpload(key.ID, templateID, hash)
	switch {
	case u != nil:
	case !hashForm.MatchString(hash):
		return "", false, web.Invalid("%.100q is not a SHA-256 digest", hash)
	case !s.isUnfinished(key.ID, templateID):
		return "", false, web.Errorf(http.StatusNotFound, "the template %.64q has no build that waits for files", templateID)
	case len(s.uploads[key.ID]) >= maxUploads:
		return "", false, web.Errorf(http.StatusTooManyRequests, "a key's unfinished builds may have %d uploads", maxUploads)
	default:
		u = &upload{templateID: templateID, hash: hash, token: keys.RandomHex(32)}
		s.uploads[key.ID] = append(s.uploads[key.ID], u)
	}
	return u.token, u.file != nil, nil
}

func (s *Service) receive(w http.ResponseWriter, r *http.Request) error {
	key := s.node.Keys.ByID(r.URL.Query().Get("key"))
	u, err := s.admit(r, key)
	if err != nil {
		return err
	}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		u.incoming -= r.ContentLength
	}()
	leave, err := s.node.Keys.Enter(key)
	if err != nil {
		return err
	}
	defer leave()
	file, err := s.spoolFile()
	if err != nil {
		return err
	}
	if _, err := io.Copy(file, r.Body); err != nil {
		return errors.Join(err, file.Close())
	}
	s.mu.Lock()
	// A running build may be reading the archive that came first, which has the same files.
	if u.file == nil && slices.Contains(s.uploads[key.ID], u) {
		u.file, u.size, file = file, r.ContentLength, nil
	}
	s.mu.Unlock()
	_ = file.Close() // It may be nil.
	return web.Reply(w, http.StatusOK, nil)
}

// admit checks an upload's link, and counts its length against the key's quota.
func (s *Service) admit(r *http.Request, key *keys.Key) (*upload, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var u *upload
	if key != nil {
		u = s.findUpload(key.ID, r.PathValue("id"), r.PathValue("hash"))
	}
	if u == nil || subtle.ConstantTimeCompare([]byte(u.token), []byte(r.URL.Query().Get("token"))) != 1 {
		return nil, web.Errorf(http.StatusUnauthorized, "the link for this upload is wrong, or its build has ended")
	}
	web.NoteOf(r).Key = key.Name
	if r.ContentLength < 0 {
		return nil, web.Errorf(http.StatusLengthRequired, "an upload needs a Content-Length")
	}
	room := int64(key.Uploads)
	for _, other := range s.uploads[key.ID] {
		room -= other.size + other.incoming
	}
	if r.ContentLength > room {
		return nil, web.Errorf(http.StatusRequestEntityTooLarge, "this key's unfinished builds may upload %d bytes (uploads)", key.Uploads)
	}
	u.incoming += r.ContentLength
	return u, nil
}

// spoolFile returns a file that has no name. /var/tmp comes before the catalog's directory, which is usually in memory.
func (s *Service) spoolFile() (*os.File, error) {
	file, err := os.CreateTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "cordon-upload-")
	if err != nil {
		if file, err = os.CreateTemp(s.catalog.Dir, "upload-"); err != nil {
			return nil, err
		}
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// checkUploads fails unless each COPY has its archive. The caller holds mu.
func (s *Service) checkUploads(b *build, steps []recipe.Step) error {
	for i, step := range steps {
		if u := s.findUpload(b.owner, b.target.ID, step.FilesHash); step.Type == "COPY" && (u == nil || u.file == nil) {
			return web.Invalid("step %d: the files of %.200s have not been uploaded", i+1, step)
		}
	}
	return nil
}

// archive returns an upload that checkUploads has found. It stays while b runs.
func (s *Service) archive(b *build, hash string) io.Reader {
	s.mu.Lock()
	defer s.mu.Unlock()
	u := s.findUpload(b.owner, b.target.ID, hash)
	return io.NewSectionReader(u.file, 0, u.size)
}
