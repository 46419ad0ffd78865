// Package guestmsg has the messages between the supervisor and a gVisor sandbox's two processes: the
// guest, which is PID 1 inside, and the bridge, which holds the other end of the guest's stream. It is pure.
//
// The supervisor sends the bridge a BridgeSetup, and then Requests. A request that has an answer comes with
// a socket for its Reports, so no report can be taken for another request's. The bridge passes
// requests on with channels in place of their descriptors.
package guestmsg

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

const (
	// Role is the guest's argv[0].
	Role = "cordon-guest"
	// BridgeRole is the bridge's.
	BridgeRole = "cordon-bridge"
	// Binary is where the sandbox must show the supervisor's executable.
	Binary = rootplan.RunDir + "/bin/" + Role
	// Dir must be a tmpfs of gVisor's own.
	Dir = rootplan.RunDir

	// Version names these messages and the stream's frames. A bridge outlives the release that started it.
	Version = 2
	// MaxReportBytes bounds a Report in JSON.
	MaxReportBytes = 1 << 20
	// MaxDatagram bounds a relayed datagram.
	MaxDatagram = 16 << 10
)

// Env returns the guest's environment.
func Env() []string {
	return []string{"PATH=" + rootplan.RunDir + "/bin", "CORDON_CHILD=1", "GOMAXPROCS=2", "GOGC=50", "GODEBUG=containermaxprocs=0,asyncpreemptoff=1"}
}

// BridgeSetup is the bridge's first message.
type BridgeSetup struct {
	User   account.User
	Filter []byte
	// Stream is the SOCK_SEQPACKET socket whose other end is the guest's stdin.
	Stream descriptor.FD
}

// Setup is what the guest needs to run commands. One that was restored from a checkpoint keeps its Root, User and Capabilities.
type Setup struct {
	// Root is the plan that the sandbox was built from.
	Root rootplan.Plan
	// Mounts are what the guest adds to that root.
	Mounts []runscmsg.Mount
	// User is the workload, with the ids that it has inside.
	User account.User
	// Capabilities are those of a command that is root.
	Capabilities uint64
	// Pids and MemoryBytes are the sandbox's limits, or 0.
	Pids, MemoryBytes uint64
	// CPUs is the number of processors that commands are to see, or 0 for all.
	CPUs     int
	Hostname string
	Listen   []Listener
}

// A Listener is an address on the guest's loopback that leads to the same one on the bridge's.
type Listener struct {
	// IPv6 stands for ::1. Otherwise the address is 127.0.0.Host.
	IPv6 bool  `json:",omitempty"`
	Host uint8 `json:",omitempty"`
	Port uint16
	UDP  bool `json:",omitempty"`
	// Path, unless empty, is a Unix socket of the workload's on which the guest listens instead.
	Path string `json:",omitempty"`
}

// Sockaddr returns the listener's address family and address on a loopback.
func (l Listener) Sockaddr() (family int, _ unix.Sockaddr) {
	if l.IPv6 {
		return unix.AF_INET6, &unix.SockaddrInet6{Addr: [16]byte{15: 1}, Port: int(l.Port)}
	}
	return unix.AF_INET, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, l.Host}, Port: int(l.Port)}
}

// Op is what a Request asks for.
type Op string

// These concern the command ID, whose reports are Failed, or Started and then Exited.
const (
	// Start runs Program on Streams. A terminal has two: its input and its output. Pipes have no
	// third if stderr goes to stdout.
	Start Op = "start"
	// Resume connects a command of a restored guest to new Streams. Its output goes on from Offsets.
	Resume Op = "resume"
	// Recall has the bridge repeat its reports to a new supervisor, or report Unknown.
	Recall Op = "recall"
	// Signal signals the process group, and Kill kills the whole tree.
	Signal Op = "signal"
	Kill   Op = "kill"
	// Forget says that the result is stored.
	Forget Op = "forget"
	// Retain forgets all commands but IDs, and kills those of them that still run.
	Retain Op = "retain"
)

// These are calls, which the guest answers with Done.
const (
	// Prepare does ahead what the first Configure would.
	Prepare Op = "prepare"
	// Configure applies Setup.
	Configure Op = "configure"
	// Resize sets the terminal of the command ID to Size.
	Resize Op = "resize"
	// Count has one of Numbers: the commands' processes and threads.
	Count Op = "count"
	// Survey comes before a checkpoint. It lists the host's Files that processes have mapped, and may have OwnNetwork among its Numbers.
	Survey Op = "mapped"
	// Claim is Retain in a restored guest. Its Numbers are pairs: a command, and how much input that has had.
	Claim Op = "claim"
	// Listen replaces Setup.Listen. Its Numbers are the ports that the workload has taken.
	Listen Op = "listen"
	// Terminate asks every process to exit, and is done when they have.
	Terminate Op = "terminate"
	// Dial connects Streams[0] to Port. Broken may follow Done.
	Dial Op = "dial"
	// Helper runs the supervisor's binary in Role, with Streams[0] as its connection and Streams[1] as its stdin.
	Helper Op = "helper"
	// Tell writes a Refusal to the stderr of the process that was refused.
	Tell Op = "tell"
)

// OwnNetwork says that the workload has set up a network which a checkpoint would not hold.
const OwnNetwork = 1

// The bridge answers Accepted and Datagram with these.
const (
	// Relay connects the connection ID to Channels[0], or resets it if there is none.
	Relay Op = "relay"
	// Answer sends Data, if any, to the sender of the datagram ID.
	Answer Op = "answer"
)

// Request is a message to the bridge, or from the bridge to the guest.
type Request struct {
	Op Op
	ID uint64 `json:",omitempty"`
	// Reply is the socket for the reports. To the guest, Call numbers a call instead.
	Reply descriptor.FD `json:",omitempty"`
	Call  uint64        `json:",omitempty"`
	// Streams are non-blocking. To the guest, Channels take their place.
	Streams  [3]descriptor.FD `json:",omitzero"`
	Channels [3]uint64        `json:",omitzero"`

	Setup   *Setup          `json:",omitempty"`
	Program initmsg.Program `json:",omitzero"`
	Size    unix.Winsize    `json:",omitzero"`
	Offsets [2]uint64       `json:",omitzero"`
	Signal  unix.Signal     `json:",omitempty"`
	IDs     []uint64        `json:",omitempty"`
	Listen  []Listener      `json:",omitempty"`
	Port    uint16          `json:",omitempty"`
	Role    string          `json:",omitempty"`
	Refusal initmsg.Refusal `json:",omitzero"`
	Data    []byte          `json:",omitempty"`
}

// Kind is what a Report says.
type Kind string

// The kinds of report.
const (
	// Started has the pid as its Number.
	Started Kind = "started"
	// Failed has an exit code as its Number, and the reason as its Text.
	Failed Kind = "failed"
	// Overdue comes from the bridge, when it has the command killed at its deadline.
	Overdue Kind = "overdue"
	// Exited has the wait status as its Number. The bridge sets At, and passes it on after the command's last output.
	Exited  Kind = "exited"
	Unknown Kind = "unknown"
	// Done ends the call ID. Text says why it failed.
	Done Kind = "done"
	// Broken comes from the bridge, before it closes a connection that did not end in order.
	Broken Kind = "broken"
	// Accepted and Datagram go no further than the bridge. They ask it to reach Listener for the
	// connection or datagram ID, which came from the port Number.
	Accepted Kind = "accepted"
	Datagram Kind = "datagram"
)

// Report is a message from the guest or the bridge. Nothing in it is to be trusted.
type Report struct {
	Kind     Kind
	ID       uint64          `json:",omitempty"`
	Number   uint64          `json:",omitempty"`
	Text     string          `json:",omitempty"`
	At       initmsg.Instant `json:",omitempty"`
	Usage    Usage           `json:",omitzero"`
	Listener Listener        `json:",omitzero"`
	Data     []byte          `json:",omitempty"`
	Numbers  []uint64        `json:",omitempty"`
	Files    []File          `json:",omitempty"`
}

// File is a file as gVisor has last seen it. It is part of a stored format.
type File struct {
	Path string `json:"path"`
	Size int64  `json:"size"`
	// Modified is in Unix nanoseconds.
	Modified int64 `json:"modified"`
}

// Usage is what a command has used, by gVisor's count.
type Usage struct {
	UserCPU, SystemCPU time.Duration
	PeakMemoryBytes    uint64
	// Pids counts the threads that are left.
	Pids uint64
	// OOMKills counts the processes that the guest killed to stay within Setup.MemoryBytes.
	OOMKills uint64
	// PidLimitHits is not 0 if the sandbox was at Setup.Pids when the command failed.
	PidLimitHits uint64
}

// PortOf returns the port of an IP address, and 0 for any other.
func PortOf(address unix.Sockaddr) uint16 {
	switch a := address.(type) {
	case *unix.SockaddrInet4:
		return uint16(a.Port & 0xffff)
	case *unix.SockaddrInet6:
		return uint16(a.Port & 0xffff)
	}
	return 0
}
