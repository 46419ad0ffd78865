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

// flagsOf says why the host might execute or obey what the sandbox has left at
// name. A deletion counts too: it may take a safeguard away.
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
		// A write through the link would go there.
		elements += "/" + n.target
	}
	flags = append(flags, h.obeyed.Flags(elements)...)
	if len(flags) == 0 && h.isHeld() && !n.isDir() {
		// A link, a git setting or the spec has made it obeyed.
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
