package e2e

import (
	"fmt"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// bareHost gives a mount namespace an /etc of its own with no certificates, and empty
// directories where distributions keep theirs. "hashed DIR" fills one as OpenSSL wants it.
const bareHost = `
mount -t tmpfs -o mode=755 none /var/lib
mount -t tmpfs -o mode=755 none "$SCRATCH"
mkdir "$SCRATCH/upper" "$SCRATCH/work" "$SCRATCH/etc"
mount -t overlay -o "lowerdir=/etc,upperdir=$SCRATCH/upper,workdir=$SCRATCH/work,xino=on" none "$SCRATCH/etc"
for name in hosts resolv.conf nsswitch.conf; do rm -f "$SCRATCH/etc/$name"; cp "/etc/$name" "$SCRATCH/etc/"; done
mount --bind "$SCRATCH/etc" /etc
rm -rf /etc/ssl /etc/pki /etc/ca-certificates
mkdir /etc/ssl
echo private >/var/lib/neighbour
hashed() { mkdir -p "$1"; cp "$CA" "$1/world.pem"; openssl rehash "$1"; }
`

// certificateHost starts a supervisor on a host whose certificates a script lays out.
func certificateHost(t *testing.T, layout string) *harness.Supervisor {
	t.Helper()
	testenv.RequireTool(t, "openssl")
	return harness.Start(t, harness.Environment("CA="+harness.World(t).CAFile, "SCRATCH="+harness.TempDir(t, harness.Root)),
		harness.Wrapper("unshare", "--mount", "sh", "-ec", bareHost+layout+"\nexec \"$@\"", "sh"))
}

const openSUSE = `
store=/var/lib/ca-certificates
hashed $store/pem; hashed $store/openssl
cp "$CA" $store/ca-bundle.pem; echo keystore >$store/java-cacerts
ln -s ../../var/lib/ca-certificates/pem /etc/ssl/certs
ln -s $store/ca-bundle.pem /etc/ssl/ca-bundle.pem`

func TestHTTPSVerifiesOnEachDistributionsLayoutOfCertificates(t *testing.T) {
	for name, c := range map[string]struct {
		layout string
		// trusts are the ways in which that distribution's programs find the certificates.
		trusts []string
	}{
		"openSUSE": {openSUSE, []string{"--capath /etc/ssl/certs", "--cacert /etc/ssl/ca-bundle.pem", "--capath /var/lib/ca-certificates/openssl"}},
		"Fedora 44": {`
			store=/etc/pki/ca-trust/extracted/pem; mkdir -p $store; cp "$CA" $store/tls-ca-bundle.pem`,
			[]string{"--cacert /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"}},
		"Arch": {`
			store=/etc/ca-certificates/extracted; mkdir -p $store /etc/ssl/certs; cp "$CA" $store/tls-ca-bundle.pem
			ln -s ../../ca-certificates/extracted/tls-ca-bundle.pem /etc/ssl/certs/ca-certificates.crt`,
			[]string{"--cacert /etc/ssl/certs/ca-certificates.crt"}},
		"Alpine": {`
			hashed /etc/ssl/certs; cp "$CA" /etc/ssl/certs/ca-certificates.crt; ln -s certs/ca-certificates.crt /etc/ssl/cert.pem`,
			[]string{"--capath /etc/ssl/certs", "--cacert /etc/ssl/cert.pem"}},
		// The test cannot make /nix, so its store lies in another system directory.
		"NixOS": {`
			mount -t tmpfs -o mode=755 none /usr/local; mkdir -p /usr/local/etc/ssl/certs /etc/ssl/certs; cp "$CA" /usr/local/bundle
			ln -s /usr/local/bundle /usr/local/etc/ssl/certs/ca-certificates.crt; ln -s /usr/local/etc /etc/static
			ln -s /etc/static/ssl/certs/ca-certificates.crt /etc/ssl/certs/`,
			[]string{"--cacert /etc/ssl/certs/ca-certificates.crt"}},
		"through /run, as on Guix": {`
			mount -t tmpfs -o mode=755 none /run; hashed /var/lib/profile/ssl/certs; cp "$CA" /var/lib/profile/ssl/certs/ca-certificates.crt
			ln -s /var/lib/profile /run/current-system; rmdir /etc/ssl; ln -s /run/current-system/ssl /etc/ssl`,
			[]string{"--capath /etc/ssl/certs", "--cacert /etc/ssl/certs/ca-certificates.crt"}},
		"mounted, as in a container": {`
			mkdir /etc/ssl/certs; echo outdated >/etc/ssl/certs/ca-certificates.crt; mount --bind "$CA" /etc/ssl/certs/ca-certificates.crt`,
			[]string{"--cacert /etc/ssl/certs/ca-certificates.crt"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := certificateHost(t, c.layout)
			script, want := `curl -sS $CORDON_BROKER_URL/api/; `, "a.test / via 192.0.2.10\n"
			for _, trust := range c.trusts {
				// The later option wins, and the first two leave curl nothing else to trust.
				script += "curl -sS --cacert " + certificateOfNobody + " --capath /proc " + trust + " https://a.test/; "
				want += "a.test / via 192.0.2.10\n"
			}
			script = "openssl req -config /dev/null -x509 -newkey ed25519 -nodes -subj /CN=x -keyout /dev/null -out " + certificateOfNobody + " 2>/dev/null; " + script
			flags := []string{"--allow", "a.test", "--route", "name=api,env=KEY,url=https://a.test"}
			spares := s.Spares()
			box := routeCaller(s).Launch(flags...)
			if box.Sh(script + "test ! -e /var/lib/neighbour").WantOut(want).WantCode(0); !isSpare(spares, box) && !harness.UnderGVisor() {
				t.Error("the sandbox was not a spare")
			}
			routeCaller(s).Sh(script, append(flags, "--filesystem", "full")...).WantOut(want)
			wantChecks(t, s.Supctl("doctor", "-o", "json"), map[string]string{"CA bundle": "", "certificates": ""})
		})
	}
}

// certificateOfNobody is where a script puts a certificate that has signed nothing.
const certificateOfNobody = "/tmp/nobody.pem"

func TestOnlyPublicCertificatesAreCopiedAndSparesFollowTheirChanges(t *testing.T) {
	s := certificateHost(t, openSUSE+`
		openssl genpkey -algorithm ed25519 >$store/pem/server.key; cat $store/pem/server.key >>$store/ca-bundle.pem
		echo private >$store/notes; mkfifo $store/pem/fifo; install -m 600 "$CA" $store/pem/closed.pem
		mkdir -m 700 /var/lib/closed; cp "$CA" /var/lib/closed/; ln -s /var/lib/closed/* $store/pem/behind.pem`)
	const list = "cd /var/lib; find -L . -type f ! -name '*.0' | sort | xargs; ! grep -R PRIVATE . && ! touch ca-certificates/pem/x 2>/dev/null"
	const files = "./ca-certificates/ca-bundle.pem ./ca-certificates/java-cacerts ./ca-certificates/openssl/world.pem ./ca-certificates/pem/world.pem"
	launchFromSpare(t, s, s.Caller).Sh(list).WantOut(files + "\n").WantCode(0)

	old := s.Spares()
	s.As(harness.Root).Host("nsenter", "--mount", "--target", fmt.Sprint(s.PID()), "cp", s.World.CAFile, "/etc/ssl/certs/z.pem").OK()
	box := s.Launch()
	if box.Sh(list).WantOut(files + " ./ca-certificates/pem/z.pem\n"); isSpare(old, box) {
		t.Error("a spare with the old certificates was used")
	}
}

func TestDoctorSaysWhenHTTPSWouldNotVerify(t *testing.T) {
	for layout, want := range map[string]map[string]string{
		"":                                       {"CA bundle": "install the package ca-certificates"},
		"echo text >/etc/ssl/cert.pem":           {"CA bundle": "/etc/ssl/cert.pem holds no PEM certificate"},
		`install -m 600 "$CA" /etc/ssl/cert.pem`: {"CA bundle": "no public bundle", "certificates": "cannot read /etc/ssl/cert.pem"},
		openSUSE + "; chmod 700 /var/lib/ca-certificates": {"CA bundle": "", "certificates": "cannot read /etc/ssl/certs"},
	} {
		wantChecks(t, certificateHost(t, layout).Supctl("doctor", "-o", "json").WantCode(1), want)
	}
}
