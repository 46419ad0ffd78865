package rootfs

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
)

// mountEtc overlays generated files on the host's /etc. A bind mount over each file would not
// last: the kernel removes it when the host renames a new file into place. An overlay also
// makes any socket in /etc unreachable. written is called just before the overlay is mounted.
func mountEtc(plan rootplan.Plan, written func() error) error {
	if plan.Image != nil {
		return nil
	}
	const etc = stage + "/etc"
	for name, text := range etcFiles(plan) {
		if err := os.WriteFile(etc+"/"+name, []byte(text), 0o644); err != nil {
			return err
		}
	}
	if err := copyCertificates(plan); err != nil {
		return err
	}
	if err := written(); err != nil {
		return err
	}
	const flags = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV
	if err := unix.Mount("overlay", etc, "overlay", flags, "lowerdir="+etc+":/etc"); err != nil {
		return fmt.Errorf("overlayfs: %w", err)
	}
	return nil
}

const nobody = 65534

const rootPasswd = "root:x:0:0::/root:/bin/sh\n"

func etcFiles(plan rootplan.Plan) map[string]string {
	a := plan.Account
	files := accountFiles(a)
	files["passwd"] += rootPasswd
	if a.UID != nobody {
		files["passwd"] += "nobody:x:65534:65534::/nonexistent:/bin/false\n"
	}
	for _, g := range []rootplan.Group{{Name: "root"}, {Name: "nogroup", GID: nobody}} {
		if !slices.Contains(a.GIDs(), g.GID) {
			files["group"] += fmt.Sprintf("%s:x:%d:\n", g.Name, g.GID)
		}
	}
	files["nsswitch.conf"] = "passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n"
	// Show the shadow files empty, since a caller in the shadow group could read the host's.
	for _, name := range []string{"shadow", "shadow-", "gshadow", "gshadow-"} {
		files[name] = ""
	}
	maps.Copy(files, networkFiles(plan))
	return files
}

// accountFiles returns the workload's own passwd and group entries. They go first in those
// files, since lookups take the first match.
func accountFiles(a rootplan.Account) map[string]string {
	var group strings.Builder
	for _, g := range a.Groups {
		fmt.Fprintf(&group, "%s:x:%d:%s\n", g.Name, g.GID, a.Name)
	}
	return map[string]string{
		"passwd": fmt.Sprintf("%s:x:%d:%d::%s:/bin/sh\n", a.Name, a.UID, a.Groups[0].GID, a.Home),
		"group":  group.String(),
	}
}

func networkFiles(plan rootplan.Plan) map[string]string {
	return map[string]string{
		"hostname":    plan.Hostname + "\n",
		"hosts":       "127.0.0.1 localhost " + plan.Hostname + "\n::1 localhost ip6-localhost " + plan.Hostname + "\n",
		"resolv.conf": "nameserver " + plan.Resolver + "\n",
	}
}
