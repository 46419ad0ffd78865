// Package routes holds one sandbox's routes with their secrets: it checks them against
// the operator's policy, reads their files, and rotates them. It runs in the supervisor,
// as root. A secret is only ever in memory, here and in the keeper.
package routes

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/redact"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// records has each route as it stands, by name.
var records = keeper.Record[route.Route]{Version: 1}

// Set is one sandbox's routes.
type Set struct {
	// Asked are the routes of the sandbox's spec.
	Asked  []spec.Route
	Bucket *keeper.Bucket
}

// TakeSecrets moves the inline secrets out of a spec, which outlasts both their rotation
// and the sandbox. It returns one for each route.
func TakeSecrets(sp *spec.Spec) (secrets []route.Secret) {
	sp.Routes = slices.Clone(sp.Routes)
	for i := range sp.Routes {
		secret := &sp.Routes[i].Secret
		secrets, secret.Value = append(secrets, secret.Value), ""
	}
	return secrets
}

// Read completes the routes of a launch from TakeSecrets and the caller's files, and
// saves them. It also returns the real paths of the files that hold secrets.
func (s Set) Read(cfg *config.Config, request plan.Request, inline []route.Secret) (routes []route.Route, secretFiles []string, err error) {
	caBytes := 0
	for i, asked := range s.Asked {
		field := fmt.Sprintf("spec.routes[%d]", i)
		asked.Secret.Value = inline[i]
		r, _ := complete(cfg, request.Owner, asked) // It was admitted under this very config.
		if file := asked.Secret.File; file != "" {
			if r.Secret, file, err = readSecret(request, file); err != nil {
				return nil, nil, hostpath.Error(field+".secret.file", err)
			}
			secretFiles = append(secretFiles, file)
		}
		// Never for the operator's secret, which the caller could then guess at.
		if !r.Operator {
			noticeSecretInEnv(request, &r)
		}
		if asked.CAFile != "" {
			if r.CA, _, err = request.ReadFile(asked.CAFile, route.MaxCABytes); err == nil {
				err = route.CheckCA(r.CA)
			}
			if err != nil {
				return nil, nil, hostpath.Error(field+".ca_file", err)
			}
		}
		if caBytes += len(r.CA); caBytes > route.MaxTotalCABytes {
			return nil, nil, errdefs.New(errdefs.InvalidArgument, field+".ca_file", "the routes' certificates come to more than %d bytes", route.MaxTotalCABytes)
		}
		if err := records.At(r.Name).Save(s.Bucket, r); err != nil {
			return nil, nil, err
		}
		routes = append(routes, r)
	}
	return routes, secretFiles, nil
}

// Load returns the routes as they stand.
func (s Set) Load() ([]route.Route, error) {
	routes, errs := make([]route.Route, len(s.Asked)), make([]error, len(s.Asked))
	for i, asked := range s.Asked {
		routes[i], _, errs[i] = records.At(asked.Name).Load(s.Bucket)
	}
	return routes, errors.Join(errs...)
}

// readSecret also returns the file's real path.
func readSecret(request plan.Request, file string) (secret route.Secret, realPath string, err error) {
	text, realPath, err := request.ReadFile(file, route.MaxSecretBytes)
	if err != nil {
		return "", "", err
	}
	if secret, err = route.ParseSecret(string(text)); err != nil {
		return "", "", fmt.Errorf("%s: %w", file, err)
	}
	return secret, realPath, nil
}

// noticeSecretInEnv catches the habit of passing a key as a variable too, which undoes its route.
func noticeSecretInEnv(request plan.Request, r *route.Route) {
	env := request.Spec.Env
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if slices.ContainsFunc(r.Spellings(), func(secret string) bool { return route.Holds(env[name], secret) }) {
			request.Notice("the variable %s carries the secret of the route %s into the sandbox; the route needs no key inside", name, r.Name)
			return
		}
	}
}

// Redact puts a placeholder in place of each of the caller's own secrets. The
// operator's are left, or a caller could have guesses at them checked.
func Redact(text string, routes []route.Route) string {
	for _, r := range routes {
		for _, secret := range r.Spellings() {
			if !r.Operator && route.Holds(text, secret) {
				text = strings.ReplaceAll(text, secret, redact.Placeholder)
			}
		}
	}
	return text
}

// FilesWithSecrets returns the settings files at the top of the workspace that Redact would change.
func FilesWithSecrets(request plan.Request, routes []route.Route) (names []string) {
	workspace := request.Spec.Workspace.Source
	if len(routes) == 0 || workspace == "" {
		return nil
	}
	for _, name := range []string{".env", ".env.local", ".envrc", ".npmrc"} {
		text, _, err := request.ReadFile(path.Join(workspace, name), guardmsg.MaxText)
		if err == nil && Redact(string(text), routes) != string(text) {
			names = append(names, name)
		}
	}
	return names
}
