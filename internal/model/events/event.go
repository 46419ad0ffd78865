// Package events keeps each sandbox's bounded, ordered record of what
// happened. It runs in the supervisor and makes no privileged call. Recording
// never waits for a reader.
package events

import (
	"time"

	"github.com/cordon/cordon/internal/model/advice"
)

// Type says what happened, spelt as in the API's EventType.
type Type string

// The API's EventType says what each one means.
const (
	Launched       Type = "LAUNCHED"
	Ended          Type = "ENDED"
	Paused         Type = "PAUSED"
	Resumed        Type = "RESUMED"
	CommandStarted Type = "COMMAND_STARTED"
	CommandEnded   Type = "COMMAND_ENDED"
	Lookup         Type = "LOOKUP"
	Connected      Type = "CONNECTED"
	Refused        Type = "REFUSED"
	UpstreamFailed Type = "UPSTREAM_FAILED"
	BrokerFailed   Type = "BROKER_FAILED"
	GatewayDied    Type = "GATEWAY_DIED"
	PolicyChanged  Type = "POLICY_CHANGED"
	Asked          Type = "ASKED"
	Answered       Type = "ANSWERED"
	RouteUsed      Type = "ROUTE_USED"
	RouteChanged   Type = "ROUTE_CHANGED"
	Gap            Type = "GAP"
	Adopted        Type = "ADOPTED"
	Stopped        Type = "STOPPED"
	Started        Type = "STARTED"
)

// Reason says why, spelt as in the API's EventReason.
type Reason string

// The API's EventReason says what each one means.
const (
	NotAllowed          Reason = "NOT_ALLOWED"
	DenyRule            Reason = "DENY_RULE"
	OperatorDenied      Reason = "OPERATOR_DENIED"
	AddressGuard        Reason = "ADDRESS_GUARD"
	NameOnWire          Reason = "NAME_ON_WIRE"
	QuotaReached        Reason = "QUOTA_REACHED"
	LimitReached        Reason = "LIMIT_REACHED"
	RouteForbids        Reason = "ROUTE_FORBIDS"
	BudgetSpent         Reason = "BUDGET_SPENT"
	CertificateRejected Reason = "CERTIFICATE_REJECTED"
	Approved            Reason = "APPROVED"
	Rejected            Reason = "REJECTED"
	NoAnswer            Reason = "NO_ANSWER"
	Granted             Reason = "GRANTED"
	Revoked             Reason = "REVOKED"
	Denied              Reason = "DENIED"
	Expired             Reason = "EXPIRED"
	Reloaded            Reason = "RELOADED"
	TornDown            Reason = "TORN_DOWN"
	ClientGone          Reason = "CLIENT_GONE"
	MaxAge              Reason = "MAX_AGE"
	EndTime             Reason = "END_TIME"
	Idle                Reason = "IDLE"
	InitDied            Reason = "INIT_DIED"
	LaunchFailed        Reason = "LAUNCH_FAILED"
	Shutdown            Reason = "SHUTDOWN"
	StopAsked           Reason = "STOP_ASKED"
	NotAdopted          Reason = "NOT_ADOPTED"
)

// Event is one entry of a Log, which sets Sequence and Time and escapes the text.
type Event struct {
	Sequence uint64
	Time     time.Time
	Type     Type
	Reason   Reason
	// Host is a name or a literal address.
	Host string
	// Port is 0 for a lookup.
	Port uint16
	// Protocol is "tcp", "udp", or "" for a lookup.
	Protocol string
	// Address is the real address behind Host, where one was resolved.
	Address string
	// Rule is the rule that decided, if any.
	Rule string
	// Message is a sentence for people.
	Message string
	Advice  []advice.Advice `json:",omitempty"`
	// SuggestedRule is the allow rule that would lift a refusal, if any would.
	SuggestedRule string
	// SuggestedPrivate is the private range whose grant would lift a refusal.
	SuggestedPrivate string
	CommandID        string
	// Route names the route that it is about, and RouteTokens is that route's total.
	Route       string `json:",omitempty"`
	RouteTokens uint64 `json:",omitempty"`
	// Method and Path are those of the request that it is about, and Status that of the reply.
	Method string `json:",omitempty"`
	Path   string `json:",omitempty"`
	Status uint16 `json:",omitempty"`
	// Count is how many occurrences the event stands for. Record reads 0 as 1.
	Count uint64
}

// Addf appends to the event's message, and takes on the advice of the arguments for %w.
func (e *Event) Addf(format string, args ...any) {
	m := advice.Sprintf(format, args...)
	e.Message, e.Advice = e.Message+m.Text, append(e.Advice, m.Advice...)
}
