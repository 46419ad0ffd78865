package image

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
)

// Selection selects images to remove.
type Selection struct {
	// Images are names, digests or prefixes of digests. None means all.
	Images    []string
	UnusedFor time.Duration
	AllOwners bool
}

// Prune removes the selected images that no sandbox uses.
func (s *Store) Prune(viewer caller.Identity, p Selection) ([]Image, error) {
	switch {
	case p.AllOwners && !viewer.Admin:
		return nil, errdefs.New(errdefs.PermissionDenied, "all_owners", "only an admin may remove the images of others")
	case p.UnusedFor < 0:
		return nil, errdefs.New(errdefs.InvalidArgument, "unused_for", "%v is negative", p.UnusedFor)
	}
	inScope := func(owner uint32) bool { return p.AllOwners || owner == viewer.UID }
	candidates, named := s.list(inScope), map[string]bool{}
	for n, ref := range p.Images {
		field, matches := fmt.Sprintf("images[%d]", n), matcher(ref)
		found := slices.DeleteFunc(slices.Clone(candidates), func(i Image) bool { return !matches(i) })
		if len(found) == 0 {
			return nil, errdefs.New(errdefs.ImageUnavailable, field, "there is no image %.200q", ref)
		}
		for _, i := range found {
			if named[i.Digest] = true; i.Leases > 0 {
				return nil, errdefs.New(errdefs.ImageUnavailable, field, "%.200q is in use; tear its sandboxes down first", ref)
			}
		}
	}
	return s.remove(slices.DeleteFunc(candidates, func(i Image) bool {
		return len(named) > 0 && !named[i.Digest] || time.Since(i.Used) < p.UnusedFor
	}))
}

// matcher returns a test of whether ref is a name, the digest or a prefix of the digest of an image.
func matcher(ref string) func(Image) bool {
	// As many digits as supctl shows, so that a short name is not taken for a digest.
	const minDigits = 12
	digits := strings.TrimPrefix(ref, "sha256:")
	if canonical, err := canonicalReference(ref); err == nil && !strings.HasPrefix(ref, "/") {
		ref = canonical
	}
	return func(i Image) bool {
		return len(digits) >= minDigits && strings.HasPrefix(i.Digest, "sha256:"+digits) ||
			slices.ContainsFunc(i.Names, func(n Name) bool { return n.Name == ref })
	}
}

// remove deletes those of the listed images that nobody holds, and returns them.
func (s *Store) remove(listed []Image) (removed []Image, err error) {
	for _, image := range listed {
		trash := filepath.Join(s.tmp(), rand.Text())
		taken, err := s.moveOut(image, trash)
		if taken {
			removed, err = append(removed, image), errors.Join(os.RemoveAll(trash), s.removeUnusedLayers(image.Owner))
		}
		if err != nil {
			return removed, fmt.Errorf("remove %s: %w", image.Digest, err)
		}
	}
	return removed, nil
}

// moveOut renames an image to trash, and reports whether it has. It leaves one that is leased.
func (s *Store) moveOut(listed Image, trash string) (bool, error) {
	own := s.of(listed.Owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	if image := own.images[listed.Digest]; image == nil || image.Leases > 0 {
		return false, nil
	}
	if err := os.Rename(s.path(&listed), trash); err != nil {
		return false, err
	}
	delete(own.images, listed.Digest)
	return true, nil
}
