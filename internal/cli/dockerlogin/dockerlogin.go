// Package dockerlogin finds the login that `docker login` has saved for a registry. It runs with the
// user's rights, and the supervisor never reads these files.
//
// Docker's own library is not used, because it would run a helper that a workload has put on the PATH.
package dockerlogin

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/userenv"
)

const (
	// hubAddress is the name under which Docker saves a login to Docker Hub.
	hubAddress = "https://index.docker.io/v1/"
	// tokenUser is the user name that goes with an identity token.
	tokenUser = "<token>"
)

// Login is what Docker's config says about one registry.
type Login struct {
	// File is the config's path, and Reference the image's, spelled in full.
	File, Reference string

	env *userenv.Env
	// helper, unless empty, is asked about address. Otherwise the login is saved.
	helper, address string
	saved           entry
}

type entry struct{ Auth, Username, Password, IdentityToken string }

// Find returns the login for the registry of a reference, or nil if the config has none. It runs nothing.
func Find(env *userenv.Env, reference string) (*Login, error) {
	dir := env.Dir("DOCKER_CONFIG", ".docker")
	ref, err := name.ParseReference(reference)
	if err != nil || dir == "" {
		return nil, nil //nolint:nilerr // The supervisor says what is wrong with the reference.
	}
	l := &Login{File: filepath.Join(dir, "config.json"), Reference: ref.Name(), env: env, address: ref.Context().RegistryStr()}
	if _, err := os.Stat(l.File); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	// The file names programs to run.
	if !env.Trusted(l.File) {
		return nil, fmt.Errorf("%s %w", l.File, userenv.ErrUntrusted)
	}
	var config struct {
		Auths       map[string]entry
		CredHelpers map[string]string
		CredsStore  string
	}
	text, err := os.ReadFile(l.File)
	if err != nil || len(text) == 0 {
		return nil, err
	}
	if json.Unmarshal(text, &config) != nil {
		// The decoder's own error may quote a password.
		return nil, fmt.Errorf("%s is not a valid config", l.File)
	}
	registry := l.address
	if registry == name.DefaultRegistry {
		l.address = hubAddress
	}
	l.saved, l.helper = config.Auths[keyFor(config.Auths, l.address, registry)], config.CredsStore
	if helper, ok := config.CredHelpers[keyFor(config.CredHelpers, l.address, registry)]; ok {
		l.helper = helper
	}
	if l.helper == "" && l.saved == (entry{}) {
		return nil, nil
	}
	return l, nil
}

// keyFor returns the key of a table that stands for a registry. Older clients wrote it as a URL.
func keyFor[V any](table map[string]V, address, registry string) string {
	if _, ok := table[address]; ok {
		return address
	}
	for _, key := range slices.Sorted(maps.Keys(table)) {
		host, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(key, "https://"), "http://"), "/")
		if host == registry || host == "docker.io" && registry == name.DefaultRegistry {
			return key
		}
	}
	return address
}

// Credentials returns the user name and the password, for which it may run a credential helper.
// It returns nil if the helper has none.
func (l *Login) Credentials(ctx context.Context) (*cordonv1.RegistryCredentials, error) {
	switch saved := l.saved; {
	case l.helper != "":
		return l.ask(ctx)
	case saved.IdentityToken != "":
		return &cordonv1.RegistryCredentials{Username: tokenUser, Password: saved.IdentityToken}, nil
	case saved.Auth == "" && saved.Username != "":
		return &cordonv1.RegistryCredentials{Username: saved.Username, Password: saved.Password}, nil
	}
	decoded, err := base64.StdEncoding.DecodeString(l.saved.Auth)
	username, password, found := strings.Cut(string(decoded), ":")
	if err != nil || !found || username == "" {
		return nil, fmt.Errorf("the auth for %s in %s is not USER:PASSWORD in base64", l.address, l.File)
	}
	return &cordonv1.RegistryCredentials{Username: username, Password: password}, nil
}

func (l *Login) ask(ctx context.Context) (*cordonv1.RegistryCredentials, error) {
	if strings.Contains(l.helper, "/") {
		return nil, fmt.Errorf("%s names the credential helper %.100q, which is a path", l.File, l.helper)
	}
	program, err := l.env.Find(ctx, "docker-credential-"+l.helper)
	if err != nil {
		return nil, err
	}
	out, err := l.env.Answer(ctx, l.address, program, "get")
	switch {
	case err != nil && strings.Contains(out, "credentials not found"):
		return nil, nil
	case err != nil:
		return nil, err
	}
	var answer struct{ Username, Secret string }
	if json.Unmarshal([]byte(out), &answer) != nil {
		return nil, fmt.Errorf("the answer of %s is not JSON", program)
	}
	if answer.Username == "" {
		return nil, nil
	}
	return &cordonv1.RegistryCredentials{Username: answer.Username, Password: answer.Secret}, nil
}
