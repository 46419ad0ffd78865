package rootfs

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/passwd"
	"github.com/cordon/cordon/internal/model/rootplan"
)

const logDir = "/var/log"

// makeServiceDirs gives each of the host's services an empty, private directory in /var/log and in /run.
// Their scripts, such as pg_virtualenv, count on the package having made those, and only root could.
// A service is known by a directory in the host's /var/log that belongs to a system user or to its group.
func makeServiceDirs(plan rootplan.Plan, system passwd.Accounts) error {
	if plan.Image != nil || plan.Full {
		return nil
	}
	logs, _ := os.ReadDir(logDir) // A host need not have it.
	for _, entry := range logs {
		var stat unix.Stat_t
		if !entry.IsDir() || unix.Lstat(logDir+"/"+entry.Name(), &stat) != nil {
			continue
		}
		if !slices.ContainsFunc(system.Users, func(u passwd.User) bool { return u.UID != 0 && (u.UID == stat.Uid || u.GID != 0 && u.GID == stat.Gid) }) {
			continue
		}
		if err := os.MkdirAll(stage+logDir, 0o755); err != nil {
			return err
		}
		for _, parent := range []string{logDir, "/run"} {
			if err := os.Mkdir(stage+parent+"/"+entry.Name(), sharedMode); err != nil && !os.IsExist(err) {
				return err
			}
		}
	}
	return nil
}
