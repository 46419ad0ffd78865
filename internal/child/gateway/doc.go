// Package gateway is the process that stands between one sandbox and the network. It
// answers DNS, and relays TCP, UDP and the broker's connections.
//
// It parses whatever the workload sends, so it starts as root only to confine itself:
// before it reads a packet it has an empty root, the workload's user, no capabilities
// and a seccomp filter. Its sockets into the sandbox arrive ready. The supervisor can
// give all of its state to a new gateway. While there is no supervisor, the gateway
// enforces the last policy that it was given.
//
// Importing the package registers the role. The supervisor's side is package egress,
// and package gatewaymsg has all that passes between the two.
package gateway
