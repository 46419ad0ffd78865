// Package truststore is the helper that makes a sandbox's programs trust a certificate authority.
// It adds the authority to the bundles, to Java's keystores and to Chromium's policies, and
// works out the variables for programs that look elsewhere.
//
// It starts as root, and prepares trustmsg.Dir and the links in /etc without reading any file of the
// sandbox's. It then becomes the workload's user, under a seccomp filter, and does the rest.
package truststore

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/trustmsg"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(trustmsg.Role, run) }

// installer carries out one request. It works on the main thread, the only one that is in the
// sandbox's mount namespace.
type installer struct {
	trustmsg.Request
	supervisor *ipc.Conn
	authority  *authority
	// store is a writable mount of trustmsg.Dir, which the sandbox has read-only.
	store *os.File
	// hostBundle is the host's own bundle, and is nil unless the root is an image.
	hostBundle *os.File
	// seen has the resolved paths of the files that have been dealt with.
	seen map[string]bool
	// set has the variables to reply with, and skipped the files that did not get the authority.
	set     map[string]string
	skipped []string
}

func run(conn *ipc.Conn) error {
	in := &installer{supervisor: conn, seen: map[string]bool{}, set: map[string]string{}}
	if _, err := conn.Recv(&in.Request); err != nil {
		return err
	}
	if err := in.install(); err != nil {
		return conn.Send(trustmsg.Reply{Done: true, Error: err.Error()})
	}
	return conn.Send(trustmsg.Reply{Done: true, Env: in.set, Skipped: strings.Join(in.skipped, "; ")})
}

func (in *installer) install() (err error) {
	if in.authority, err = parseAuthority(in.Certificate); err != nil {
		return err
	}
	if in.InGuest {
		err = in.prepareInGuest()
	} else {
		err = harden.Confine(harden.Confinement{User: in.User, Umask: 0o022, Root: in.prepare, Filter: in.Filter})
	}
	if err != nil {
		return err
	}
	// The second is on the disk of a sandbox that has been started again, or in a snapshot.
	for _, name := range []string{authorityPath, debianAnchors + "/" + anchorName} {
		if earlier, err := readFile(name); err == nil {
			in.authority.replace(earlier)
		}
	}
	bundle, roots, err := in.updateBundles()
	if err != nil {
		return err
	}
	// This comes before the files that a workload can add to, which could fill the store.
	if err := in.save(authorityPath, in.authority.pem); err != nil {
		return err
	}
	in.updateChromium()
	in.updateVariables(bundle)
	in.updateJava(roots)
	return nil
}

// prepare does the part that needs root.
func (in *installer) prepare() (err error) {
	if in.Root.Image != nil {
		in.hostBundle, _ = os.Open(cacerts.Bundle()) // A host may have none.
	}
	if err := harden.EnterSandbox(in.Init); err != nil {
		return fmt.Errorf("enter the sandbox: %w", err)
	}
	if in.store, err = openStore(in.User); err != nil {
		return fmt.Errorf("%s: %w", trustmsg.Dir, err)
	}
	// With a mount at /etc, what lies there is not the sandbox's overlay.
	if in.Root.Image != nil || slices.ContainsFunc(in.Root.Mounts, func(m rootplan.Mount) bool { return m.Target == "/etc" && m.Kind != rootplan.Protect }) {
		return nil
	}
	return addToEtc(in.etcLinks())
}

// note records that a file did not get the authority, if err is not nil.
func (in *installer) note(what string, err error) {
	const most = 16
	if err != nil && len(in.skipped) < most {
		in.skipped = append(in.skipped, fmt.Sprintf("%.300q: %.300s", what, err))
	}
}
