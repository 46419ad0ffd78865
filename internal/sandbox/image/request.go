package image

import (
	"errors"
	"io/fs"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/caller"
)

// Request asks for an image.
type Request struct {
	Image spec.Image
	// Refresh asks the registry even if the reference is stored.
	Refresh bool
	// PublicOnly keeps the pull from private and loopback addresses.
	PublicOnly bool
	// Verify fetches and checks the layers that are stored too, and gives the image no name.
	Verify             bool
	Username, Password string
	// Report, unless nil, receives the progress. While it blocks, so does the helper.
	Report func(Progress)
	// Field is the part of the API's request that errors are about.
	Field string
	// Distrusted are directories that a workload can write. A link in one is not
	// followed on the way to the image's source.
	Distrusted []fs.FileInfo
}

// Phase is what a pull is doing.
type Phase int

// The phases, numbered as in the API.
const (
	Resolving Phase = iota + 1
	Waiting
	Unpacking
)

// Progress is how far a pull has come.
type Progress struct {
	Phase Phase
	unpackmsg.Progress
}

// Normalize checks and cleans a request that is not part of a sandbox's spec.
func (r *Request) Normalize() error {
	var problems errdefs.Problems
	r.Image.Normalize(&problems, r.Field)
	if hasCredentials := r.Username != "" || r.Password != ""; hasCredentials && (r.Image.Reference == "" || r.Username == "") {
		problems.Addf("credentials", "they need a user name, and an image in a registry")
	}
	if (r.Verify || r.PublicOnly) && (r.Image.Reference == "" || digestPattern.MatchString(r.Image.Reference)) {
		problems.Addf(r.Field, "verify and public_only need an image in a registry")
	}
	return problems.Err()
}

// canonicalReference spells a reference in full, with its registry and its tag or digest.
func canonicalReference(reference string) (string, error) {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return "", errors.New("it is not of the form [REGISTRY/]NAME[:TAG][@sha256:HEX], with the name in lower case")
	}
	return ref.Name(), nil
}

// helperUser returns the user that reads and writes a caller's images.
func helperUser(owner caller.Identity) account.User {
	if owner.UID == 0 {
		return account.User{UID: account.WorkloadID, GID: account.WorkloadID, RealUID: account.InitID}
	}
	user := account.User{UID: int(owner.UID), GID: int(owner.GID), RealUID: account.InitID}
	for _, gid := range owner.Groups {
		user.Groups = append(user.Groups, int(gid))
	}
	return user
}
