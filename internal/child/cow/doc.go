// Package cow keeps what a sandbox writes to a copy-on-write workspace, compares
// it with the host's files, and applies it to them.
//
// The supervisor, as root, makes a [Set], mounts its overlay and reads its record.
// It never looks inside a layer or a workspace. Helpers do: re-executed processes
// that run as the workload's user and answer in bounded, typed messages.
package cow
