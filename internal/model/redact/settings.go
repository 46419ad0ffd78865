package redact

import "strings"

// A scanner goes through a text name by name. It parses no format exactly, since it must also
// find a secret in a comment, or in a value such as "-Xmx1g -Dhttp.proxyPassword=x".
type scanner struct {
	format Format
	text   string
	at     int
	// quote is the quotation mark that is open on this line, or 0.
	quote byte
	// inValue is set once the line's own key has passed.
	inValue bool
	// previous is the last name on this line.
	previous string
	found    []span
}

// namedSecrets finds the values of settings whose names say that they are secret.
func namedSecrets(format Format, text string) []span {
	s := scanner{format: format, text: text}
	for s.at < len(text) {
		c := text[s.at]
		switch {
		case isNameByte(c):
			start := s.at
			s.at = skip(text, start, isNameByte)
			name := text[start:s.at]
			s.setting(name)
			s.previous = name
			continue
		case c == '\n':
			s.quote, s.inValue, s.previous = 0, false, ""
		case c == '=':
			s.inValue = true
		case c == s.quote:
			s.quote = 0
		case isQuote(c) && s.quote == 0:
			s.quote = c
		}
		s.at++
	}
	return s.found
}

// setting notes the secret, if any, in the value of the name that has just passed.
func (s *scanner) setting(name string) {
	start, quote, isHeader := s.valueStart(name)
	if start < 0 {
		return
	}
	lower := strings.ToLower(name)
	isProxy, isUser := strings.HasSuffix(lower, "proxy"), strings.HasSuffix(lower, "user") || name == "-u"
	// In XML, key="..." names a setting.
	isSecret := IsSecretName(name) && (s.format != XML || lower != "key")
	if !isSecret && !isProxy && !isUser {
		return
	}
	if !isSecret {
		s.login(start, isProxy)
		return
	}
	if s.format == Git && !s.inValue && s.quote == 0 && !isHeader {
		return // gitSecrets knows where such a value ends.
	}
	secret, next := s.value(start, quote, isHeader)
	if value := s.text[secret.start:secret.end]; !isSwitch(value) && value != "{" && value != "[" {
		s.found = append(s.found, secret)
	}
	s.at, s.quote, s.inValue = next, quote, true
}

// login notes a proxy's "user:password@host", or curl's "user:password".
func (s *scanner) login(start int, isProxy bool) {
	const longest = 4096
	start = skip(s.text, start, isQuote)
	value := s.text[start:min(start+longest, len(s.text))]
	value = value[:until(value, 0, urlEnds+"'")]
	switch login := loginOf(value); {
	case strings.Contains(value, "://"):
	case isProxy && login != "":
		s.found = append(s.found, span{start, start + len(login), len("@")})
	case !isProxy && strings.Contains(value, ":") && s.format != Shell && s.format != Git:
		s.found = append(s.found, span{start: start, end: start + len(value)})
	}
}

// valueStart returns where the value of a name begins, or -1 if it has none, and the quotation
// mark that is open there. A header is a name with a colon after it.
func (s *scanner) valueStart(name string) (start int, quote byte, isHeader bool) {
	after, quote := s.at, s.quote
	if quote != 0 && after < len(s.text) && s.text[after] == quote {
		after, quote = after+1, 0
	}
	next := skip(s.text, after, isBlank)
	rest := s.text[next:]
	switch {
	case rest == "", strings.HasPrefix(rest, "=="):
	case rest[0] == '=' && (s.format == Shell || s.inValue && s.format != Git):
		if next == s.at {
			return next + 1, quote, false
		}
	case rest[0] == '=':
		return skip(s.text, next+1, isBlank), quote, false
	case rest[0] == ':' && len(rest) > 1 && (isBlank(rest[1]) || after > s.at || strings.EqualFold(name, "authorization")):
		return skip(s.text, next+1, isBlank), quote, true
	case next == after:
	case name[0] == '-' && rest[0] != '-', s.previous == "setenv", s.format == Lines && !s.inValue && rest[0] == '"':
		return next, quote, false
	}
	return -1, 0, false
}

// value returns the value that begins at start, without its quotation marks, and where the scan goes on.
func (s *scanner) value(start int, quote byte, isHeader bool) (value span, next int) {
	text := s.text
	if rest := strings.TrimPrefix(text[start:], `"`); s.format == Shell && (strings.HasPrefix(rest, "$(") || strings.HasPrefix(rest, "`")) {
		return span{}, start // A command fetches it.
	}
	if start < len(text) && isQuote(text[start]) && text[start] != quote {
		// Only a line's own value, such as a private key, may go on over several.
		if end := closingQuote(text, start, !s.inValue && quote == 0 && !isHeader && s.format != Git); end >= 0 {
			return span{start: start + 1, end: end}, end + 1
		}
		end := until(text, start, "\r\n")
		return span{start: start + 1, end: end}, end
	}
	stops := "\r\n"
	if quote != 0 {
		stops += `"` + string(quote)
	}
	switch {
	case s.format == XML:
		stops += "< "
	case isHeader && (quote != 0 || s.format != Shell), s.format == Lines && !s.inValue:
	default:
		stops += " \t&;|)\"'\\"
	}
	end := until(text, start, stops)
	return span{start: start, end: start + len(strings.TrimRight(text[start:end], " \t,"))}, end
}

// closingQuote returns the index of the mark that closes the one at open, or -1.
func closingQuote(text string, open int, manyLines bool) int {
	for i := open + 1; i < len(text) && (manyLines || text[i] != '\n'); i++ {
		switch {
		case text[i] == text[open]:
			return i
		case text[i] == '\\' && text[open] == '"' && i+1 < len(text) && text[i+1] != '\n':
			i++
		}
	}
	return -1
}
