package refusal

import "golang.org/x/sys/unix"

// archCalls are the older forms, which only amd64 has.
func archCalls() List {
	return List{
		{unix.SYS_CHMOD, "chmod", []Bits{{1, SetID}}, setIDs},
		{unix.SYS_CREAT, "creat", []Bits{{1, SetID}}, setIDs},
		{unix.SYS_MKNOD, "mknod", []Bits{{1, SetID}}, setIDs},
		{unix.SYS_OPEN, "open", []Bits{{1, creates}, {2, SetID}}, setIDs},
	}
}
