// Package policyedit changes a running sandbox's rules and secrets, and records the result
// for a kept sandbox's next start. It runs in the supervisor, as root.
package policyedit

import (
	"context"
	"errors"
	"slices"

	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/kept"
	"github.com/cordon/cordon/internal/sandbox/network"
	"github.com/cordon/cordon/internal/sandbox/plan"
	"github.com/cordon/cordon/internal/sandbox/routes"
)

// An Editor is a sandbox that is held for one caller's change.
type Editor struct {
	Config *config.Config
	// Request has the sandbox's spec, and opens files with the caller's rights.
	Request plan.Request
	// IsOwner says that the caller owns the sandbox.
	IsOwner   bool
	Network   network.Network
	Routes    routes.Set
	Variables *routes.Variables
	// Disk is nil unless the sandbox has one.
	Disk *kept.Disk
	// CanRead reports whether the sandbox is shown a real path of the host's.
	CanRead func(onHost string) bool
	// CheckGrowth fails if the sandbox's owner may store no more.
	CheckGrowth func() error
}

// Update changes the rules, and returns notices about the change.
func (e Editor) Update(ctx context.Context, change egress.Change) (notices []string, err error) {
	// What narrows the rules must work at any limit.
	if len(change.Allow) > 0 {
		err = e.CheckGrowth()
	}
	if err == nil {
		notices, err = e.Network.Update(ctx, change)
	}
	return notices, errors.Join(routes.NotePublicOnly(e.Request.Spec, err), e.save(kept.SecretsChange{}))
}

// Answer decides the held connections to a host.
func (e Editor) Answer(ctx context.Context, host string, port uint16, approve, always bool) error {
	return errors.Join(e.Network.Answer(ctx, host, port, approve, always), e.save(kept.SecretsChange{}))
}

// UpdateWithSecrets is Update for a change that comes with secrets, or with patterns of branches to push to, or that replaces the policy.
func (e Editor) UpdateWithSecrets(change egress.Change, secrets []spec.Route, gitPush []string) (notices []string, err error) {
	addition, err := e.Routes.ReadAddition(e.Config, e.Request, e.IsOwner, change.Replace, secrets)
	if err != nil {
		return nil, err
	}
	addition.GitPush = slices.Concat(e.Request.Spec.Network.GitPush, gitPush)
	for _, file := range addition.SecretFiles {
		if e.CanRead(file) {
			return nil, errdefs.New(errdefs.InvalidArgument, "secrets", "the sandbox can read %s; put the secret outside its directories", file)
		}
	}
	change.Allow = append(change.Allow, addition.Rules...)
	if err := e.CheckGrowth(); err != nil && len(change.Allow)+len(secrets)+len(gitPush) > 0 {
		return nil, err
	}
	if notices, err = e.Network.UpdateWithSecrets(change, addition); err != nil {
		return nil, routes.NotePublicOnly(e.Request.Spec, err)
	}
	notices = slices.Concat(notices, addition.Notices, routes.ExposedNotices(e.Request, addition.Routes, e.CanRead))
	return notices, errors.Join(e.Variables.Load(e.Routes), e.save(kept.SecretsChange{Asked: secrets, GitPush: gitPush, Replace: change.Replace}))
}

// RotateSecret replaces a route's secret. The zero secret stands for the file that the spec names.
func (e Editor) RotateSecret(name string, source spec.Secret) (notices []string, err error) {
	rotation, err := e.Routes.ReadRotation(e.Request, name, source)
	if err != nil {
		return nil, err
	}
	if rotation.File != "" && e.CanRead(rotation.File) {
		return nil, errdefs.New(errdefs.InvalidArgument, "secret.file",
			"the sandbox can read %s; put the secret in the file that it was launched with, or outside its directories", rotation.File)
	}
	notices = routes.ExposedNotices(e.Request, []route.Route{rotation.Route}, e.CanRead)
	if err := e.Routes.Rotate(e.Network, rotation); err != nil || source == (spec.Secret{}) {
		return notices, err
	}
	return notices, e.save(kept.SecretsChange{Asked: []spec.Route{{Name: name, Secret: source}}})
}

// save records the rules and the secrets as they stand, after a change.
func (e Editor) save(change kept.SecretsChange) error {
	return e.Disk.Update(func(r *kept.Record) {
		current, _ := e.Routes.Load() // Only a bug can make it fail.
		r.SetRules(e.Network.Rules())
		r.SetSecrets(current, change)
	})
}
