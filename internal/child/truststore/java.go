package truststore

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/trustmsg"
)

const (
	// keystorePath is the keystore for JDKs whose own could not be changed.
	keystorePath = trustmsg.Dir + "/cacerts"

	storeOption    = "-Djavax.net.ssl.trustStore="
	passwordOption = "-Djavax.net.ssl.trustStorePassword="
	// toolOptions is the variable that every JVM takes options from. It says so on stderr.
	toolOptions = "JAVA_TOOL_OPTIONS"
)

// optionVariables are the variables that pass options to a JVM.
func optionVariables() []string {
	return []string{toolOptions, "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "MAVEN_OPTS", "GRADLE_OPTS", "SBT_OPTS"}
}

// option returns the last value that options give to the one with this prefix.
func option(options, prefix string) (value string) {
	for word := range strings.FieldsSeq(options) {
		if rest, ok := strings.CutPrefix(word, prefix); ok {
			value = strings.Trim(rest, `"'`)
		}
	}
	return value
}

// updateJava adds the authority to the keystore of each JDK that it finds. If it finds none, so
// that one may be installed later, or cannot change one, it names a keystore in toolOptions.
func (in *installer) updateJava(roots [][]byte) {
	password := defaultPassword
	for _, name := range optionVariables() {
		password = cmp.Or(option(in.Env[name], passwordOption), password)
	}
	var shared []byte
	changed, failed := 0, 0
	for _, name := range in.findKeystores() {
		resolved, isNew := in.visit(name)
		if !isNew || changed+failed == trustmsg.MaxCovers {
			continue
		}
		store, content, err := in.readKeystore(resolved, password)
		if err != nil {
			in.note(name, err)
		} else if in.change(resolved, content) != nil {
			failed++
			roots = slices.AppendSeq(roots, maps.Values(store.trusted()))
		} else if changed++; changed == 1 {
			shared = content
		}
	}
	var err error
	needed := changed == 0 || failed > 0
	if needed {
		store := newJavaStore()
		for _, der := range roots {
			store.add(der)
		}
		shared, err = store.encodeWith(in.authority, password)
	}
	if err == nil {
		err = in.save(keystorePath, shared)
	}
	in.note(keystorePath, err)
	if named := in.updateJavaOptions(password); needed && !named && err == nil {
		in.set[toolOptions] = strings.TrimSpace(in.Env[toolOptions] + " " + storeOption + keystorePath)
	}
}

// readKeystore returns a keystore with the authority added, and its encoding.
func (in *installer) readKeystore(name, password string) (store javaStore, content []byte, err error) {
	if content, err = readFile(name); err == nil {
		store, err = parseJavaStore(content, password)
	}
	if err == nil {
		content, err = store.encodeWith(in.authority, password)
	}
	return store, content, err
}

// updateJavaOptions points the options that name a keystore at a copy with the authority. It
// reports whether toolOptions names one.
func (in *installer) updateJavaOptions(password string) bool {
	for _, name := range optionVariables() {
		options := in.Env[name]
		file := option(options, storeOption)
		if file == "" {
			continue
		}
		resolved, err := in.resolve(file)
		var content []byte
		if err == nil {
			_, content, err = in.readKeystore(resolved, cmp.Or(option(options, passwordOption), password))
		}
		if err == nil {
			err = in.save(copyPath(resolved), content)
		}
		if in.note(name+": "+file, err); err == nil {
			for _, quote := range []string{"", `"`, "'"} {
				options = strings.ReplaceAll(options, storeOption+quote+file, storeOption+quote+copyPath(resolved))
			}
			in.set[name] = options
		}
	}
	return option(in.Env[toolOptions], storeOption) != ""
}

// findKeystores returns the paths at which there may be a JDK's keystore.
func (in *installer) findKeystores() []string {
	names := cacerts.Keystores()
	for _, home := range in.findJavaHomes() {
		// The last is conda's.
		for _, dir := range []string{"lib/security", "jre/lib/security", "lib/jvm/lib/security"} {
			if dir = path.Join(home, dir); isDir(dir) {
				// Java prefers jssecacerts, where there is one.
				names = append(names, dir+"/cacerts", dir+"/jssecacerts")
			}
		}
	}
	return names
}

// findJavaHomes returns the directories that may be JDKs: those that the variables lead to,
// those in the usual places, and those near the top of a mount.
func (in *installer) findJavaHomes() (homes []string) {
	for _, name := range slices.Sorted(maps.Keys(in.Env)) {
		if strings.HasPrefix(name, "JAVA_HOME") || name == "JDK_HOME" || name == "JRE_HOME" || name == "GRAALVM_HOME" {
			if home, err := in.resolve(in.Env[name]); err == nil {
				homes = append(homes, home)
			}
		}
	}
	for _, java := range in.onPath("java") {
		homes = append(homes, path.Dir(path.Dir(java)))
	}
	// Where packages, SDKMAN, IntelliJ, Gradle, asdf and mise install them.
	parents := []string{"/usr/lib/jvm", "/usr/lib64/jvm", "/usr/java", "/usr/local", "/opt", "/opt/java"}
	for _, dir := range []string{".sdkman/candidates/java", ".jdks", ".gradle/jdks", ".asdf/installs/java", ".local/share/mise/installs/java"} {
		parents = append(parents, path.Join(in.Root.Account.Home, dir))
	}
	for _, m := range in.Root.Mounts {
		if m.Kind == rootplan.Grant {
			homes = append(homes, m.Target)
			parents = append(parents, m.Target, m.Target+"/candidates/java", m.Target+"/installs/java", m.Target+"/jdks")
		}
	}
	for _, dir := range parents {
		homes = append(homes, list(dir)...)
	}
	return homes
}
