// Package login describes an OAuth login whose tokens refresh, and reads and edits the JSON
// file in which a program on the host keeps one. It is pure.
package login

import (
	"cmp"
	"path/filepath"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
)

const (
	maxCopyFields = 64
	maxFieldBytes = 256
)

// A Login says where a login is refreshed, and how its file is laid out. The API's Login
// describes each field.
type Login struct {
	TokenURL           string   `json:"tokenUrl"`
	AccessField        string   `json:"accessField,omitempty"`
	RefreshField       string   `json:"refreshField,omitempty"`
	ExpiryField        string   `json:"expiryField,omitempty"`
	IDField            string   `json:"idField,omitempty"`
	Copy               string   `json:"copy,omitempty"`
	CopyFields         []string `json:"copyFields,omitempty"`
	RefreshVariable    string   `json:"refreshVariable,omitempty"`
	RefreshPlaceholder string   `json:"refreshPlaceholder,omitempty"`

	// File is set by the launch. It is empty for a login that the workload makes itself.
	File string `json:"file,omitempty"`
}

// Normalize fills in the defaults of a login that is kept in file, and reports what is wrong
// with it. field ends in a dot.
func (l *Login) Normalize(problems *errdefs.Problems, field, file string) {
	_, path, _ := strings.Cut(strings.TrimPrefix(l.TokenURL, "https://"), "/")
	if !strings.HasPrefix(l.TokenURL, "https://") || path == "" || strings.ContainsAny(l.TokenURL, "*?#") || !l.Rule().Binds() {
		problems.Addf(field+"token_url", "write the token endpoint as https://HOST[:PORT]/PATH")
	}
	l.AccessField, l.RefreshField = cmp.Or(l.AccessField, "access_token"), cmp.Or(l.RefreshField, "refresh_token")
	for _, name := range append([]string{l.AccessField, l.RefreshField, l.ExpiryField, l.IDField}, l.CopyFields...) {
		if len(name) > maxFieldBytes || len(l.CopyFields) > maxCopyFields {
			problems.Addf(strings.TrimSuffix(field, "."), "name at most %d fields, of %d bytes each", maxCopyFields, maxFieldBytes)
			break
		}
	}
	switch name, inHome := strings.CutPrefix(l.Copy, "~/"); {
	case l.Copy == "":
	case !inHome || !filepath.IsLocal(name) || filepath.Clean(name) != name || name == ".":
		problems.Addf(field+"copy", "give a file in the home directory inside, as in ~/.tool/auth.json")
	case file == "":
		problems.Addf(field+"copy", "the login has no file to copy")
	}
}

// Rule returns the rule for requests to the token endpoint.
func (l *Login) Rule() policy.Rule {
	rule, _, _ := policy.Parse("POST " + l.TokenURL) // Normalize refuses one that leaves it zero
	return rule
}
