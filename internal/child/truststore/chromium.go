package truststore

import (
	"encoding/base64"
	"encoding/json"
	"os"
	"path"
	"slices"

	"github.com/tidwall/jsonc"
)

// policyName is the name of the policy file. Where files set the same policy, the last by name wins.
const policyName = "zz-cordon-sandbox.json"

// policyDirs are where Chromium and the browsers made from it find their policies.
func policyDirs() (dirs []string) {
	for _, browser := range []string{"chromium", "chromium-browser", "opt/chrome", "opt/chrome_for_testing", "opt/edge"} {
		dirs = append(dirs, "/etc/"+browser+"/policies/managed")
	}
	return dirs
}

// policy is the part of a policy file that lists authorities, each as DER in base64.
type policy struct{ CACertificates []string }

// updateChromium writes a policy file for each browser, whether or not it is installed yet.
func (in *installer) updateChromium() {
	for _, dir := range policyDirs() {
		name := dir + "/" + policyName
		p := policyIn(dir)
		p.CACertificates = append(p.CACertificates, base64.StdEncoding.EncodeToString(in.authority.Raw))
		text, _ := json.Marshal(p) // Strings always encode.
		if in.Root.Image != nil {
			in.note(name, writeOwn(name, text))
			continue
		}
		// On the host's root, name is a link to this copy, unless addToEtc could not make it.
		err := in.save(copyPath(name), text)
		if err == nil {
			_, err = os.Stat(name)
		}
		if isDir(path.Dir(path.Dir(dir))) {
			in.note(name, err)
		}
	}
}

// policyIn returns the authorities that the other files in dir make a browser trust.
func policyIn(dir string) (found policy) {
	for _, name := range slices.Sorted(slices.Values(list(dir))) {
		var p policy
		if text, err := readFile(name); err == nil && path.Base(name) != policyName && json.Unmarshal(jsonc.ToJSON(text), &p) == nil && p.CACertificates != nil {
			found = p
		}
	}
	return found
}
