package changes

import (
	"path"
	"strings"

	"github.com/cordon/cordon/internal/model/obeyed"
)

// Flags that do not come from a file's name.
const (
	flagExecutable = "executable"
	flagLinkOut    = "link-out"
)

// flagsOf returns the reasons why the host might execute or obey what the sandbox has left
// at name. A deletion is flagged too, since it may remove a safeguard.
func (h *helper) flagsOf(name string, n node) []string {
	var flags []string
	if n.isFile() && n.Mode&0o111 != 0 {
		flags = append(flags, flagExecutable)
	}
	elements := name
	if n.isLink() {
		if mayLeave(name, n.target) {
			flags = append(flags, flagLinkOut)
		}
		// Match the target's names too, since a write through the link would change the target.
		elements += "/" + n.target
	}
	flags = append(flags, h.obeyed.Flags(elements)...)
	if len(flags) == 0 && h.isHeld() && !n.isDir() {
		// The name matches no pattern, so the guard held the file because of a link, a git setting or the spec.
		return []string{obeyed.CustomFlag}
	}
	return flags
}

// mayLeave reports whether a link at name can lead out of the workspace. A ".."
// after a name can, since that name may be a link itself.
func mayLeave(name, target string) bool {
	depth := strings.Count(name, "/")
	for element := range strings.SplitSeq(target, "/") {
		switch element {
		case "", ".":
		case "..":
			if depth--; depth < 0 {
				return true
			}
		default:
			depth = 0
		}
	}
	return path.IsAbs(target)
}
