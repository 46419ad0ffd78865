package escape

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Private modes, which CSI ? h sets and CSI ? l resets.
const (
	originMode, autoWrap, showCursor, bracketedPaste, synchronized = 6, 7, 25, 2004, 2026
	// maxKittyDepth bounds a stack of the kitty keyboard protocol. Terminals keep no more.
	maxKittyDepth = 16
)

// isKeptMode reports whether a private mode is one that a program changes for as long as it runs.
// They are about keys, the cursor, wrapping, the mouse, focus, pastes, and the terminal's reports.
func isKeptMode(mode int) bool {
	return slices.Contains([]int{
		1, 5, originMode, autoWrap, 9, 12, showCursor, 66, 1000, 1002, 1003, 1004, 1005, 1006, 1007, 1015, 1016,
		bracketedPaste, synchronized, 2027, 2031, 2048,
	}, mode)
}

func isSetByDefault(mode int) bool { return mode == autoWrap || mode == showCursor }

// A setting is a pair of sequences: one that a program has sent, and one that undoes it.
type setting struct{ set, undo string }

// modes is how a program has changed a terminal from its defaults.
type modes struct {
	// flipped are the private modes that are not at their default, in the order of their change.
	flipped []int
	// settings has the other changes, by a name for what each sets.
	settings map[string]setting
	// margins is the sequence that set the scrolling region, or "".
	margins string
}

func (m *modes) setPrivate(mode int, on bool) {
	m.flipped = slices.DeleteFunc(m.flipped, func(other int) bool { return other == mode })
	if isKeptMode(mode) && on != isSetByDefault(mode) {
		m.flipped = append(m.flipped, mode)
	}
}

// note records a setting, or with isDefault forgets it.
func (m *modes) note(name string, isDefault bool, s setting) {
	if m.settings == nil {
		m.settings = map[string]setting{}
	}
	if m.settings[name] = s; isDefault {
		delete(m.settings, name)
	}
}

// write writes the sequences that set the modes, or that undo them. It leaves out the margins and
// the origin mode, which move the cursor.
func (m *modes) write(b *strings.Builder, undo bool) {
	for _, mode := range m.flipped {
		switch {
		case mode == originMode, mode == synchronized && !undo:
		case isSetByDefault(mode) == undo:
			fmt.Fprintf(b, "\x1b[?%dh", mode)
		default:
			fmt.Fprintf(b, "\x1b[?%dl", mode)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(m.settings)) {
		if undo {
			b.WriteString(m.settings[name].undo)
		} else {
			b.WriteString(m.settings[name].set)
		}
	}
}

// kittyStack is one screen's state in the kitty keyboard protocol.
type kittyStack struct {
	// base is the flags in force when nothing is pushed.
	base   int
	pushed []int
}

func (k *kittyStack) apply(c control) {
	const add, remove = 2, 3
	top, flags := &k.base, c.number(0, 0, 0)
	if len(k.pushed) > 0 {
		top = &k.pushed[len(k.pushed)-1]
	}
	switch how := c.number(1, 0, 1); {
	case c.name == ">u":
		k.pushed = append(k.pushed[max(len(k.pushed)+1-maxKittyDepth, 0):], flags)
	case c.name == "<u":
		k.pushed = k.pushed[:max(len(k.pushed)-c.number(0, 0, 1), 0)]
	case how == add:
		*top |= flags
	case how == remove:
		*top &^= flags
	default:
		*top = flags
	}
}

func (k *kittyStack) set(b *strings.Builder) {
	if k.base != 0 {
		fmt.Fprintf(b, "\x1b[=%d;1u", k.base)
	}
	for _, flags := range k.pushed {
		fmt.Fprintf(b, "\x1b[>%du", flags)
	}
}

func (k *kittyStack) undo(b *strings.Builder) {
	if len(k.pushed) > 0 {
		fmt.Fprintf(b, "\x1b[<%du", len(k.pushed))
	}
	if k.base != 0 {
		b.WriteString("\x1b[=0;1u")
	}
}
