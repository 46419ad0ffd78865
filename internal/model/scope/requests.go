package scope

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"
)

const (
	// everything is the pattern that matches every path.
	everything = "/**"
	// rootAlone is how a rule writes the path "/", since a URL that ends there names its whole host.
	rootAlone = "/."
)

// Requests are the HTTP requests that one rule names. Two that have the same Text are
// equal. The zero Requests stands for all traffic, HTTP or not.
type Requests struct {
	// methods are sorted, and joined by commas. Empty means all.
	methods string
	pattern string
	// plain is set if the rule was written with http, and not https.
	plain bool
}

// Split divides a rule's entry into the methods before its URL, the URL's scheme and
// host, and the rest of the URL. An entry that has no URL is returned whole, as origin.
func Split(entry string) (methods, origin, rest string) {
	before, after, _ := strings.Cut(entry, " ")
	// No method has a dot or a colon, so "a.test b.test" stays whole.
	if after = strings.TrimLeft(after, " "); before != "" && after != "" && !strings.ContainsAny(before, ".:/") {
		methods, entry = before, after
	}
	_, host, isURL := strings.Cut(entry, "://")
	if end := strings.IndexAny(host, "/?#"); isURL && end >= 0 {
		rest = host[end:]
	}
	return methods, strings.TrimSuffix(entry, rest), rest
}

// ParseRequests reads the results of Split. remark names a part that has no effect.
func ParseRequests(methods, origin, rest string) (r Requests, remark string, err error) {
	if strings.ContainsAny(rest, ",;") || strings.ContainsFunc(rest, unicode.IsSpace) {
		return r, "", errors.New("a rule names one host and one path; give each as an entry of its own, and percent-encode a path's spaces, commas and semicolons")
	}
	scheme, _, isURL := strings.Cut(strings.ToLower(origin), "://")
	scheme = scheme[strings.LastIndexByte(scheme, '+')+1:]
	isHTTP := isURL && slices.Contains([]string{"http", "https", "ws", "wss"}, scheme)
	if end := strings.IndexAny(rest, "?#"); end >= 0 {
		rest, remark = rest[:end], "the URL's query was dropped; a rule applies whatever the query"
	}
	switch {
	case methods == "" && len(rest) <= 1:
		return r, remark, nil
	case !isHTTP && methods != "":
		return r, "", errors.New("a rule has spaces only after a method, and then needs a URL, as in GET https://example.com/x/**")
	case !isHTTP:
		return r, "the URL's path was dropped; only an http or https rule can have one", nil
	case len(rest) <= 1:
		rest = everything
	case rest == rootAlone:
		rest = "/"
	}
	r.plain = scheme == "http" || scheme == "ws"
	if r.pattern, err = url.PathUnescape(strings.NewReplacer("%2f", "%252F", "%2F", "%252F").Replace(rest)); err != nil {
		return r, "", errors.New("the path is not properly escaped")
	}
	if strings.Contains(rest, "%25") || strings.Count(r.pattern, "*") != strings.Count(rest, "*") {
		return r, "", errors.New("a path cannot have an encoded star or percent sign; put a * in its place")
	}
	if err := checkPattern(r.pattern); err != nil || methods == "" {
		return r, remark, err
	}
	list := slices.Compact(slices.Sorted(strings.SplitSeq(strings.ToUpper(methods), ",")))
	for _, method := range list {
		err = cmp.Or(err, checkMethod(method))
	}
	r.methods = strings.Join(list, ",")
	return r, remark, err
}

// Text returns the entry of a rule for these requests to HOST:PORT.
func (r Requests) Text(hostPort string) string {
	origin := "https://" + strings.TrimSuffix(hostPort, ":443")
	if r.plain {
		origin = "http://" + strings.TrimSuffix(hostPort, ":80")
	}
	return entry(r.methods, origin, r.pattern)
}

// entry writes a rule's entry. pattern is decoded, and may be empty.
func entry(methods, origin, pattern string) string {
	text := []byte(strings.TrimPrefix(methods+" "+origin, " "))
	if pattern == "/" {
		pattern = rootAlone
	}
	for _, c := range []byte(pattern) {
		if c <= ' ' || c > '~' || c == ',' || c == ';' {
			text = fmt.Appendf(text, "%%%02X", c)
		} else {
			text = append(text, c)
		}
	}
	return string(text)
}

// Entries returns the rules' entries for the requests within s to each of hosts. A host may be
// an entry already, which then keeps the methods and the path that it has.
func (s Scope) Entries(hosts []string) (entries []string) {
	for _, host := range hosts {
		methods, origin, rest := Split(host)
		if !strings.Contains(origin, "://") {
			origin = "https://" + origin
		}
		methods = cmp.Or(methods, strings.Join(s.Methods, ","))
		if len(rest) > 1 || len(s.Paths) == 0 {
			entries = append(entries, entry(methods, origin, "")+rest)
			continue
		}
		for _, pattern := range s.Paths {
			entries = append(entries, entry(methods, origin, pattern))
		}
	}
	return entries
}

// Plain reports whether the rule is for HTTP without TLS.
func (r Requests) Plain() bool { return r.plain }

func (r Requests) hasMethod(method string) bool {
	return r.methods == "" || slices.Contains(strings.Split(r.methods, ","), method)
}

// Match reports whether a request is one of r however a server reads it. CheckPath has accepted
// its escaped path.
func (r Requests) Match(method, escaped string) bool {
	return r == Requests{} || r.hasMethod(method) && Scope{Paths: []string{r.pattern}}.PermitsPath(escaped)
}

// MayMatch reports whether some server could take a request for one of r, as a deny rule must
// assume. Such a server ignores case, parameters, repeated slashes and what ends a segment in
// dots, and answers HEAD as it does GET.
func (r Requests) MayMatch(method, escaped string) bool {
	method = strings.ToUpper(method)
	if !r.hasMethod(method) && (method != "HEAD" || !r.hasMethod("GET")) {
		return false
	}
	pattern := path.Clean(strings.ToLower(strings.ReplaceAll(r.pattern, encodedSlash, "/")))
	// A server may drop a segment's parameters before it decodes them, or after.
	return matches(pattern, looseSegments(escaped)) || matches(pattern, looseSegments(parameters().ReplaceAllString(escaped, ""))) ||
		matches(pattern, segmentsOf(strings.ToLower(escaped))) || matches(r.pattern, segmentsOf(escaped))
}

var parameters = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`;[^/]*`) })

// looseSegments returns a path's segments as the most lenient server reads them.
func looseSegments(escaped string) (segments []string) {
	for segment := range strings.FieldsFuncSeq(strings.ToLower(decode(escaped)), func(c rune) bool { return c == '/' || c == '\\' }) {
		if end := strings.IndexAny(segment, ";?#"); end >= 0 {
			segment = segment[:end]
		}
		if segment = strings.TrimRight(segment, ". "); segment != "" {
			segments = append(segments, segment)
		}
	}
	return segments
}

// Covers reports whether each of other's requests is one of r. It may miss that for a pattern
// that has stars in both.
func (r Requests) Covers(other Requests) bool {
	if r == (Requests{}) || other == (Requests{}) {
		return r == Requests{}
	}
	if r.methods != "" && slices.ContainsFunc(strings.Split(other.methods, ","), func(method string) bool { return !r.hasMethod(method) }) {
		return false
	}
	base, beneath := strings.CutSuffix(r.pattern, everything)
	return r.pattern == other.pattern || beneath && strings.HasPrefix(other.pattern+"/", base+"/") ||
		!strings.ContainsAny(other.pattern, "*%") && matches(r.pattern, strings.Split(other.pattern[1:], "/"))
}
