package e2e

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestLaunchSaysWhenARoutesSecretIsInsideAllTheSame(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, flags := routeCaller(s), routeFlags(t, "https://a.test")
	user.Sh("true", append(flags, "--env", "KEY=unused")...).WantCode(0).WantNowhere("supctl:")
	user.Sh("true", append(flags, "--env", "KEY")...).WantCode(0).WantErr("KEY carries the secret of the route api").WantNowhere(routeSecret)

	// Any file of one line in /etc will do.
	const route = "--route=name=api,url=https://a.test,file="
	s.Sh("cat /etc/resolv.conf", route+"/etc/resolv.conf").WantOut("")
	s.Sh("true", route+s.TempDir(harness.File{Name: "key", Content: routeSecret})+"/key").WantCode(0).WantNowhere("supctl:")
}

// It is not parallel, since it changes whom the whole world trusts.
func TestRouteWithNoCAFileTrustsTheHostsAuthorities(t *testing.T) {
	const bundle = "/etc/ssl/certs/ca-certificates.crt"
	s, up := harness.Start(t), routeServe(t, nil)
	if _, err := os.Stat(bundle); err != nil {
		testenv.Unavailable(t, "the host has no certificates; install ca-certificates")
	}
	route := "--route=name=api,env=KEY,url=https://" + up.host
	routeCaller(s).Sh(routeStatus(routeURL), route).WantOut("502")
	harness.Check(t, unix.Mount(up.world.CAFile, bundle, "", unix.MS_BIND, ""))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(bundle, unix.MNT_DETACH)) })
	routeCaller(s).Sh(routeStatus(routeURL), route).WantOut("200")
}
