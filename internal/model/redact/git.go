package redact

import "strings"

// gitSecrets finds the values of git's secret keys. One that goes on over several lines has a span on each.
func gitSecrets(text string) []span {
	var found []span
	var section string
	continues := false
	next := 0
	for line := range strings.Lines(text) {
		start := next
		next += len(line)
		line = strings.TrimRight(line, " \t\r\n")
		at := skip(line, len(line)-len(strings.TrimPrefix(line, "\ufeff")), isBlank)
		if !continues {
			if strings.HasPrefix(line[at:], "[") {
				section = strings.ToLower(line[at+1 : until(line, at+1, " \t.\"]")])
				at = headerEnd(line, at)
			}
			// A setting that is commented out is as secret as before.
			at = skip(line, at, func(c byte) bool { return isBlank(c) || c == '#' || c == ';' })
			key := line[at:skip(line, at, isNameByte)]
			at = skip(line, at+len(key), isBlank)
			if !strings.HasPrefix(line[at:], "=") {
				continue
			}
			if at = skip(line, at+1, isBlank); !isSecretGitValue(section, key, line[at:]) {
				continue
			}
		}
		// Quotation marks and comments go with the value, so that what is left is well formed.
		continues = (len(line)-len(strings.TrimRight(line, `\`)))%2 == 1
		if continues {
			line = line[:len(line)-1]
		}
		found = append(found, span{start: start + at, end: start + len(line)})
	}
	return found
}

// headerEnd returns the index after the section header that begins at open.
func headerEnd(line string, open int) int {
	at := until(line, open, `"]`)
	if at < len(line) && line[at] == '"' {
		at = until(line, max(at, closingQuote(line, at, false)), "]")
	}
	return min(at+1, len(line))
}

func isSecretGitValue(section, key, value string) bool {
	if isSwitch(strings.Trim(value[:until(value, 0, "#;")], " \t\"")) {
		return false
	}
	switch strings.ToLower(key) {
	case "extraheader", "cookiefile", "smtppass":
		return true
	case "helper":
		// A program's bare name, such as "store", has no room for a secret.
		return skip(value, 0, func(c byte) bool { return isLower(c) || c == '-' || c == '/' || c == '.' }) < len(value)
	}
	return section == "credential" || section != "alias" && IsSecretName(key)
}
