package redact

import (
	"slices"
	"strings"
)

// words splits a name such as "http.proxyPassword" or "NPM_TOKEN", in lower case.
func words(name string) []string {
	var list []string
	start := 0
	for i := 0; i <= len(name); i++ {
		ends := i == len(name) || !isUpper(name[i]) && !isLower(name[i])
		if !ends && (i == 0 || !isUpper(name[i]) || !isLower(name[i-1])) {
			continue
		}
		if i > start {
			list = append(list, strings.ToLower(name[start:i]))
		}
		if start = i; ends {
			start++
		}
	}
	return list
}

// IsSecretName reports whether a setting of this name holds a secret.
func IsSecretName(name string) bool {
	list := words(name)
	if len(list) == 0 {
		return false
	}
	switch list[len(list)-1] {
	case "file", "path", "dir", "url", "uri", "endpoint", "command", "cmd", "helper", "provider", "store", "type", "method", "timeout":
		return false // It says where a secret is, or how it is used.
	case "auth", "authorization", "cookie", "pass", "pat", "credential", "credentials", "extraheader", "ident":
		return true
	case "pwd":
		return len(list) > 1
	case "key":
		return !slices.ContainsFunc(list, func(word string) bool {
			return slices.Contains([]string{"public", "pub", "gpg", "signing", "ssl", "host", "meta"}, word)
		})
	}
	return slices.ContainsFunc(list, func(word string) bool {
		return slices.ContainsFunc([]string{"token", "password", "passwd", "passphrase", "secret", "apikey", "accesskey", "secretkey", "privatekey"},
			func(end string) bool { return strings.HasSuffix(word, end) })
	})
}

// isSwitch reports whether a value turns something on or off, and so is no secret.
func isSwitch(value string) bool {
	return slices.ContainsFunc([]string{"true", "false", "yes", "no", "on", "off", "0", "1", "null", "auto", "never", "always"},
		func(word string) bool { return strings.EqualFold(value, word) })
}
