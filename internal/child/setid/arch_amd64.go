package setid

import "golang.org/x/sys/unix"

// decodeOlder decodes the legacy calls that amd64 has and arm64 lacks.
func decodeOlder(number int32, a [6]uint64) (r request, ok bool) {
	r = request{dir: unix.AT_FDCWD, address: a[0], mode: mode(a[1])}
	switch number {
	case unix.SYS_CHMOD:
	case unix.SYS_CREAT:
		r.opens, r.flags = true, unix.O_CREAT|unix.O_WRONLY|unix.O_TRUNC
	case unix.SYS_OPEN:
		r.opens, r.flags, r.mode = true, integer(a[1]), mode(a[2])
	default:
		return r, false
	}
	return r, true
}
