package rootfs

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// mountEtc lays generated files over the host's /etc. Binding each over its
// namesake would not last: such a mount falls off when the host renames a new
// file into place. An overlay also cuts off any socket beneath it.
func mountEtc(plan Plan) error {
	const etc = stage + "/etc"
	for name, text := range etcFiles(plan) {
		if err := os.WriteFile(etc+"/"+name, []byte(text), 0o644); err != nil {
			return err
		}
	}
	const flags = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV
	if err := unix.Mount("overlay", etc, "overlay", flags, "lowerdir="+etc+":/etc"); err != nil {
		return fmt.Errorf("overlayfs: %w", err)
	}
	return nil
}

func etcFiles(plan Plan) map[string]string {
	const nobody = 65534
	a := plan.Account
	// Lookups take the first match, so the workload's own entries lead.
	passwd := fmt.Sprintf("%s:x:%d:%d::%s:/bin/sh\nroot:x:0:0::/root:/bin/sh\n", a.Name, a.UID, a.Groups[0].GID, a.Home)
	if a.UID != nobody {
		passwd += "nobody:x:65534:65534::/nonexistent:/bin/false\n"
	}
	var group strings.Builder
	seen := map[int]bool{}
	for _, g := range a.Groups {
		fmt.Fprintf(&group, "%s:x:%d:%s\n", g.Name, g.GID, a.Name)
		seen[g.GID] = true
	}
	for _, g := range []Group{{"root", 0}, {"nogroup", nobody}} {
		if !seen[g.GID] {
			fmt.Fprintf(&group, "%s:x:%d:\n", g.Name, g.GID)
		}
	}
	return map[string]string{
		"passwd":        passwd,
		"group":         group.String(),
		"hostname":      plan.Hostname + "\n",
		"hosts":         "127.0.0.1 localhost " + plan.Hostname + "\n::1 localhost ip6-localhost\n",
		"resolv.conf":   "nameserver " + plan.Resolver + "\n",
		"nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n",
		// A caller in the shadow group could read the host's.
		"shadow": "", "shadow-": "", "gshadow": "", "gshadow-": "",
	}
}
