package harness

import "testing"

func TestDirectoryIsRemovedOnlyOnceItsTestsSupervisorsHaveEnded(t *testing.T) {
	var s supervisors
	dir, first, second := t.TempDir(), s.add(t), s.add(t)
	Check(t, s.remove(t, dir))
	if second(); !Exists(dir) {
		t.Error("it went while a supervisor ran")
	}
	if first(); Exists(dir) {
		t.Error("it is left")
	}
}
