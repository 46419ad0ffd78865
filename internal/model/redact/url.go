package redact

import "strings"

// urlEnds are the bytes that end a URL in a settings file.
const urlEnds = " \t\r\n\"<>`"

// urlSecrets finds the logins in URLs, and the tokens in the paths of conda channels.
func urlSecrets(text string) []span {
	var found []span
	for at := 0; ; {
		i := strings.Index(text[at:], "://")
		if i < 0 {
			return found
		}
		scheme := text[at : at+i]
		at += i + len("://")
		// A list may have nothing but a comma before the next URL.
		url := text[at:]
		if next := strings.Index(url, "://"); next >= 0 {
			url = url[:next]
		}
		url = url[:until(url, 0, urlEnds)]
		login := loginOf(url)
		// The user of an ssh URL is an account's name; over HTTP it may be a token.
		if login != "" && (strings.Contains(login, ":") || !strings.HasSuffix(scheme, "ssh") && !strings.HasSuffix(scheme, "ssh+git")) {
			found = append(found, span{at, at + len(login), len("@")})
		}
		if i := strings.Index(url, "/t/"); i >= 0 {
			if end := until(url, i+len("/t/"), "/'"); end-i > 24 && strings.Contains(url, "conda") {
				found = append(found, span{start: at + i, end: at + end})
			}
		}
	}
}

// loginOf returns what comes before the "@" and the host, in a URL that has lost its scheme.
func loginOf(url string) string {
	authority := url[:until(url, 0, "/")]
	if i := strings.LastIndexByte(authority, '@'); i >= 0 {
		return url[:i]
	}
	// What follows a colon and is no port is a password with a slash in it.
	_, port, _ := strings.Cut(authority, ":")
	if i := strings.IndexByte(url, '@'); i >= 0 && skip(port, 0, isDigit) < len(port) && url[0] != '[' && port[0] != '$' {
		return url[:i]
	}
	return ""
}
