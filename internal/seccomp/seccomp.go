// Package seccomp holds the system-call policies of a sandbox and assembles
// them into classic BPF. It needs no privilege: the supervisor
// assembles each filter once, and the process it confines installs it.
//
// A refusal is an errno, chosen so that libraries take their fallback: ENOSYS
// for a call that the policy does not know or cannot inspect, EPERM for one it
// forbids, and for a socket what a kernel built without it would say. Only a
// call in another architecture's convention, such as i386, kills the process:
// such a program could not even exit.
package seccomp

// A Program is an assembled filter for the native architecture: an array of
// struct sock_filter, 8 bytes to an instruction.
type Program []byte

// Init returns the filter that a sandbox's PID 1 installs on all its threads
// and that every command inherits. It is the workload's policy except that it
// allows clone3, which init needs to start a command inside a cgroup, and a chmod
// that is marked as approved. So untrusted code must also be under [Command].
func Init() (Program, error) { return initPolicy().assemble() }

// Command returns the filter that is stacked on [Init] between fork and exec.
// It takes away the calls that only init may make, and confines nothing by itself.
func Command() (Program, error) { return commandPolicy().assemble() }

// Gateway returns the filter that the gateway installs on all its threads, as
// the last step of giving up its privileges. It suits a Go program that relays
// between sockets and reads files, alone in its pid namespace.
func Gateway() (Program, error) { return gatewayPolicy().assemble() }
