// Package account names the users that the supervisor's children run as. It is pure.
package account

// The ids that the supervisor reserves. No caller may have one.
const (
	// InitID is the real uid of a child that its user must not be able to signal.
	InitID = 65520
	// WorkloadID is the uid and gid that stands in for root.
	WorkloadID = 65521
)

// BlockSize is how many ids a workload that is root has.
const BlockSize = 1 << 16

// StoredID is the first of the ids under which files are stored: a sandbox's id N is StoredID + N
// on disk. Systemd sets this block aside for the owners of files in container images.
const StoredID = 0x7FFE0000

// Nobody is the id that the kernel shows for an owner that is not mapped.
const Nobody = 65534

// User is the user that a child becomes.
type User struct {
	UID    int
	GID    int
	Groups []int
	// RealUID, if not zero, becomes the real and saved uid. Processes of UID
	// can then neither signal the child nor change its resource limits.
	RealUID int
}
