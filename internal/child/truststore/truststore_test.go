package truststore

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"maps"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/cordon/cordon/test/testenv"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newKey(t testing.TB) *ecdsa.PrivateKey {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	return key
}

func issue(t testing.TB, key *ecdsa.PrivateKey, subject pkix.Name) *authority {
	template := &x509.Certificate{Subject: subject, IsCA: true, BasicConstraintsValid: true, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	check(t, err)
	a, err := parseAuthority(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	check(t, err)
	return a
}

// authorities returns an authority, two that it replaces, and one with its subject that it does not.
func authorities(t testing.TB) (current, sameKey, earlier, stranger *authority) {
	key, subject := newKey(t), pkix.Name{CommonName: "sandbox"}
	current, sameKey, earlier, stranger = issue(t, key, subject), issue(t, key, subject), issue(t, newKey(t), subject), issue(t, newKey(t), subject)
	current.replace(earlier.pem)
	return current, sameKey, earlier, stranger
}

func TestABundleKeepsItsRootsAndLosesTheEarlierAuthority(t *testing.T) {
	current, sameKey, earlier, stranger := authorities(t)
	for name, c := range map[string]struct{ text, kept string }{
		"empty":            {"", ""},
		"with comments":    {"# a root\n" + string(stranger.pem), "# a root\n" + string(stranger.pem)},
		"no last newline":  {strings.TrimSpace(string(stranger.pem)), string(stranger.pem)},
		"cut short":        {string(stranger.pem) + string(earlier.pem[:100]), string(stranger.pem)},
		"issued before":    {string(sameKey.pem) + string(stranger.pem), string(stranger.pem)},
		"with another key": {string(stranger.pem) + string(earlier.pem), string(stranger.pem)},
	} {
		if got, _ := current.addToBundle([]byte(c.text)); string(got) != c.kept+string(current.pem) {
			t.Errorf("%s: got\n%s", name, got)
		}
	}
}

func FuzzABundleHasItsOtherCertificatesAndThenTheAuthority(f *testing.F) {
	current, sameKey, _, stranger := authorities(f)
	f.Add(slices.Concat(stranger.pem, []byte("text\n"), sameKey.pem, stranger.pem[:80]))
	f.Add([]byte("-----BEGIN CERTIFICATE-----\n-----BEGIN X-----\nAA==\n-----END X-----"))
	certificatesIn := func(text []byte) (all [][]byte) {
		for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
			if block.Type == "CERTIFICATE" {
				all = append(all, block.Bytes)
			}
		}
		return all
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		want := append(slices.DeleteFunc(certificatesIn(text), current.replaces), current.Raw)
		bundle, _ := current.addToBundle(text)
		if again, _ := current.addToBundle(bundle); !slices.EqualFunc(certificatesIn(bundle), want, bytes.Equal) || !bytes.Equal(again, bundle) {
			t.Errorf("got\n%s\nand then\n%s", bundle, again)
		}
	})
}

func TestTheHashedNameIsOpenSSLs(t *testing.T) {
	openssl := testenv.RequireTool(t, "openssl")
	for _, subject := range []pkix.Name{
		{CommonName: "plain"},
		{CommonName: "  Cordon   Sandbox 0A1b ", Organization: []string{"Two", "of_Them"}, Country: []string{"NZ"}},
		{CommonName: "Ünïcode É"},
	} {
		a := issue(t, newKey(t), subject)
		cmd := exec.CommandContext(t.Context(), openssl, "x509", "-noout", "-subject_hash")
		cmd.Stdin = bytes.NewReader(a.pem)
		out, err := cmd.Output()
		check(t, err)
		if want := strings.TrimSpace(string(out)) + ".0"; a.hashedName() != want {
			t.Errorf("%v: got %s, want %s", subject, a.hashedName(), want)
		}
	}
}

// keystores returns a store of the given certificates in each format, and with each password.
func keystores(t testing.TB, last *authority, others ...*authority) map[string][]byte {
	certificates, jks := []*x509.Certificate{last.Certificate}, newJavaStore()
	for _, a := range others {
		certificates = append(certificates, a.Certificate)
		jks.add(a.Raw)
	}
	must := func(data []byte, err error) []byte {
		check(t, err)
		return data
	}
	return map[string][]byte{
		"JKS":                       must(jks.encodeWith(last, defaultPassword)),
		"JKS with another password": must(jks.encodeWith(last, "unknown")),
		"PKCS #12":                  must(pkcs12.Modern2023.EncodeTrustStore(certificates, defaultPassword)),
		"PKCS #12 with no password": must(pkcs12.Passwordless.EncodeTrustStore(certificates, "")),
	}
}

func TestAKeystoreKeepsItsRootsAndLosesTheEarlierAuthority(t *testing.T) {
	current, sameKey, earlier, stranger := authorities(t)
	want := slices.SortedFunc(slices.Values([][]byte{current.Raw, stranger.Raw}), bytes.Compare)
	for name, data := range keystores(t, stranger, sameKey, earlier) {
		store, err := parseJavaStore(data, defaultPassword)
		check(t, err)
		data, err = store.encodeWith(current, defaultPassword)
		check(t, err)
		written := newJavaStore()
		check(t, written.Load(bytes.NewReader(data), []byte(defaultPassword)))
		if got := slices.SortedFunc(maps.Values(written.trusted()), bytes.Compare); !slices.EqualFunc(got, want, bytes.Equal) {
			t.Errorf("%s: it has %d certificates, or the wrong ones", name, len(got))
		}
		if _, err := parseJavaStore(data[:len(data)/2], defaultPassword); err == nil {
			t.Errorf("%s: half of it passes for a keystore", name)
		}
	}
}

func FuzzAKeystoreThatIsReadIsWrittenWithTheAuthority(f *testing.F) {
	current, _, earlier, stranger := authorities(f)
	stores := keystores(f, stranger, earlier)
	f.Add(stores["JKS"])
	f.Add(stores["PKCS #12 with no password"])
	f.Fuzz(func(t *testing.T, data []byte) {
		store, err := parseJavaStore(data, defaultPassword)
		if err == nil {
			data, err = store.encodeWith(current, defaultPassword)
		}
		if err != nil {
			return
		}
		written, err := parseJavaStore(data, defaultPassword)
		check(t, err)
		if !slices.ContainsFunc(slices.Collect(maps.Values(written.trusted())), func(der []byte) bool { return bytes.Equal(der, current.Raw) }) {
			t.Error("it lacks the authority")
		}
	})
}

func TestSettingsAndOptionsNameTheirFiles(t *testing.T) {
	const text = "[http]\n\tsslCAInfo = /a b.pem\r\n#sslCAInfo = /off\nsslCAPath = /dir\nhttp.sslcainfo=\"/c\"\nsslCAInfo = relative"
	if got := pathsSetIn(text, "sslcainfo"); !slices.Equal(got, []string{"/a b.pem", "/c"}) {
		t.Errorf("the settings name %q", got)
	}
	if got := option(`-Xmx1g `+storeOption+`/a `+passwordOption+`x `+storeOption+`"/b"`, storeOption); got != "/b" {
		t.Errorf("the options name %q", got)
	}
}

func FuzzSettingsAndOptionsNameOnlyWhatTheyHold(f *testing.F) {
	f.Add("[global]\ncert = '/a'\n")
	f.Add("-ea " + storeOption + "/a")
	f.Fuzz(func(t *testing.T, text string) {
		for _, name := range pathsSetIn(text, "cert") {
			if !path.IsAbs(name) || !strings.Contains(text, name) || strings.Contains(name, "\n") {
				t.Errorf("the settings name %q", name)
			}
		}
		if value := option(text, storeOption); !strings.Contains(text, value) || strings.Contains(value, " ") {
			t.Errorf("the options name %q", value)
		}
	})
}
