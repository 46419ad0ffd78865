package gateway

import "github.com/cordon/cordon/internal/model/policy"

// Proxy has moved.
type Proxy = policy.Proxy

// Localhost has moved.
const Localhost = policy.Localhost

// These have moved.
var (
	TargetOf = policy.TargetOf
	Denied   = policy.Decision.Denied
)
