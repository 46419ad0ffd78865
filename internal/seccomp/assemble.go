package seccomp

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// assemble turns the policy into a check of the architecture, a binary search
// over runs of call numbers that share a result, and the tests of arguments.
//
// The search reads nothing but the architecture and the number. That lets the
// kernel work out at installation which calls are always allowed, and never run
// the filter for them.
func (p policy) assemble() (Program, error) {
	b := builder{returns: map[action]label{}}
	search := b.search(b.spans(p))
	native := b.load(offsetNumber, search)
	b.load(offsetArch, b.jump(bpf.JumpEqual, nativeArch, native, b.ret(kill)))

	if len(b.code) > unix.BPF_MAXINSNS {
		return nil, fmt.Errorf("seccomp: filter has %d instructions; the kernel takes %d", len(b.code), unix.BPF_MAXINSNS)
	}
	slices.Reverse(b.code)
	raw, err := bpf.Assemble(b.code)
	if err != nil {
		return nil, fmt.Errorf("seccomp: %w", err)
	}
	prog := make(Program, 0, len(raw)*unix.SizeofSockFilter)
	for _, ins := range raw {
		prog = binary.NativeEndian.AppendUint16(prog, ins.Op)
		prog = append(prog, ins.Jt, ins.Jf)
		prog = binary.NativeEndian.AppendUint32(prog, ins.K)
	}
	return prog, nil
}

// A builder writes a program from its last instruction to its first. BPF jumps
// only forward, so every target exists before the jump to it is written.
type builder struct {
	code    []bpf.Instruction
	returns map[action]label
}

// A label is an index into builder.code.
type label int

// A span sends the call numbers from first up to the next span's to target.
type span struct {
	first  uint32
	target label
}

// spans writes the code that decides each call, and returns spans that cover
// every 32-bit number. Numbers with the x32 bit are in no rule, so they get
// the result of unknown calls.
func (b *builder) spans(p policy) []span {
	unlisted := b.ret(p.otherwise)
	targets := map[uint32]label{}
	for _, r := range slices.Backward(p.rules) {
		// Calls that go on to the same later rule share this one's code.
		written := map[label]label{}
		for _, nr := range r.calls {
			next, ok := targets[nr]
			if !ok {
				next = unlisted
			}
			if _, ok := written[next]; !ok {
				written[next] = b.rule(r, next)
			}
			targets[nr] = written[next]
		}
	}

	// The target can change only at a listed number or just after one.
	edges := map[uint32]label{0: unlisted}
	for nr := range targets {
		edges[nr+1] = unlisted
	}
	maps.Copy(edges, targets)
	var spans []span
	for _, nr := range slices.Sorted(maps.Keys(edges)) {
		spans = append(spans, span{nr, edges[nr]})
	}
	return slices.CompactFunc(spans, func(a, b span) bool { return a.target == b.target })
}

// search writes a binary search for the call number in the accumulator.
func (b *builder) search(spans []span) label {
	if len(spans) == 1 {
		return spans[0].target
	}
	mid := len(spans) / 2
	above := b.search(spans[mid:])
	below := b.search(spans[:mid])
	return b.jump(bpf.JumpGreaterOrEqual, spans[mid].first, above, below)
}

// rule writes code that returns r's action if its conditions hold, and goes to
// next if not.
func (b *builder) rule(r rule, next label) label {
	start := b.ret(r.then)
	for _, c := range slices.Backward(r.when) {
		start = b.condition(c, start, next)
	}
	return start
}

func (b *builder) condition(c condition, yes, no label) label {
	if c.negated {
		yes, no = no, yes
	}
	if slices.Equal(c.values, []uint32{0}) {
		return b.load(c.offset, b.jump(bpf.JumpBitsSet, c.mask, no, yes))
	}
	start := no
	for _, v := range slices.Backward(c.values) {
		start = b.jump(bpf.JumpEqual, v, yes, start)
	}
	if c.mask != math.MaxUint32 {
		start = b.step(bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: c.mask}, start)
	}
	return b.load(c.offset, start)
}

func (b *builder) ret(a action) label {
	if _, ok := b.returns[a]; !ok {
		b.returns[a] = b.emit(bpf.RetConstant{Val: uint32(a)})
	}
	return b.returns[a]
}

func (b *builder) load(offset uint32, next label) label {
	return b.step(bpf.LoadAbsolute{Off: offset, Size: 4}, next)
}

// step writes an instruction that does not branch, and continues at next.
func (b *builder) step(ins bpf.Instruction, next label) label {
	if next != b.head() {
		b.longJump(next)
	}
	return b.emit(ins)
}

// jump writes a conditional jump. Its offsets are 8 bits wide, so a far target
// is reached through a long jump; one for no also moves yes a step further off.
func (b *builder) jump(test bpf.JumpTest, value uint32, yes, no label) label {
	if b.distance(yes) >= math.MaxUint8 {
		yes = b.longJump(yes)
	}
	if b.distance(no) > math.MaxUint8 {
		no = b.longJump(no)
	}
	return b.emit(bpf.JumpIf{Cond: test, Val: value, SkipTrue: uint8(b.distance(yes)), SkipFalse: uint8(b.distance(no))})
}

func (b *builder) longJump(to label) label {
	return b.emit(bpf.Jump{Skip: uint32(b.distance(to))})
}

// distance is how many instructions the next one written must skip to reach l.
func (b *builder) distance(l label) int { return int(b.head() - l) }

// head is the instruction written last, which runs first.
func (b *builder) head() label { return label(len(b.code) - 1) }

func (b *builder) emit(ins bpf.Instruction) label {
	b.code = append(b.code, ins)
	return b.head()
}
