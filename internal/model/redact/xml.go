package redact

import "strings"

// xmlSecrets finds <password>x</password>, and the value that follows a secret's name in
// Maven's <name>Private-Token</name><value>x</value> and NuGet's <add key="Password" value="x"/>.
func xmlSecrets(text string) []span {
	var found []span
	named := false
	for at := until(text, 0, "<"); at < len(text); at = until(text, at, "<") {
		name := text[at+1 : skip(text, at+1, isNameByte)]
		open := at
		at = until(text, at+1, "<>")
		if name == "" || at == len(text) || text[at] == '<' {
			continue
		}
		tag := text[open:at]
		if key, value := attribute(tag, "key"), attribute(tag, "value"); IsSecretName(tag[key.start:key.end]) {
			found = append(found, span{start: open + value.start, end: open + value.end})
		}
		start := skip(text, at+1, func(c byte) bool { return c <= ' ' })
		at = until(text, start, "<")
		if strings.HasPrefix(text[at:], "<![CDATA[") {
			data, _, _ := strings.Cut(text[at:], "]]>")
			at = min(at+len(data)+len("]]>"), len(text))
		}
		content := strings.TrimSpace(text[start:at])
		// Maven's privateKey is a file's name.
		if (IsSecretName(name) && name != "privateKey" || named && name == "value") && !isSwitch(content) && !strings.HasSuffix(tag, "/") {
			found = append(found, span{start: start, end: start + len(content)})
		}
		named = name == "name" && IsSecretName(content)
	}
	return found
}

// attribute returns the place in a tag of an attribute's value, which is empty if there is none.
func attribute(tag, name string) span {
	i := strings.Index(tag, name+"=")
	open := i + len(name+"=")
	if i < 0 || open == len(tag) || !isQuote(tag[open]) {
		return span{}
	}
	return span{start: open + 1, end: until(tag, open+1, tag[open:open+1])}
}
