package gitssh

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/agent"
)

// loginTimeout leaves the user time to touch a key, or to answer the agent's question.
const loginTimeout = 2 * time.Minute

// connect logs in to the remote's server as the user.
func (s *session) connect() (*ssh.Client, error) {
	access := s.remote.Git.SSH
	known := parseKnownHosts(access.KnownHosts)
	if len(known.algorithms) == 0 {
		return nil, s.fail(fmt.Errorf("the user's known_hosts has no key for %s; fetch once on the host first", access.Address))
	}
	var inAgent []ssh.Signer
	why := "there is no ssh agent"
	if access.AgentSocket != "" {
		conn, err := s.DialAgent(s.remote)
		if err == nil {
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(loginTimeout)) // it fails only once closed
			inAgent, err = agent.NewClient(conn).Signers()
		}
		if why = "the ssh agent has none"; err != nil {
			why = "the ssh agent cannot be used: " + err.Error()
		}
	}
	signers := chooseKeys(string(s.remote.Secret), inAgent, access.IdentitiesOnly)
	if len(signers) == 0 {
		return nil, s.fail(errors.New("the user has no ssh key without a passphrase, and " + why + "; run ssh-add on the host"))
	}
	conn, err := s.Dial(s.remote)
	if err != nil {
		return nil, err
	}
	_ = conn.SetDeadline(time.Now().Add(loginTimeout))
	server, channels, requests, err := ssh.NewClientConn(conn, access.Address, &ssh.ClientConfig{
		User: access.User, Auth: []ssh.AuthMethod{ssh.PublicKeys(signers...)}, HostKeyCallback: known.check, HostKeyAlgorithms: known.algorithms,
	})
	if err != nil {
		return nil, s.fail(err)
	}
	_ = conn.SetDeadline(time.Time{})
	return ssh.NewClient(server, channels, requests), nil
}

// chooseKeys returns the keys to offer: those of the user's key files, from the agent where a file is
// public or has a passphrase, and then the agent's others. files is the files' text, in base64.
func chooseKeys(files string, inAgent []ssh.Signer, onlyFiles bool) (signers []ssh.Signer) {
	text, _ := base64.StdEncoding.DecodeString(files) // what cannot be read has no key
	for _, file := range regexp.MustCompile(`(?ms)^-----BEGIN .*?^-----END [^\n]*|^(ssh|ecdsa|sk)-[^\n]*`).FindAll(text, -1) {
		signer, err := ssh.ParsePrivateKey(file)
		public, _, _, _, _ := ssh.ParseAuthorizedKey(file)
		if locked, ok := errors.AsType[*ssh.PassphraseMissingError](err); ok {
			public = locked.PublicKey
		}
		if i := slices.IndexFunc(inAgent, func(s ssh.Signer) bool { return sameKey(s.PublicKey(), public) }); i >= 0 {
			signers = append(signers, inAgent[i])
		} else if err == nil {
			signers = append(signers, signer)
		}
	}
	for _, signer := range inAgent {
		if !onlyFiles && !slices.ContainsFunc(signers, func(s ssh.Signer) bool { return sameKey(s.PublicKey(), signer.PublicKey()) }) {
			signers = append(signers, signer)
		}
	}
	return signers
}

func sameKey(a, b ssh.PublicKey) bool {
	return a != nil && b != nil && bytes.Equal(a.Marshal(), b.Marshal())
}

// knownHosts are the lines of the user's known_hosts for one server.
type knownHosts struct {
	// keys has the lines' keys by their marker: none, cert-authority or revoked.
	keys map[string][]ssh.PublicKey
	// algorithms are those by which the server can prove that it has one.
	algorithms []string
}

func parseKnownHosts(lines []string) knownHosts {
	k := knownHosts{keys: map[string][]ssh.PublicKey{}}
	for _, line := range lines {
		if marker, _, key, _, _, err := ssh.ParseKnownHosts([]byte(line)); err == nil {
			k.keys[marker] = append(k.keys[marker], key)
		}
	}
	for _, algorithm := range ssh.SupportedAlgorithms().HostKeys {
		proves := func(key ssh.PublicKey) bool {
			return key.Type() == algorithm || key.Type() == ssh.KeyAlgoRSA && (algorithm == ssh.KeyAlgoRSASHA256 || algorithm == ssh.KeyAlgoRSASHA512)
		}
		if slices.ContainsFunc(k.keys[""], proves) || strings.Contains(algorithm, "-cert-") && len(k.keys["cert-authority"]) > 0 {
			k.algorithms = append(k.algorithms, algorithm)
		}
	}
	return k
}

func (k knownHosts) has(marker string, key ssh.PublicKey) bool {
	return slices.ContainsFunc(k.keys[marker], func(known ssh.PublicKey) bool { return sameKey(known, key) })
}

// check implements ssh.HostKeyCallback.
func (k knownHosts) check(address string, remote net.Addr, key ssh.PublicKey) error {
	plain := key
	if certificate, ok := key.(*ssh.Certificate); ok {
		plain = certificate.Key
		checker := ssh.CertChecker{IsHostAuthority: func(signer ssh.PublicKey, _ string) bool {
			return k.has("cert-authority", signer) && !k.has("revoked", signer)
		}}
		if !k.has("revoked", plain) && checker.CheckHostKey(address, remote, key) == nil {
			return nil
		}
	}
	if k.has("revoked", plain) || !k.has("", plain) {
		return fmt.Errorf("the server's key %s is not the one in the user's known_hosts", ssh.FingerprintSHA256(plain))
	}
	return nil
}
