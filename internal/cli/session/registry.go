package session

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/dockerlogin"
	"github.com/cordon/cordon/internal/cli/profile"
)

// Credentials returns the login that Docker has saved for the registry of a reference, or nil if there is none.
func (s *Session) Credentials(ctx context.Context, reference string) (*cordonv1.RegistryCredentials, error) {
	login, err := dockerlogin.Find(profile.Env(nil), reference)
	if login == nil {
		return nil, err
	}
	return login.Credentials(ctx)
}

// Pull pulls an image, with progress shown. Unless the request has credentials, it uses Docker's.
func (s *Session) Pull(ctx context.Context, req *cordonv1.PullImageRequest) (*cordonv1.StoredImage, error) {
	return s.pullFor(ctx, nil, req)
}

// pullFor is Pull for a sandbox, whose writable directories may not supply the login. spec may be nil.
func (s *Session) pullFor(ctx context.Context, spec *cordonv1.Spec, req *cordonv1.PullImageRequest) (*cordonv1.StoredImage, error) {
	reference := req.GetImage().GetReference()
	if reference == "" || req.GetCredentials() != nil {
		return s.pull(ctx, req)
	}
	var credentials *cordonv1.RegistryCredentials
	login, err := dockerlogin.Find(profile.Env(spec), reference)
	// A credential helper can be slow, or ask for a passphrase.
	if login != nil && (req.GetRefresh() || !s.isStored(ctx, login.Reference)) {
		credentials, err = login.Credentials(ctx)
	}
	if err != nil {
		s.Sayf("not logging in for %s: %v", reference, err)
	}
	image, err := s.pull(ctx, &cordonv1.PullImageRequest{Image: req.GetImage(), Refresh: req.GetRefresh(), Credentials: credentials})
	if text := fmt.Sprint(err); credentials == nil || !strings.Contains(text, "UNAUTHORIZED") && !strings.Contains(text, "401 Unauthorized") {
		return image, err
	}
	// A login that has expired must not keep a public image from being pulled.
	if image, anonymousErr := s.pull(ctx, req); anonymousErr == nil {
		s.Sayf("the registry refused the login from %s, so %s was pulled without it", login.File, reference)
		return image, nil
	}
	return nil, fmt.Errorf("%w; the login came from %s", err, login.File)
}

// isStored reports whether the user's own store has an image of that name.
func (s *Session) isStored(ctx context.Context, name string) bool {
	images, _ := s.Client.Images(ctx) // If this fails, so does the pull.
	return slices.ContainsFunc(images, func(i *cordonv1.StoredImage) bool {
		return int(i.GetOwnerUid()) == os.Geteuid() && slices.Contains(i.GetNames(), name)
	})
}
