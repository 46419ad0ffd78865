package spec

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
)

// Route is a route, or a secret at its real address, as a caller asks for it.
type Route struct {
	Name string `json:"Name"`
	route.Upstream
	scope.Scope
	Secret      Secret `json:"Secret"`
	CAFile      string `json:"CAFile"`
	MaxTokens   uint64 `json:"MaxTokens"`
	RewriteURLs bool   `json:"RewriteURLs"`

	// Private is Network.AllowPrivate, parsed by Spec.Normalize.
	Private []netip.Prefix `json:"Private"`

	// The rest is for secrets alone.
	Hosts       []string          `json:"Hosts,omitempty"`
	Variable    string            `json:"Variable,omitempty"`
	Placeholder string            `json:"Placeholder,omitempty"`
	NoMutations bool              `json:"NoMutations,omitempty"`
	Login       *login.Login      `json:"Login,omitempty"`
	Git         *gitremote.Remote `json:"Git,omitempty"`
	// Headers makes it a header rule. The values may be secrets, and are stored as those of Spec.Env are.
	Headers map[string]string `json:"Headers,omitempty"`
	// Spec.Normalize sets AtRealAddress, and Rules to the Hosts with the methods and paths.
	AtRealAddress bool          `json:"AtRealAddress,omitempty"`
	Rules         []policy.Rule `json:"Rules,omitempty"`
}

// Secret says where a secret comes from. One field is set.
type Secret struct {
	// Value is left out of any record of the spec. The current one is kept with its route.
	Value    route.Secret `json:"-"`
	File     string       `json:"File"`
	Env      string       `json:"Env"`
	Operator string       `json:"Operator"`
	// ValueFrom names the client's variable that Value came from. It is only shown.
	ValueFrom string `json:"ValueFrom,omitempty"`
}

// Credentials yields each route and then each secret, with its path in a request, for errors.
func (s *Spec) Credentials() iter.Seq2[string, *Route] {
	return func(yield func(string, *Route) bool) {
		for i := range s.Routes {
			if !yield(routeField(i), &s.Routes[i]) {
				return
			}
		}
		for i := range s.Secrets {
			if !yield(secretField(i), &s.Secrets[i]) {
				return
			}
		}
	}
}

func routeField(i int) string  { return fmt.Sprintf("spec.routes[%d]", i) }
func secretField(i int) string { return fmt.Sprintf("spec.secrets[%d]", i) }

// HasBroker reports whether anything answers on the broker's port and socket.
func (s *Spec) HasBroker() bool { return s.Broker != "" || len(s.Routes) > 0 }

// normalizeRoutes checks the routes. It needs the parsed rules, so it comes after Network.normalize.
func (s *Spec) normalizeRoutes(problems *errdefs.Problems) {
	if len(s.Routes) > route.MaxRoutes {
		problems.Addf("spec.routes", "%d routes; at most %d", len(s.Routes), route.MaxRoutes)
		return
	}
	request := &s.Network.Request
	for i := range s.Routes {
		r, field := &s.Routes[i], routeField(i)+"."
		CheckName(problems, field+"name", r.Name)
		if slices.ContainsFunc(s.Routes[:i], func(earlier Route) bool { return earlier.Name == r.Name }) {
			problems.Addf(field+"name", "there is another route named %.80q", r.Name)
		}
		r.Secret.Normalize(problems, field+"secret")
		r.Scope.Normalize(problems, field)
		r.Private = request.AllowPrivate
		if r.Secret.Operator != "" {
			if r.Upstream != (route.Upstream{}) || r.CAFile != "" {
				problems.Addf(routeField(i), "the operator's route fixes its url, header, form, username and certificates; leave them out")
			}
			continue
		}
		r.Upstream.Normalize(problems, field)
		if r.CAFile != "" {
			cleanPath(problems, field+"ca_file", &r.CAFile)
		}
	}
	if len(s.Routes) > 0 && request.Mode == policy.None {
		request.AllowPrivate = nil // they are for the routes alone
	}
}

// Normalize makes s canonical, and reports what is wrong with it.
func (s *Secret) Normalize(problems *errdefs.Problems, field string) {
	if len(s.ValueFrom) > 256 {
		problems.Addf(field+".value_from", "give a variable's name")
	}
	switch {
	case s.Env != "":
		problems.Addf(field+".env", "the supervisor cannot read the client's environment; send the variable's value instead")
	case s.File != "":
		cleanPath(problems, field+".file", &s.File)
	case s.Operator != "":
		CheckName(problems, field+".operator", s.Operator)
	case s.Value == "":
		problems.Addf(field, "a secret is required: a variable, a file, or the name of one of the operator's routes")
	default:
		var err error
		if s.Value, err = route.ParseSecret(string(s.Value)); err != nil {
			problems.Addf(field, "%w", err)
		}
	}
}
