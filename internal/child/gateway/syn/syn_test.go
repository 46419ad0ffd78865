package syn

import "testing"

func TestASYNThatIsReadAfterItsConnectionIsNoNewAttempt(t *testing.T) {
	var table Table
	first, next := segment{header: make([]byte, tcpHeaderSize)}, segment{header: make([]byte, tcpHeaderSize)}
	next.header[offsetSequence] = 1
	a, _, _ := table.note(nil, first, false)
	a.accepting = true
	if _, isNew, lost := table.note(nil, first, false); isNew || !lost {
		t.Errorf("before the connection: new %v, lost %v", isNew, lost)
	}
	if !table.Claim(nil, first.Ends) || table.Claim(nil, first.Ends) {
		t.Error("the attempt must take exactly one connection")
	}
	if _, isNew, lost := table.note(nil, first, false); isNew || lost {
		t.Errorf("after the connection: new %v, lost %v", isNew, lost)
	}
	if _, isNew, _ := table.note(nil, next, false); !isNew {
		t.Error("another connection from the same port is not new")
	}
}
