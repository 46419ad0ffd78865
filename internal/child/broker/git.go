package broker

import (
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/gitpush"
	"github.com/cordon/cordon/internal/model/policy"
)

// lendGit gives a request to a git remote the user's credential, unless it has one of its own or
// another of the host's secrets is for pushing there.
func (x *exchange) lendGit(slots []*slot) error {
	r, receivePack := x.request, path.Join(strings.TrimSuffix(path.Dir(x.path), "/info"), "git-receive-pack")
	var remote *slot
	for _, s := range slots {
		switch e := s.endpoint.Load(); {
		case e.Git == nil && e.hasRuleFor(x.target, http.MethodPost, receivePack):
			return nil
		case e.Git != nil && remote == nil && e.hasRuleFor(x.target, r.Method, x.path):
			remote = s
		}
	}
	if remote == nil {
		return nil
	}
	e := remote.endpoint.Load()
	// A Git LFS server may hand the credential back for the next request, and it arrives masked.
	if own := r.Header.Get("Authorization"); own != "" && !strings.Contains(own, "********") && e.placeholderIn(r.Header, true) == "" {
		return nil
	}
	if x.use(remote, e); e.Secret != "" {
		x.swaps = []swap{{endpoint: e, secret: string(e.Secret)}}
	}
	return gitpush.CheckRequest(r, e.Git.Push, x.replay.whole)
}

func (e *endpoint) hasRuleFor(t policy.Target, method, path string) bool {
	return slices.ContainsFunc(e.Rules, func(r policy.Rule) bool { return r.Reaches(t) && r.Requests().Match(method, path) })
}

// transport returns what carries the request.
func (x *exchange) transport() http.RoundTripper {
	switch {
	case x.refresh != nil:
		return tokenTransport{x.refresh.endpoint.Load(), x.refresh.login, x}
	case x.Git != nil && gitpush.IsPush(x.request):
		return gitpush.Transport{Next: x.link.transport, Patterns: x.Git.Push, Refused: func(r *gitpush.Refusal) { x.tell(Forbidden, r.Reason, r) }}
	}
	return x.link.transport
}
