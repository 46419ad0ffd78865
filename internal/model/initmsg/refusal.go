package initmsg

// A Refusal is something that the sandbox's network has refused, for init to tell the
// process that asked for it.
type Refusal struct {
	Socket Socket
	// Sandbox is the sandbox's id, and Reason the message of the refusal's event.
	Sandbox, Reason string
	// Rule and Private are the allow rule and the private range that would lift the refusal,
	// and Hint is the spec's text on how to get them. Each may be empty.
	Rule, Private, Hint string
}

// A Socket identifies a socket of the workload's by its ports.
type Socket struct {
	UDP                   bool
	LocalPort, RemotePort uint16
}

// Request returns the RequestTell for r.
func (r Refusal) Request() Request {
	number := uint64(r.Socket.LocalPort)<<16 | uint64(r.Socket.RemotePort)
	if r.Socket.UDP {
		number |= 1 << 32
	}
	return Request{Kind: RequestTell, Number: number, Program: Program{Env: []string{r.Sandbox, r.Reason, r.Rule, r.Private, r.Hint}}}
}

// Refusal returns the refusal in a RequestTell.
func (r *Request) Refusal() Refusal {
	var texts [5]string
	copy(texts[:], r.Program.Env)
	socket := Socket{UDP: r.Number>>32 != 0, LocalPort: uint16(r.Number >> 16 & 0xffff), RemotePort: uint16(r.Number & 0xffff)}
	return Refusal{Socket: socket, Sandbox: texts[0], Reason: texts[1], Rule: texts[2], Private: texts[3], Hint: texts[4]}
}
