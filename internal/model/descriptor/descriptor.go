// Package descriptor lets a message name the file descriptors that are sent with it. It is pure.
package descriptor

// FD is a message field that names one of the descriptors sent with the message.
// The zero FD names none. ipc.Files assigns the names and looks them up.
type FD int
