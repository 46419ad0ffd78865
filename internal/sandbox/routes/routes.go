// Package routes holds one sandbox's routes, secrets and logins: it checks them against
// the operator's policy, reads their files, and rotates them. It runs in the supervisor,
// as root. It keeps a secret only in memory, here and in the keeper.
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
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/redact"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// records has each route and secret as it stands, by name. The names of the bucket's other
// records begin with an underscore, which a route's cannot.
var records = keeper.Record[route.Route]{Version: 1}

// Set is one sandbox's routes and secrets.
type Set struct {
	// Asked are the routes and then the secrets of the sandbox's spec.
	Asked  []spec.Route
	Bucket *keeper.Bucket
}

// NewSet returns the set of a sandbox with this spec.
func NewSet(sp *spec.Spec, b *keeper.Bucket) Set { return Set{slices.Concat(sp.Routes, sp.Secrets), b} }

// TakeSecrets moves the inline secrets out of a spec, which outlasts both their rotation
// and the sandbox. It returns one for each route and secret.
func TakeSecrets(sp *spec.Spec) (secrets []route.Secret) {
	sp.Routes, sp.Secrets = slices.Clone(sp.Routes), slices.Clone(sp.Secrets)
	for _, r := range sp.Credentials() {
		secrets, r.Secret.Value = append(secrets, r.Secret.Value), ""
	}
	return secrets
}

// Opened is routes and secrets that have been completed from the caller's files.
type Opened struct {
	Routes []route.Route
	// SecretFiles are the real paths of the files that hold secrets.
	SecretFiles []string
	// LoginCopies has the workload's copy of each login's file, by its path inside.
	LoginCopies map[string]string
}

// Read completes the routes of a launch from TakeSecrets and the caller's files, and saves them.
func (s Set) Read(cfg *config.Config, request plan.Request, inline []route.Secret) (o Opened, err error) {
	for field, asked := range request.Spec.Credentials() {
		asked := *asked
		asked.Secret.Value = inline[len(o.Routes)]
		if err := o.read(cfg, request, field, asked); err != nil {
			return o, err
		}
		if err := records.At(asked.Name).Save(s.Bucket, o.Routes[len(o.Routes)-1]); err != nil {
			return o, err
		}
	}
	return o, nil
}

// read adds one route or secret, which has been admitted under cfg.
func (o *Opened) read(cfg *config.Config, request plan.Request, field string, asked spec.Route) (err error) {
	r, _ := complete(cfg, request.Owner, asked)
	if file := asked.Secret.File; r.Login != nil {
		var copied []byte
		if copied, err = readLogin(request, &r, file); copied != nil {
			if o.LoginCopies == nil {
				o.LoginCopies = map[string]string{}
			}
			o.LoginCopies[r.Login.Copy] = string(copied)
		}
	} else if file != "" {
		r.Secret, file, err = readSecret(request, file)
		o.SecretFiles = append(o.SecretFiles, file)
	}
	if err != nil {
		return hostpath.Error(field+".secret.file", err)
	}
	grantPushes(&r, request.Spec.Network.GitPush)
	// Nothing may depend on the operator's secret, which the caller could then guess at.
	shown := r
	if r.Operator {
		shown.Secret = ""
	}
	noticeSecretInEnv(request, &shown)
	if r.AtRealAddress() && r.Placeholder == "" && r.Headers == nil {
		r.Placeholder = route.NewPlaceholder(shown.Secret)
	}
	if asked.CAFile != "" {
		if r.CA, _, err = request.ReadFile(asked.CAFile, route.MaxCABytes); err == nil {
			err = route.CheckCA(r.CA)
		}
		if err != nil {
			return hostpath.Error(field+".ca_file", err)
		}
	}
	o.Routes = append(o.Routes, r)
	return checkCABytes(field+".ca_file", o.Routes)
}

// grantPushes sets the branches that may be pushed to, if r is for a git remote.
func grantPushes(r *route.Route, patterns []string) {
	if r.Git != nil {
		r.Git = &gitremote.Remote{URL: r.Git.URL, SSH: r.Git.SSH, Push: patterns}
	}
}

func checkCABytes(field string, routes []route.Route) error {
	total := 0
	for i := range routes {
		total += len(routes[i].CA)
	}
	if total > route.MaxTotalCABytes {
		return errdefs.New(errdefs.InvalidArgument, field, "the routes' certificates come to more than %d bytes", route.MaxTotalCABytes)
	}
	return nil
}

// Load returns the routes and secrets as they stand, with the vacancies among them.
func (s Set) Load() (routes []route.Route, err error) {
	var names []string
	for _, asked := range s.Asked {
		names = append(names, asked.Name)
	}
	added, _, err := addedRecord.Load(s.Bucket)
	if errors.Is(err, keeper.ErrNotFound) {
		err = nil
	}
	if added.Order != nil {
		names = added.Order
	}
	for _, name := range append(names, added.Names...) {
		r, _, loadErr := records.At(name).Load(s.Bucket)
		routes, err = append(routes, r), errors.Join(err, loadErr)
	}
	return routes, err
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
		if name == r.Variable || !slices.ContainsFunc(r.Spellings(), func(secret string) bool { return route.Holds(env[name], secret) }) {
			continue
		}
		if r.AtRealAddress() {
			request.Notice("the variable %s carries the secret %s into the sandbox, which needs only its placeholder", name, r.Name)
		} else {
			request.Notice("the variable %s carries the secret of the route %s into the sandbox; the route needs no key inside", name, r.Name)
		}
		return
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

// ExposedNotices has a notice for each of FilesWithSecrets that a running sandbox can read.
func ExposedNotices(request plan.Request, routes []route.Route, canRead func(onHost string) bool) (notices []string) {
	for _, name := range FilesWithSecrets(request, routes) {
		if canRead(path.Join(request.Spec.Workspace.Source, name)) {
			notices = append(notices, "the workspace's "+name+" has this token, and the sandbox may have read it there; only a sandbox that is launched with the token sees a placeholder from the start")
		}
	}
	return notices
}
