package sandbox

func (n fakeNetwork) Certify() error { return n.machine.call("network.Certify") }
