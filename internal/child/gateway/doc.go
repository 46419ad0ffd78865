// Package gateway is the process that stands between one sandbox and the
// network. It answers DNS, and relays TCP, UDP and the broker's connections.
//
// It parses whatever the workload sends, so it starts as root only to confine
// itself: before it reads a packet it has an empty root, the workload's user, no
// capabilities and a seccomp filter. Its sockets into the sandbox arrive ready.
// It keeps nothing that the supervisor cannot give to its successor, and
// goes on by the last policy that it was given while there is no supervisor.
//
// Importing the package registers the role. The supervisor's side is package
// egress, and protocol.go is all that passes between the two.
package gateway
