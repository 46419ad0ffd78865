package harden

// Drop is Confine for a process that has its root and has called AllowOOMKill.
func Drop(id Identity, filter []byte) error {
	return Confine(Confinement{User: id, Umask: 0o022, Filter: filter, OOMKillAllowed: true})
}

// DropAndListen is Drop with a Confinement.Listener.
func DropAndListen(id Identity, filter []byte) (listener int, err error) {
	err = Confine(Confinement{User: id, Umask: 0o022, Filter: filter, OOMKillAllowed: true, Listener: &listener})
	return listener, err
}
