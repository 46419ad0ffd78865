//go:build clients

package e2e

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/ed25519"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"strings"
	"sync"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const clientsModule = "modules.test/greeter"

func clientsServe(t *testing.T, h http.Handler) {
	t.Helper()
	for _, host := range []string{clientsAllowed, clientsOther} {
		t.Cleanup(harness.World(t).Handle(host, h))
	}
}

// clientsDocument serves a fixed text, with HOST for the name that was asked.
func clientsDocument(contentType, text string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", contentType)
		_, _ = io.WriteString(w, strings.ReplaceAll(text, "HOST", r.Host))
	}
}

func clientsDownload(content []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(content) }
}

func clientsZip(t *testing.T, files ...harness.File) []byte {
	t.Helper()
	var buf bytes.Buffer
	archive := zip.NewWriter(&buf)
	for _, file := range files {
		w, err := archive.Create(file.Name)
		harness.Check(t, err)
		_, err = io.WriteString(w, file.Content)
		harness.Check(t, err)
	}
	harness.Check(t, archive.Close())
	return buf.Bytes()
}

func clientsTarball(t *testing.T, files ...harness.File) []byte {
	t.Helper()
	var buf bytes.Buffer
	compressed := gzip.NewWriter(&buf)
	archive := tar.NewWriter(compressed)
	for _, file := range files {
		harness.Check(t, archive.WriteHeader(&tar.Header{Name: file.Name, Mode: 0o644, Size: int64(len(file.Content))}))
		_, err := io.WriteString(archive, file.Content)
		harness.Check(t, err)
	}
	harness.Check(t, archive.Close())
	harness.Check(t, compressed.Close())
	return buf.Bytes()
}

func clientsGitServer(t *testing.T) http.Handler {
	t.Helper()
	git := testenv.RequireTool(t, "/usr/bin/git")
	root := harness.TempDir(t, harness.Root)
	harness.NewCaller(t, "").As(harness.Root).In(root).Host("sh", "-ec", `
		git init -q -b main seed
		git -C seed -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m 'the first commit'
		git clone -q --bare seed repo.git
		git -C repo.git config http.receivepack true`).OK()
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1"}}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Package cgi refuses a chunked body, though git's backend reads one to its end.
		r.TransferEncoding = nil
		backend.ServeHTTP(w, r)
	})
}

func clientsWheel(t *testing.T) []byte {
	t.Helper()
	return clientsZip(t,
		harness.File{Name: "greeter.py", Content: "print('hello from a wheel')\n"},
		harness.File{Name: "greeter-1.0.dist-info/METADATA", Content: "Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n"},
		harness.File{Name: "greeter-1.0.dist-info/WHEEL", Content: "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"},
		harness.File{Name: "greeter-1.0.dist-info/RECORD"})
}

func clientsPythonIndex(t *testing.T) http.Handler {
	t.Helper()
	const name = "greeter-1.0-py3-none-any.whl"
	wheel := clientsWheel(t)
	mux := http.NewServeMux()
	mux.Handle("/simple/greeter/", clientsDocument("text/html",
		fmt.Sprintf(`<!DOCTYPE html><a href="/%s#sha256=%x">%[1]s</a>`, name, sha256.Sum256(wheel))))
	mux.Handle("/"+name, clientsDownload(wheel))
	return mux
}

func clientsNpmRegistry(t *testing.T) http.Handler {
	t.Helper()
	tarball := clientsTarball(t,
		harness.File{Name: "package/package.json", Content: `{"name": "greeter", "version": "1.0.0"}`},
		harness.File{Name: "package/index.js", Content: `console.log("hello from a tarball")`})
	sum := sha512.Sum512(tarball)
	mux := http.NewServeMux()
	mux.Handle("/greeter", clientsDocument("application/json", `{"name": "greeter", "dist-tags": {"latest": "1.0.0"},
		"versions": {"1.0.0": {"name": "greeter", "version": "1.0.0",
		"dist": {"tarball": "https://HOST/greeter.tgz", "integrity": "sha512-`+base64.StdEncoding.EncodeToString(sum[:])+`"}}}}`))
	mux.Handle("/greeter.tgz", clientsDownload(tarball))
	return mux
}

func clientsModuleProxy(t *testing.T) http.Handler {
	t.Helper()
	const versions, goMod = "/" + clientsModule + "/@v/", "module " + clientsModule + "\n"
	mux := http.NewServeMux()
	mux.Handle(versions+"list", clientsDocument("text/plain", "v1.0.0\n"))
	mux.Handle(versions+"v1.0.0.info", clientsDocument("application/json", `{"Version": "v1.0.0"}`))
	mux.Handle(versions+"v1.0.0.mod", clientsDocument("text/plain", goMod))
	mux.Handle(versions+"v1.0.0.zip", clientsDownload(clientsZip(t,
		harness.File{Name: clientsModule + "@v1.0.0/go.mod", Content: goMod},
		harness.File{Name: clientsModule + "@v1.0.0/greeter.go", Content: "// Package greeter came in a zip.\npackage greeter\n"})))
	return mux
}

// clientsSSHServer lets anybody in, runs nothing, and answers every command with
// the size of its input.
func clientsSSHServer(t *testing.T) (port, hostKey string) {
	t.Helper()
	_, key, err := ed25519.GenerateKey(nil)
	harness.Check(t, err)
	signer, err := ssh.NewSignerFromKey(key)
	harness.Check(t, err)
	config := &ssh.ServerConfig{NoClientAuth: true}
	config.AddHostKey(signer)

	var serving sync.WaitGroup
	t.Cleanup(serving.Wait)
	server := egressListen(t)
	serving.Go(func() {
		for {
			conn, err := server.Accept()
			if err != nil {
				return
			}
			serving.Go(func() { clientsSSHSession(conn, config, &serving) })
		}
	})
	return server.port, string(ssh.MarshalAuthorizedKey(signer.PublicKey()))
}

// clientsSSHSession leaves it to the client to report whatever goes wrong.
func clientsSSHSession(conn net.Conn, config *ssh.ServerConfig, serving *sync.WaitGroup) {
	defer conn.Close()
	peer, channels, global, err := ssh.NewServerConn(conn, config)
	if err != nil {
		return
	}
	serving.Go(func() { ssh.DiscardRequests(global) })
	for offered := range channels {
		channel, requests, err := offered.Accept()
		if err != nil {
			return
		}
		for request := range requests {
			_ = request.Reply(request.Type == "exec", nil)
			if request.Type == "exec" {
				n, _ := io.Copy(io.Discard, channel)
				_, _ = fmt.Fprintf(channel, "%s sent %d bytes\n", peer.User(), n)
				_, _ = channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{}))
				_ = channel.Close()
			}
		}
	}
}
