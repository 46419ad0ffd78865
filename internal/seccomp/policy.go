package seccomp

import (
	"math"

	"golang.org/x/sys/unix"
)

// A policy decides each call by the first rule that matches it.
type policy struct {
	rules     []rule
	otherwise action
}

// A rule matches one of its calls when all its conditions hold.
type rule struct {
	calls calls
	when  when
	then  action
}

type (
	calls []uint32
	when  []condition
)

// An action is a filter's return value.
type action uint32

const (
	allow action = unix.SECCOMP_RET_ALLOW
	kill  action = unix.SECCOMP_RET_KILL_PROCESS
)

func fail(errno unix.Errno) action { return unix.SECCOMP_RET_ERRNO | action(errno) }

// Offsets in struct seccomp_data.
const (
	offsetNumber = 0
	offsetArch   = 4
	offsetArgs   = 16
)

// An operand is some bits of one 32-bit word of struct seccomp_data.
type operand struct{ offset, mask uint32 }

// arg is the low half of argument n, on a little-endian machine. The kernel
// truncates an int argument to that half, so a filter that compared all 64 bits
// could be passed by setting a high one.
func arg(n uint32) operand { return operand{offsetArgs + 8*n, math.MaxUint32} }

// argHigh is the high half of argument n, for those the kernel reads whole.
func argHigh(n uint32) operand { return operand{offsetArgs + 8*n + 4, math.MaxUint32} }

// A condition holds when its operand is among the values or, if negated, is not.
type condition struct {
	operand
	values  []uint32
	negated bool
}

func (o operand) masked(mask uint32) operand { return operand{o.offset, o.mask & mask} }

func (o operand) is(values ...uint32) condition { return condition{o, values, false} }

func (o operand) isNot(values ...uint32) condition { return condition{o, values, true} }

func (o operand) hasAny(bits uint32) condition { return o.masked(bits).isNot(0) }

func (o operand) hasAll(bits uint32) condition { return o.masked(bits).is(bits) }

func (o operand) hasNone(bits uint32) condition { return o.masked(bits).is(0) }

func (o operand) hasOnly(bits uint32) condition { return o.hasNone(^bits) }
