package usage

const maxUsageBytes = 64 << 10

// A key is what a member's name means here.
type key uint8

const (
	otherKey key = iota
	usageKey
	messageKey  // holds the opening figures of an Anthropic stream
	responseKey // holds those of OpenAI's Responses
	choicesKey
	textKey
)

func keyOf(name []byte) key {
	switch string(name) {
	case "usage", "usageMetadata":
		return usageKey
	case "message":
		return messageKey
	case "response":
		return responseKey
	case "choices":
		return choicesKey
	case "text", "content", "delta", "thinking", "partial_json", "arguments", "reasoning_content", "refusal":
		return textKey
	}
	return otherKey
}

// A lexer finds the usage objects in JSON. It follows only strings and nesting,
// which is enough to tell a reply's own figures from any that the model wrote.
// encoding/json would hold each string whole, and cannot be fed in pieces.
type lexer struct {
	place
	figures                     figures
	textBytes                   uint64
	final, sawUsage, sawChoices bool
}

// place is where a lexer is within one document.
type place struct {
	// depth is 1 among a reply's own members. An array around replies, which is
	// how Gemini streams without events, is not counted.
	depth   int
	wrapper key // of the member that depth 2 is in
	key     key // of the value that comes next

	inString, escaped bool
	// name is the start of the last string, longer than any that keyOf knows.
	name    [24]byte
	nameLen int

	// usage collects the object that was opened at usageDepth, if that is not 0.
	usage      []byte
	usageDepth int
}

func (l *lexer) scan(p []byte) {
	for _, c := range p {
		if l.usageDepth > 0 && len(l.usage) < maxUsageBytes {
			l.usage = append(l.usage, c)
		}
		if l.inString {
			l.stringByte(c)
			continue
		}
		switch c {
		case '"':
			l.inString, l.nameLen = true, 0
		case ':':
			l.key = keyOf(l.name[:l.nameLen])
			l.sawChoices = l.sawChoices || l.key == choicesKey && l.depth == 1
		case ',':
			l.key = otherKey
		case '{', '[':
			l.open(c)
		case '}', ']':
			l.close()
		}
	}
}

func (l *lexer) stringByte(c byte) {
	if c == '"' && !l.escaped {
		l.inString = false
		return
	}
	l.escaped = c == '\\' && !l.escaped
	if l.key == textKey {
		l.textBytes++
	}
	if l.nameLen < len(l.name) {
		l.name[l.nameLen] = c
		l.nameLen++
	}
}

func (l *lexer) open(c byte) {
	if c == '[' && l.depth == 0 {
		return
	}
	own := l.depth == 1 || l.depth == 2 && (l.wrapper == messageKey || l.wrapper == responseKey)
	if l.depth == 1 {
		l.wrapper = l.key
	}
	l.depth++
	if c == '{' && l.key == usageKey && own {
		l.usage, l.usageDepth = append(l.usage[:0], c), l.depth
	}
	l.key = otherKey
}

func (l *lexer) close() {
	if l.usageDepth > 0 && l.depth == l.usageDepth {
		l.figures.merge(l.usage)
		l.usageDepth, l.sawUsage = 0, true
		l.final = l.final || l.wrapper != messageKey && l.figures.tokens().Output > 0
	}
	l.depth, l.key = max(l.depth-1, 0), otherKey
}
