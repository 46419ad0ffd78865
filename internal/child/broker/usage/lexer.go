package usage

const maxUsageBytes = 64 << 10

// A key classifies the name of a JSON member.
type key uint8

const (
	otherKey key = iota
	usageKey
	messageKey  // holds the opening figures of an Anthropic stream
	responseKey // holds the reply, in the events of OpenAI's Responses and Gemini's Interactions
	metadataKey // holds the running figures of Gemini's Interactions
	textKey
	deltaKey
	idKey
	eventKey
)

func keyOf(name []byte) key {
	switch string(name) {
	case "usage", "usageMetadata", "total_usage":
		return usageKey
	case "message":
		return messageKey
	case "response", "interaction":
		return responseKey
	case "metadata":
		return metadataKey
	case "text", "content", "completion", "thinking", "partial_json", "arguments", "reasoning", "reasoning_content", "refusal":
		return textKey
	case "delta":
		return deltaKey
	case "id":
		return idKey
	case "type", "event_type":
		return eventKey
	}
	return otherKey
}

// A lexer finds the usage objects in JSON. It follows only strings and nesting,
// which is enough to tell a reply's own figures from any that the model wrote.
// encoding/json would hold each string whole, and cannot be fed in pieces.
type lexer struct {
	place
	figures figures
	// textBytes counts the generated text since the last final figures.
	textBytes uint64
	final     bool
	// deltas is set once text has arrived in a top-level "delta", as OpenAI's Responses
	// streams it. Later events repeat that text, and are not counted.
	deltas    bool
	id, event string
}

// place is where a lexer is within one document.
type place struct {
	// depth is the nesting level, which is 1 for a reply's top-level members. An array around
	// replies, which is how Gemini streams without events, is not counted.
	depth   int
	wrapper key // the key of the top-level member that the lexer is inside
	key     key // of the value that comes next

	inString, escaped bool
	// name is the start of the last string, long enough for any reply's id.
	name    [128]byte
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
		l.endString()
		return
	}
	l.escaped = c == '\\' && !l.escaped
	if l.key == deltaKey || (l.key == textKey || l.key == responseKey) && !l.deltas {
		l.textBytes++
	}
	if l.nameLen < len(l.name) {
		l.name[l.nameLen] = c
		l.nameLen++
	}
}

func (l *lexer) endString() {
	l.inString = false
	switch {
	case l.key == deltaKey && l.depth == 1:
		l.deltas = true
	case l.key == eventKey && l.depth == 1:
		l.event = string(l.name[:l.nameLen])
	case l.key == idKey && l.id == "" && (l.depth == 1 || l.depth == 2 && l.wrapper == responseKey):
		l.id = string(l.name[:l.nameLen])
	}
}

func (l *lexer) open(c byte) {
	if c == '[' && l.depth == 0 {
		return
	}
	own := l.depth == 1 || l.depth == 2 && (l.wrapper == messageKey || l.wrapper == responseKey || l.wrapper == metadataKey)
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
		before := l.figures.tokens.Output
		l.figures.merge(l.usage)
		l.usageDepth = 0
		if now := l.figures.tokens.Output; l.wrapper != messageKey && now > 0 && (now > before || !l.final) {
			l.final, l.textBytes = true, 0
		}
	}
	l.depth, l.key = max(l.depth-1, 0), otherKey
}
