package redact

import (
	"fmt"
	"strings"
	"testing"
)

// In these texts, «» surround what must go.
func marked(text, with string) (whole, redacted string) {
	for i, part := range strings.Split(strings.ReplaceAll(text, "»", "«"), "«") {
		whole += part
		if i%2 == 1 {
			part = with
		}
		redacted += part
	}
	return whole, redacted
}

const gitConfig = `[core]
	bare = false
[remote "origin"]
	url = https://«ann:s3cret»@a.test/app.git
	url = https://«ghp_token»@a.test/app.git
	url = https://«other»@a.test/app.git
	pushurl = git@a.test:app.git
	pushurl = ssh://git@a.test/app.git
	pushurl = ssh://«git:s3cret»@a.test/app.git
	url = https://a.test:8443/@scope/app.git?private_token=«s3cret»&x=1
	url = "https://«ann:s3/cret»@a.test/"
	proxy = «ann:s3cret»@proxy.test:3128
[url "https://«s3cret:x-oauth-basic»@a.test/"]
	insteadOf = https://a.test/
[http "https://a.test/"] extraHeader = «AUTHORIZATION: basic czNjcmV0»
	extraheader = «"X-Key: s3"»` + "\r" + `
	extraheader =
	cookieFile = «/home/ann/cookies»
	sslCertPasswordProtected = true
[credential "https://a.test"]
	helper = store
	helper = «"!f() { echo password=s3cret; }; f"»
	useHttpPath = true
	username = «ann»
[github]
	token = «"s3»\
«cret"»
#	oauthtoken = «s3cret»
[user]
	email = ann@a.test
	signingKey = ABCD
[alias]
	token = log -1`

func TestGitConfigReplacesOnlySecrets(t *testing.T) {
	whole, want := marked(gitConfig, Placeholder)
	if got := GitConfig(whole); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestOmitLeavesTheRestOfEachFormat(t *testing.T) {
	for format, texts := range map[Format][]string{
		Lines: {
			"registry=https://«a:b@»a.test/\n//a.test/:_authToken=«s3 cret»\r\n_auth = «czM=»\nalways-auth=true\n//b.test/:_authToken=${NPM_TOKEN}\n",
			"[global]\nextra-index-url =\n  https://«tok@»a.test/simple,https://«a:b@c@»b.test\ntimeout = 9\nproxy = «a:b@»p.test:1\n",
			"PATH=\"/bin\"\nGITHUB_TOKEN=\"«x»\"\nAWS_SECRET_ACCESS_KEY=«a/b»\nOPTS=\"-Dhttp.proxyPassword=«x» -Xmx1g\"\nTOKENIZERS_PARALLELISM=8\nTOKEN_FILE=/a\n",
			"Acquire::http::Proxy \"http://«a:b@»p.test:1/\";\nAcquire::ftp::Password \"«x»\";\nMetaKey \"a\";\n",
			"[repo]\nusername=ann\npassword=«x»\nproxy_password = «x»\ngpgkey=https://a.test/key\n",
			"channels:\n  - https://conda.a.test«/t/an-0123456789abcdef0123456789»/main\nnpmAuthToken: «x»\n",
			"header = Authorization: «Bearer x»\nuser = \"«a:b»\"\n--proxy-user «a:b»\n",
			`{"http-basic": {"a.test": {"username":"ann","password":"«x\"y»"}}, "auth": "«x»"}`,
			"\"//a.test/:_authToken\" \"«x»\"\n# password = «old»\n",
		},
		Shell: {
			"if true; then export A_TOKEN=«x» B=1; fi\nKEY='«a\nb»'\nT_TOKEN=$(cat /a)\nU_TOKEN=\"$X\"\necho \"token=\" \"$x\"\nsetenv API_KEY «x»\n",
			"alias c='curl -H \"Authorization: «Bearer x»\" a.test'\n[ \"$TOKEN\" = x ]\nV_TOKEN=\"$(cat \"$f\")\"\n",
		},
		XML: {
			"<server><username>ann</username><password>«x»</password><passphrase>\n«<![CDATA[a<b]]>»</passphrase><password>${env.P}</password>",
			"<name>Private-Token</name> <value>«x»</value><name>a</name><value>b</value><url>https://«a:b@»a.test</url>",
			`<add key="ClearTextPassword" value="«x»" /><add key="Username" value="ann"/>`,
		},
		Git:    {"[url \"https://«tok@»a.test/\"]\n\tinsteadOf = a:\n[http]\n\textraHeader = «A: b»\n"},
		Logins: {"«machine a.test login ann password x\n»"},
	} {
		for _, text := range texts {
			whole, want := marked(text, "")
			if got := Omit(format, whole); got != want {
				t.Errorf("got\n%s\nwant\n%s", got, want)
			}
		}
	}
}

func TestRestorePutsSecretsBackInUntouchedLines(t *testing.T) {
	for _, c := range [][3]string{
		{"new\nA=? # a\nB=?x\n", "A=1 # a\nB=2\n", "new\nA=1 # a\nB=?x\n"},
		{"A=?\nA=?\nA=?", "A=2\nA=1\n", "A=2\nA=1\nA=?"},
		{"A=?:?@h\n", "A=:@h\nA=b:c@h", "A=b:c@h\n"},
		{"helper = ?\n", "helper = store\nhelper = !echo x\n", "helper = !echo x\n"},
		{"url = https://?@evil.test/\n", "url = https://x@a.test/\n", "url = https://?@evil.test/\n"},
	} {
		edited, want := strings.ReplaceAll(c[0], "?", Placeholder), strings.ReplaceAll(c[2], "?", Placeholder)
		if got := Restore(edited, c[1]); got != want {
			t.Errorf("Restore(%q, %q) = %q", edited, c[1], got)
		}
	}
}

func TestRestoreTakesManyLines(t *testing.T) {
	var original, hostile strings.Builder
	for i := range 50_000 {
		fmt.Fprintf(&original, "url = https://t%d@a.test/%d\n", i, i%1000)
		fmt.Fprintf(&hostile, "%s %d!\n", Placeholder, i)
	}
	if Restore(hostile.String()+GitConfig(original.String()), original.String()) != hostile.String()+original.String() {
		t.Error("the lines did not come back")
	}
}

func FuzzRestoreUndoesGitConfig(f *testing.F) {
	whole, _ := marked(gitConfig, "")
	f.Add(whole)
	f.Add("<password>a</password>\nexport TOKEN='b'")
	f.Fuzz(func(t *testing.T, text string) {
		if got := Restore(GitConfig(text), text); got != text {
			t.Errorf("got %q", got)
		}
		for format := range Logins {
			if got := Omit(format, text); len(got) > len(text) {
				t.Errorf("format %d gave %q", format, got)
			}
		}
	})
}
