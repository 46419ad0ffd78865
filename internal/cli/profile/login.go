package profile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/home"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/policy"
)

// Login describes a subscription, which an agent can use in place of its route's key.
type Login struct {
	// File is where the agent keeps the login, on the host and inside.
	File string `yaml:"file" json:"file"`
	// How tells a user who has no login how to get one.
	How string `yaml:"how" json:"how,omitempty"`
	// Before lists the keys over which `supctl agent` prefers the login, as the agent itself does.
	Before []string `yaml:"before" json:"before,omitempty"`
	// Hosts are the requests that get the token. Without any, they are those of the route.
	Hosts []string `yaml:"hosts" json:"hosts,omitempty"`
	// Placeholder stands for the access token.
	Placeholder string `yaml:"placeholder" json:"placeholder,omitempty"`
	// Files are added to the profile's if the login is used.
	Files map[string]string `yaml:"files" json:"files,omitempty"`

	TokenURL     string   `yaml:"token_url" json:"tokenUrl"`
	AccessField  string   `yaml:"access_field" json:"accessField,omitempty"`
	RefreshField string   `yaml:"refresh_field" json:"refreshField,omitempty"`
	ExpiryField  string   `yaml:"expiry_field" json:"expiryField,omitempty"`
	IDField      string   `yaml:"id_field" json:"idField,omitempty"`
	CopyFields   []string `yaml:"copy_fields" json:"copyFields,omitempty"`
}

// layout returns the login as the supervisor will have it, or what is wrong with it.
func (l *Login) layout() (*login.Login, error) {
	var found errdefs.Problems
	layout := &login.Login{
		TokenURL: l.TokenURL, AccessField: l.AccessField, RefreshField: l.RefreshField, ExpiryField: l.ExpiryField,
		IDField: l.IDField, CopyFields: slices.Clone(l.CopyFields),
	}
	layout.Normalize(&found, "login.", l.File)
	if !strings.HasPrefix(l.File, "~/") {
		found.Addf("login.file", "start it with ~/")
	}
	for _, host := range l.Hosts {
		if _, _, err := policy.Parse(host); err != nil {
			found.Addf("login.hosts", "%v", err)
		}
	}
	return layout, found.Err()
}

// A foundLogin is a login that the user has.
type foundLogin struct {
	source string
	text   []byte
	// layout names only the fields that the file has.
	layout *login.Login
}

// findLogin reads the user's login. It returns nil if they have none.
func (a *applier) findLogin(p *Profile, l *Login) (*foundLogin, error) {
	found := &foundLogin{source: a.outside(p, l.File)}
	text, err := home.ReadFile(a.env, found.source)
	var fields home.Settings
	if text != nil {
		fields, err = home.Parse(found.source, text)
	}
	if err != nil {
		return nil, fmt.Errorf("your login in %s cannot be used: %w", found.source, err)
	}
	found.text = text
	found.layout, _ = l.layout() // Parse has checked it.
	lacks := func(field string) bool { return home.Find(fields, home.ParseField(field)) == nil }
	if token, _ := home.Find(fields, home.ParseField(found.layout.RefreshField)).(string); token == "" {
		return nil, nil // The user has logged out, or the file holds something else.
	}
	for _, field := range []*string{&found.layout.ExpiryField, &found.layout.IDField} {
		if lacks(*field) {
			*field = ""
		}
	}
	found.layout.CopyFields = slices.DeleteFunc(found.layout.CopyFields, lacks)
	tokens, err := found.layout.Read(text)
	if err != nil {
		return nil, fmt.Errorf("your login in %s cannot be used: %w", found.source, err)
	}
	a.tokens = append(a.tokens, tokens.Access, tokens.Refresh)
	return found, nil
}

// chooseLogin returns the user's login if that is to be used in place of a route, which has the
// settings that the user has given it.
func (a *applier) chooseLogin(p *Profile, r Route, route *cordonv1.Route) (*foundLogin, error) {
	l := r.Login
	// Another upstream can take only a login that is for the same API as the keys.
	if l == nil || route.GetSecret().GetSource() != nil || route.GetUrl() != "" || a.env.Get(r.URLEnv) != "" && l.Hosts != nil || a.ownSecret(r.Name).GetSecret() != nil {
		return nil, nil
	}
	hasKey := false
	for _, key := range r.Keys {
		if a.env.Get(key.Env) != "" {
			if hasKey = true; !a.isAgent(p) || a.isOffline() || !slices.Contains(l.Before, key.Env) {
				return nil, nil
			}
		}
	}
	found, err := a.findLogin(p, l)
	if found != nil && a.isOffline() && !hasKey {
		return nil, errors.New("a subscription login needs the network; leave out --network none, and only the vendor's hosts can be reached")
	}
	return found, err
}

// addLogin adds the secret that stands for a route, and the agent's copy of the login's file.
func (a *applier) addLogin(ctx context.Context, p *Profile, r Route, route *cordonv1.Route, found *foundLogin) error {
	l, layout := r.Login, found.layout
	source, err := filepath.EvalSymlinks(found.source)
	if err != nil {
		return err
	}
	// The placeholders never change, since parallel and later runs share the file that has them.
	secret := &cordonv1.HostSecret{
		Name: r.Name, Secret: &cordonv1.Secret{Source: &cordonv1.Secret_File{File: source}}, Hosts: l.Hosts,
		Placeholder: cmp.Or(l.Placeholder, toolchain.Placeholder(r.Name+"-access")), MaxTokens: route.GetMaxTokens(),
		Login: &cordonv1.Login{
			TokenUrl: layout.TokenURL, AccessField: layout.AccessField, RefreshField: layout.RefreshField,
			ExpiryField: layout.ExpiryField, IdField: layout.IDField, RefreshPlaceholder: toolchain.Placeholder(r.Name + "-refresh"),
		},
	}
	if err := a.fillUpstream(ctx, route, r); err != nil {
		return err
	}
	if secret.CaFile = route.GetCaFile(); l.Hosts == nil {
		secret.Hosts = a.useRealAddress(route, r)
	}
	if err := a.addSecret(p, secret, ""); err != nil {
		return err
	}
	if inside := a.inside(l.File); a.agent == nil {
		secret = a.ownSecret(r.Name)
		secret.Login.Copy, secret.Login.CopyFields = l.File, layout.CopyFields
	} else {
		layout.RefreshPlaceholder = secret.GetLogin().GetRefreshPlaceholder()
		text, err := layout.CopyOf(found.text, secret.GetPlaceholder())
		if err != nil {
			return err
		}
		a.logins[inside] = string(text)
	}
	return cmp.Or(a.addFiles(p, a.files, l.Files), a.addHeaders(p, r, secret))
}
