package truststore

import (
	"bytes"
	"os"
	"path"
	"strings"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/trustmsg"
)

const (
	// authorityPath has the authority alone.
	authorityPath = trustmsg.Dir + "/ca.pem"
	// bundlePath stands in for a system bundle that could not be changed.
	bundlePath = trustmsg.Dir + "/bundle.pem"
	// anchorName is the authority's name in a directory of anchors.
	anchorName = "cordon-sandbox.crt"
	// debianAnchors is where update-ca-certificates finds local authorities, on Debian and Alpine.
	debianAnchors = "/usr/local/share/ca-certificates"
)

// anchorDirs are where p11-kit finds local authorities, on Fedora, openSUSE and Arch. GnuTLS and NSS
// ask it there, and the bundles are made from it.
func anchorDirs() []string {
	return []string{"/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors", "/etc/ca-certificates/trust-source/anchors"}
}

// singleFiles returns the paths at which the authority is to be alone, if their directories exist.
func (in *installer) singleFiles() (names []string) {
	for _, dir := range anchorDirs() {
		names = append(names, dir+"/"+anchorName)
	}
	hashed := in.authority.hashedName()
	for _, dir := range cacerts.Directories() {
		names = append(names, dir+"/"+hashed)
	}
	return names
}

// etcLinks returns what to add to the host's /etc, as the sandbox shows it.
func (in *installer) etcLinks() (links []link) {
	for _, name := range in.singleFiles() {
		if strings.HasPrefix(name, "/etc/") {
			links = append(links, link{name: name, target: authorityPath})
		}
	}
	for _, dir := range policyDirs() {
		links = append(links, link{name: dir + "/" + policyName, target: copyPath(dir + "/" + policyName), makeDirs: true})
	}
	return links
}

// updateBundles adds the authority to the system's certificates. It returns the path of a bundle that
// has the system's roots and the authority, and those roots.
func (in *installer) updateBundles() (bundle string, roots [][]byte, err error) {
	var content []byte
	for _, name := range cacerts.Bundles() {
		changed, others, ok := in.updateBundle(name)
		if content == nil {
			content, roots = changed, others
		}
		if ok && bundle == "" {
			bundle = name
		}
	}
	for _, name := range in.bundlesIn(allSettings()...) {
		in.updateBundle(name)
	}
	if content == nil {
		// Programs that bring their own roots, such as pip, are about to be pointed at this bundle.
		// The host's roots stand in for theirs.
		text := in.HostBundle
		if !in.InGuest {
			text, _ = readAndClose(in.hostBundle)
		}
		content, roots = in.authority.addToBundle(cacerts.Only(text))
		if name := cacerts.Bundles()[0]; in.Root.Image != nil && writeOwn(name, content) == nil {
			bundle = name
		}
	}
	if in.Root.Image != nil {
		in.writeSingleFiles()
	}
	if bundle == "" {
		bundle, err = bundlePath, in.save(bundlePath, content)
	}
	return bundle, roots, err
}

// updateBundle adds the authority to one PEM file, and reports whether that worked. It returns the
// new content and the other certificates, or nil if name is no bundle or has been visited.
func (in *installer) updateBundle(name string) (content []byte, others [][]byte, ok bool) {
	resolved, isNew := in.visit(name)
	if !isNew {
		return nil, nil, false
	}
	text, err := readFile(resolved)
	if in.note(name, err); !bytes.Contains(text, []byte("CERTIFICATE-----")) {
		return nil, nil, false
	}
	content, others = in.authority.addToBundle(text)
	err = in.change(resolved, content)
	in.note(name, err)
	return content, others, err == nil
}

// writeSingleFiles puts the authority in an image's directories of certificates. As an anchor, it
// stays in the bundles when the image's tools make them again.
func (in *installer) writeSingleFiles() {
	// A failure loses little: programs look in the bundle as well.
	_ = writeOwn(debianAnchors+"/"+anchorName, in.authority.pem)
	for _, name := range in.singleFiles() {
		if isDir(path.Dir(name)) {
			_ = writeOwn(name, in.authority.pem)
		}
	}
}

// lacksHashedName reports whether the system has a directory of certificates that could not be given the authority.
func (in *installer) lacksHashedName() bool {
	dir := cacerts.Directories()[0]
	_, err := os.Lstat(dir + "/" + in.authority.hashedName())
	return err != nil && isDir(dir)
}
