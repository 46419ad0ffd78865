package spec

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/quiet"
)

// Bounds on a sandbox's network.
const (
	MaxRules          = 20000
	MaxPrivateRanges  = 256
	DefaultAskTimeout = time.Minute
	MaxAskTimeout     = time.Hour
	maxQuiet          = 256
	maxHint           = 256
	maxNotices        = 16
)

// Network is what a sandbox may reach.
type Network struct {
	// Mode is nil if the rules are to imply it.
	Mode                *policy.Mode  `json:"Mode"`
	Allow               []string      `json:"Allow"`
	Deny                []string      `json:"Deny"`
	AllowPrivate        []string      `json:"AllowPrivate"`
	Ask                 bool          `json:"Ask"`
	AskTimeout          time.Duration `json:"AskTimeout"`
	MaxSendBytes        uint64        `json:"MaxSendBytes"`
	MaxSendBytesPerHost uint64        `json:"MaxSendBytesPerHost"`
	GitPush             []string      `json:"GitPush,omitempty"`
	RealAddresses       bool          `json:"RealAddresses,omitempty"`
	Explain             bool          `json:"Explain,omitempty"`
	ExplainHint         string        `json:"ExplainHint,omitempty"`
	Quiet               []string      `json:"Quiet,omitempty"`
	PublicOnly          bool          `json:"PublicOnly,omitempty"`

	// Request is the mode and the three lists, parsed by Spec.Normalize.
	Request policy.Request `json:"-"`
	// QuietHosts is Quiet, parsed likewise.
	QuietHosts quiet.List `json:"-"`
}

func (n *Network) normalize(problems *errdefs.Problems, hasSecrets bool) []string {
	const field = "spec.network."
	parser := RuleParser{Problems: problems}
	n.Request = policy.Request{
		Allow:        parser.Rules(field+"allow", n.Allow),
		Deny:         parser.DenyRules(field+"deny", n.Deny),
		AllowPrivate: parser.Private(field+"allow_private", n.AllowPrivate),
	}
	if total := len(n.Allow) + len(n.Deny); total > MaxRules && len(n.Allow) <= MaxRules && len(n.Deny) <= MaxRules {
		problems.TooManyf(field+"allow", "%d allow and deny rules; at most %d", total, MaxRules)
	}
	gitremote.CheckPatterns(problems, field+"git_push", n.GitPush)
	n.QuietHosts = parseList(problems, field+"quiet", n.Quiet, maxQuiet, func(entry string) (policy.Rule, error) {
		rule, _, err := policy.Parse(entry)
		return rule, err
	})
	if len(n.ExplainHint) > maxHint {
		problems.Addf(field+"explain_hint", "%d bytes; at most %d", len(n.ExplainHint), maxHint)
	}
	wantsNetwork := len(n.Allow) > 0 || n.Ask || hasSecrets
	switch {
	case n.Mode == nil && wantsNetwork:
		n.Mode = new(policy.Allowlist)
	case n.Mode == nil:
		n.Mode = new(policy.None)
	case *n.Mode == policy.None && wantsNetwork:
		problems.Addf(field+"mode", "none contradicts allow rules, secrets and ask; leave the mode out, or use allowlist")
	}
	n.Request.Mode = *n.Mode
	n.Allow, n.Deny, n.AllowPrivate = Strings(n.Request.Allow), Strings(n.Request.Deny), Strings(n.Request.AllowPrivate)

	switch {
	case n.AskTimeout < 0 || n.AskTimeout > MaxAskTimeout:
		problems.Addf(field+"ask_timeout", "%v: give a time up to %v", n.AskTimeout, MaxAskTimeout)
	case n.Ask:
		n.AskTimeout = cmp.Or(n.AskTimeout, DefaultAskTimeout)
	case n.AskTimeout != 0:
		problems.Addf(field+"ask_timeout", "has no effect without ask")
	}
	return parser.Notices
}

// RuleParser reads a request's lists of rules, and collects problems and notices.
type RuleParser struct {
	Problems *errdefs.Problems
	Notices  []string
}

// Rules parses a list of allow rules.
func (p *RuleParser) Rules(field string, entries []string) []policy.Rule {
	return p.rules(field, entries, policy.Parse)
}

// DenyRules parses a list of deny rules.
func (p *RuleParser) DenyRules(field string, entries []string) []policy.Rule {
	return p.rules(field, entries, policy.ParseDeny)
}

func (p *RuleParser) rules(field string, entries []string, parse func(string) (policy.Rule, string, error)) []policy.Rule {
	return parseList(p.Problems, field, entries, MaxRules, func(entry string) (policy.Rule, error) {
		rule, notice, err := parse(entry)
		if notice != "" && len(p.Notices) < maxNotices {
			p.Notices = append(p.Notices, notice)
		}
		return rule, err
	})
}

// Private parses a list of private ranges.
func (p *RuleParser) Private(field string, entries []string) []netip.Prefix {
	return parseList(p.Problems, field, entries, MaxPrivateRanges, policy.ParsePrivate)
}

func parseList[T any](problems *errdefs.Problems, field string, entries []string, limit int, parse func(string) (T, error)) []T {
	if len(entries) > limit {
		problems.TooManyf(field, "%d entries; at most %d", len(entries), limit)
		return nil
	}
	var parsed []T
	for i, entry := range entries {
		if value, err := parse(entry); err != nil {
			problems.Addf(fmt.Sprintf("%s[%d]", field, i), "%w", err)
		} else {
			parsed = append(parsed, value)
		}
	}
	return parsed
}

// Strings returns the String of each value.
func Strings[T fmt.Stringer](values []T) []string {
	var texts []string
	for _, v := range values {
		texts = append(texts, v.String())
	}
	return texts
}

// BrokerField is the path of the broker in a request, for errors.
const BrokerField = "spec.broker.upstream"

// BrokerSocket returns the path of the broker's upstream, if that is a Unix socket.
func (s *Spec) BrokerSocket() (string, bool) { return strings.CutPrefix(s.Broker, "unix:") }

func (s *Spec) normalizeBroker(problems *errdefs.Problems) {
	if s.Broker == "" {
		return
	}
	if socket, ok := s.BrokerSocket(); ok {
		cleanPath(problems, BrokerField, &socket)
		s.Broker = "unix:" + socket
		return
	}
	host, portText, splitErr := net.SplitHostPort(s.Broker)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if splitErr != nil || portErr != nil || port == 0 {
		// The value is not quoted, since a URL given here may hold a key.
		problems.Addf(BrokerField, "write it as unix:PATH or HOST:PORT")
		return
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		host = addr.String()
	} else if host, err = policy.ParseName(host); err != nil {
		problems.Addf(BrokerField, "%w", err)
	}
	s.Broker = net.JoinHostPort(host, strconv.FormatUint(port, 10))
}
