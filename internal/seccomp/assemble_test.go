package seccomp

import (
	"encoding/binary"
	"math"
	"slices"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// numberLimit is well above the highest call of any kernel, x32's included.
const numberLimit = 1024

type args [6]uint64

// A call is struct seccomp_data as 32-bit words.
type call [16]uint32

func nativeCall(nr uint32, a args) call {
	c := call{nr, nativeArch}
	for i, v := range a {
		c[4+2*i], c[5+2*i] = uint32(v), uint32(v>>32)
	}
	return c
}

// fataler is what testing.T and rapid.T share.
type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func disassemble(t fataler, build func() (Program, error)) []bpf.Instruction {
	t.Helper()
	prog, err := build()
	if err != nil {
		t.Fatalf("assemble: %v", err)
	}
	var code []bpf.Instruction
	for b := range slices.Chunk(prog, unix.SizeofSockFilter) {
		raw := bpf.RawInstruction{Op: binary.NativeEndian.Uint16(b), Jt: b[2], Jf: b[3], K: binary.NativeEndian.Uint32(b[4:])}
		code = append(code, raw.Disassemble())
	}
	return code
}

// simulate returns a function that runs filters in a VM and ranks their answers
// as the kernel does: the lowest signed action wins, and the later of equals.
func simulate(t fataler, builds ...func() (Program, error)) func(call) action {
	t.Helper()
	var vms []*bpf.VM
	for _, build := range builds {
		vm, err := bpf.NewVM(disassemble(t, build))
		if err != nil {
			t.Fatalf("load: %v", err)
		}
		vms = append(vms, vm)
	}
	rank := func(a action) int32 { return int32(a & unix.SECCOMP_RET_ACTION_FULL) }
	return func(c call) action {
		// The VM loads words in network order, the kernel in native order.
		var data []byte
		for _, word := range c {
			data = binary.BigEndian.AppendUint32(data, word)
		}
		verdict := allow
		for _, vm := range vms {
			got, err := vm.Run(data)
			if err != nil {
				t.Fatalf("run: %v", err)
			}
			if rank(action(got)) <= rank(verdict) {
				verdict = action(got)
			}
		}
		return verdict
	}
}

// interpret is what a policy means. It also returns the index of the deciding
// rule, or -1.
func interpret(p policy, c call) (action, int) {
	fails := func(cond condition) bool {
		return slices.Contains(cond.values, c[cond.offset/4]&cond.mask) == cond.negated
	}
	for i, r := range p.rules {
		if slices.Contains(r.calls, c[0]) && !slices.ContainsFunc(r.when, fails) {
			return r.then, i
		}
	}
	return p.otherwise, -1
}

// edgeCalls returns every combination of the values that the rules for nr look
// for in each word, their neighbours, and each single bit.
func edgeCalls(p policy, nr uint32) []call {
	edges := map[uint32][]uint32{}
	for _, r := range p.rules {
		if !slices.Contains(r.calls, nr) {
			continue
		}
		for _, c := range r.when {
			values := append(edges[c.offset], 0, math.MaxUint32, c.mask, ^c.mask)
			for _, v := range c.values {
				values = append(values, v-1, v, v+1, v|^c.mask)
			}
			for bit := range 32 {
				values = append(values, 1<<bit)
			}
			slices.Sort(values)
			edges[c.offset] = slices.Compact(values)
		}
	}
	const ones = math.MaxUint64
	all := []call{nativeCall(nr, args{}), nativeCall(nr, args{ones, ones, ones, ones, ones, ones})}
	for offset, values := range edges {
		var product []call
		for _, c := range all {
			for _, v := range values {
				c[offset/4] = v
				product = append(product, c)
			}
		}
		all = product
	}
	return all
}

func policies() map[string]policy {
	return map[string]policy{"init": initPolicy(), "command": commandPolicy(), "gateway": gatewayPolicy()}
}

func TestFiltersMeanWhatTheirPoliciesSay(t *testing.T) {
	for name, p := range policies() {
		t.Run(name, func(t *testing.T) {
			run := simulate(t, p.assemble)
			type use struct {
				rule int
				nr   uint32
			}
			used := map[use]bool{}
			for nr := range uint32(numberLimit) {
				for _, c := range edgeCalls(p, nr) {
					want, rule := interpret(p, c)
					if got := run(c); got != want {
						t.Fatalf("call %#x: got %#x, want %#x", c, got, want)
					}
					used[use{rule, nr}] = true
				}
			}
			// This catches a call listed as ordinary that also has conditions.
			for i, r := range p.rules {
				for _, nr := range r.calls {
					if !used[use{i, nr}] {
						t.Errorf("rule %d never decides call %d: an earlier rule hides it", i, nr)
					}
				}
			}
		})
	}
}

// The policies drawn here are large enough to need long jumps.
func TestAnyPolicyAssemblesToItsMeaning(t *testing.T) {
	small := rapid.Uint32Range(0, 3)
	conditions := rapid.Custom(func(t *rapid.T) condition {
		o := arg(small.Draw(t, "arg")).masked(rapid.SampledFrom([]uint32{1, 2, math.MaxUint32}).Draw(t, "mask"))
		return condition{o, rapid.SliceOfN(small, 0, 3).Draw(t, "values"), rapid.Bool().Draw(t, "negated")}
	})
	rules := rapid.Custom(func(t *rapid.T) rule {
		return rule{
			rapid.SliceOfN(rapid.Uint32Range(0, 200), 0, 3).Draw(t, "calls"),
			rapid.SliceOfN(conditions, 0, 2).Draw(t, "when"),
			fail(unix.Errno(small.Draw(t, "errno"))),
		}
	})
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.SampledFrom([]int{0, 5, 40, 100}).Draw(t, "size")
		p := policy{rapid.SliceOfN(rules, n, n).Draw(t, "rules"), allow}
		run := simulate(t, p.assemble)
		for range 4 {
			var a args
			for i := range 4 {
				a[i] = uint64(small.Draw(t, "value"))
			}
			for nr := range uint32(202) {
				c := nativeCall(nr, a)
				if want, _ := interpret(p, c); run(c) != want {
					t.Fatalf("call %#x: got %#x, want %#x", c, run(c), want)
				}
			}
		}
	})
}

func TestPolicyTooLargeForTheKernelIsAnError(t *testing.T) {
	var alternate calls
	for nr := range uint32(unix.BPF_MAXINSNS) {
		alternate = append(alternate, 2*nr)
	}
	if _, err := (policy{[]rule{{calls: alternate, then: allow}}, kill}).assemble(); err == nil {
		t.Error("assembled a filter that no kernel would take")
	}
}

func TestFiltersStaySmall(t *testing.T) {
	for name, limit := range map[string]int{"init": 200, "command": 28, "gateway": 150} {
		if n := len(disassemble(t, policies()[name].assemble)); n > limit {
			t.Errorf("%s has %d instructions, want at most %d", name, n, limit)
		}
	}
}

// This follows seccomp_is_const_allow, which gives up at a load of anything but
// the number or the architecture.
func TestKernelCanCacheOrdinaryCalls(t *testing.T) {
	// A command's filter reads the flags of seccomp.
	commands := slices.DeleteFunc(ordinaryCalls(), func(nr uint32) bool { return nr == unix.SYS_SECCOMP })
	for name, nrs := range map[string]calls{"init": ordinaryCalls(), "command": commands, "gateway": gatewayCalls()} {
		code := disassemble(t, policies()[name].assemble)
		for i, ins := range code {
			if load, ok := ins.(bpf.LoadAbsolute); ok && load.Off > offsetArch {
				code[i] = bpf.RetConstant{Val: uint32(kill)}
			}
		}
		vm, err := bpf.NewVM(code)
		if err != nil {
			t.Fatal(err)
		}
		for _, nr := range nrs {
			data := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, nr), nativeArch)
			if got, err := vm.Run(data); err != nil || action(got) != allow {
				t.Errorf("%s: call %d is not allowed on its number alone: %#x, %v", name, nr, got, err)
			}
		}
	}
}

func BenchmarkAssemble(b *testing.B) {
	for b.Loop() {
		if _, err := Init(); err != nil {
			b.Fatal(err)
		}
	}
}
