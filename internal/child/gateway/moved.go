package gateway

import (
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

// Proxy has moved.
type Proxy = policy.Proxy

// Localhost has moved.
const Localhost = policy.Localhost

// These have moved to gatewaymsg.
const (
	MaxConnections  = gatewaymsg.MaxConnections
	MaxRequestBytes = gatewaymsg.MaxRequestBytes
)

// These have moved.
var (
	TargetOf = policy.TargetOf
	Denied   = policy.Decision.Denied
)
