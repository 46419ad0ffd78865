package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

func TestHostsSystemAccountsExistInsideAndItsPeopleDoNot(t *testing.T) {
	s := certificateHost(t, `
		echo 'database:hash:987:987:Run by Zelda:/var/lib/database:/bin/bash' >>/etc/passwd
		echo 'zelda:x:1987:1987:Zelda:/home/zelda:/bin/bash' >>/etc/passwd
		printf 'database:hash:987:zelda,database\nzelda:x:1987:\n' >>/etc/group
		mount -t tmpfs logs /var/log; mkdir /var/log/db /var/log/zelda; touch /var/log/db/old; chgrp 987 /var/log/db; chown 1987 /var/log/zelda
		cp /etc/passwd /etc/passwd-; cp /etc/group /etc/group-
		for f in subuid subuid- subgid subgid-; do echo zelda:100000:65536 >/etc/$f; done`)
	for _, flags := range [][]string{nil, {"--filesystem", "full"}} {
		box := s.Launch(flags...)
		box.Sh("getent passwd database; getent group database; id -un").WantOut("database:x:987:987::/var/lib/database:/bin/bash\ndatabase:x:987:database\ncordon\n")
		box.Sh("cat /etc/passwd* /etc/group* /etc/sub[ug]id* | grep -ci zelda").WantCode(1).WantOutHas("0\n")
	}
	s.Sh("touch /var/log/db/new /run/db/socket; find /var/log").WantOut("/var/log\n/var/log/db\n/var/log/db/new\n")
}

func TestSystemAccountIsInsideAsSoonAsTheHostHasIt(t *testing.T) {
	users := harness.ReadFile(t, "/etc/passwd")
	world.Cover(t, "/etc/passwd", users)
	s := harness.Start(t)
	s.Sh("id -u database").WantFailure()
	s.Spares()
	// This writes to the cover.
	s.As(harness.Root).Host("sh", "-ec", "mountpoint -q /etc/passwd; echo database:x:987:987::/:/bin/false >>/etc/passwd").OK()
	s.Sh("id -u database").WantOut("987\n")
}
