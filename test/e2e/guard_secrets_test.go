package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestHiddenFileStaysHiddenWhenTheHostSavesIt(t *testing.T) {
	s := harness.Start(t)
	for _, flags := range [][]string{nil, {"--unguarded"}, {"--workspace", "w:ro"}} {
		g := newGitShell(t, s.Caller, `mkdir -p w/sub/keys w/far; cd w; echo secret | tee sub/token sub/keys/a >plain; ln sub/token far/twin`)
		signals := g.TempDir()
		box := g.launch(append(flags, "--hide", "sub/token", "--hide", "sub/keys", "--mount", "w/sub:/again", "--mount", signals+":/signals")...)
		reader := box.Background("exec", "--", "python3", "-uc", `
import os
print("reading")
while not os.path.exists("/signals/stop"):
    for name in "sub/token", "/workspace/sub/token", "/again/token", "far/twin", "sub/token.tmp", "sub/token~", "sub/keys/a", "/again/keys/a":
        for mode in "r", "r+":
            try: print(open(name, mode).read(), end="")
            except OSError: pass`)
		reader.AwaitOut("reading")
		for n := range 100 {
			token := g.dir + "/w/sub/token"
			harness.WriteFile(t, g.User, token+".tmp", fmt.Sprint("secret ", n))
			if n%2 == 0 {
				harness.Check(t, os.Rename(token, token+"~"))
			}
			harness.Check(t, os.Rename(token+".tmp", token))
		}
		g.host("cd w/sub; rm -r keys; mkdir keys; echo secret >keys/a")
		box.Sh("cat sub/token /again/token plain; ls sub/keys").WantCode(0).WantOut("secret\n")
		harness.WriteFile(t, g.User, signals+"/stop", "")
		reader.Wait().WantCode(0).WantOut("reading\n")
		box.Supctl("inspect").WantOutHas("SANDBOXED")
		box.Teardown()
	}
}

func TestNestedRepositorysTokenIsUnreadable(t *testing.T) {
	s := harness.Start(t)
	const start = `mkdir -p w/$(seq -s/ 20); (cd w; seq -f wide%g 300 | xargs mkdir); deep=w/$(seq -s/ 20)/n
		for r in w/near $deep; do git init -q $r; git -C $r remote add origin $url; git -C $r config http.extraheader "Authorization: Bearer ` + gitToken + `"; done`
	const read = `deep=$(seq -s/ 20)/n; cat $deep/.git/config near/.git/config 2>/dev/null || true; git -C $deep remote -v; git -C near status -s; cp -r near /tmp/copy; grep -r ghp_ . /tmp || true`
	for _, flags := range [][]string{nil, {"--cow"}, {"--unguarded"}, {"--workspace", "w:ro"}} {
		newGitShell(t, s.Caller, start).inside(read, flags...).WantCode(0).WantOutHas("a.test/r (fetch)").WantNowhere(gitToken)
	}

	// The workload's edits reach the host with the token in place, and its own tokens are its to read.
	g := newGitShell(t, s.Caller, start)
	g.inside(`cd near; git config user.name Ann; mv .git/config /tmp/c; cat /tmp/c; cp /tmp/c .git/config; git config user.email a@a.test; cat .git/config
		git init -q ../own; cd ../own; git remote add origin https://x:mine@a.test/r; git remote -v`).WantCode(0).WantOutHas("x:mine@", "Ann").WantNowhere(gitToken).WantNowhere("held")
	g.want("cd w/near; git config user.email; grep -c "+gitToken+" .git/config", "a@a.test\n2")
}

func TestNestedRepositorysJournalsAndHooksKeepTheirTokensAndGitGoesOn(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; repo w/n; cd w/n; git checkout -q logged; git update-ref -m "pull $url" HEAD HEAD~`)
	g.inside(asAuthor+gitSearch+"; cd n; git reflog | head -1; git commit -qam work; git fetch -q . main; git log -1 --format=%s FETCH_HEAD;"+gitSearch).
		WantCode(0).WantOutHas("none\n", "pull https://cordon-placeholder@a.test/r\nsecond\nnone\n").WantNowhere("held")
	g.want("cd w/n; git reflog -1 --format=%gs; grep -l "+gitToken+" .git/config .git/hooks/*", "commit: work\n.git/config\n.git/hooks/pre-push")
}

func TestKeyThatIsKeptOutsideIsNotReadableInTheWorkspace(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w; cd w; echo `+routeSecret+` >d/key; printf 'A=1\nKEY=%s\n' `+routeSecret+` >.env; echo //a.test/:_authToken=`+routeSecret+` >.npmrc; git add .npmrc; git commit -qm npmrc`)
	box := g.launch("--route", "name=api,url=https://a.test,file="+g.dir+"/w/d/key")
	box.Sh("cat d/key .env .npmrc; git status --porcelain").WantCode(0).WantOut("A=1\nKEY=cordon-placeholder\n//a.test/:_authToken=cordon-placeholder\n")
	g.host("cd w; echo B=2 >>.env; cp .env .env.production")
	box.Sh("cat .env.production; cat .env.production .env").WantOutHas("KEY=cordon-placeholder\nB=2\nA=1\nKEY=cordon-placeholder\nB=2\n").WantNowhere(routeSecret)
	g.host("cd w; sed -i s/B=2/B=3/ .env")
	box.Sh("echo C=4 >>.env; sed -i s/A=1/A=5/ .env; cp .npmrc copy; cat .env copy").WantOutHas("B=3\nC=4").WantNowhere(routeSecret)
	box.Teardown()
	box.Supctl("diff", "--patch").WantOutHas("+C=4", " KEY=cordon-placeholder").WantNowhere(routeSecret)
	box.Supctl("apply").OK()
	g.want("cat w/.env", strings.Join([]string{"A=5", "KEY=" + routeSecret, "B=3", "C=4"}, "\n"))

	g.inside("mv .env .env.prod", "--route", "name=api,url=https://a.test,file="+g.dir+"/w/d/key").WantCode(0)
	g.Supctl("diff", g.onlySet(), "--patch").WantOutHas("-KEY=").WantNowhere(routeSecret)
	g.Supctl("apply", g.onlySet()).WantCode(125).WantErr("would be lost")
}

func TestBackupsOfAHiddenFileAreHiddenAndTheWorkloadsOwnAreNot(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; echo secret | tee key key.bak >.key.swp; echo other >key.new; sleep 0.05`)
	g.inside(`echo own >key.tmp; cat key* .key.swp; git add -A; git status --porcelain`, "--git", "private", "--hide", "key").WantOut("other\nown\nA  key.new\nA  key.tmp\n")
}
